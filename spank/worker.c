/* Starts this same file as a program, and waits for it no longer than its deadline. */
#include "plugin.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define FIRST_DEADLINE_MS (30 * 1000) /* until the worker names its own */
#define LEADING_WORDS 4		      /* loader, plugin, verb, protocol number */

int64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

bool readable_by(int fd, int64_t deadline)
{
	struct pollfd wanted = {.fd = fd, .events = POLLIN};

	for (int64_t left; (left = deadline - now_ms()) > 0;) {
		int ready = poll(&wanted, 1, (int)left);

		if (ready >= 0 || errno != EINTR)
			return ready > 0;
	}
	return false;
}

void add_word(struct call *call, const char *format, ...)
{
	char **words = realloc(call->words, (LEADING_WORDS + call->count + 2) * sizeof(*words));
	va_list args;

	if (words)
		call->words = words;
	va_start(args, format);
	if (words && vasprintf(&words[LEADING_WORDS + call->count], format, args) >= 0)
		words[LEADING_WORDS + ++call->count] = NULL;
	else
		call->broken = true;
	va_end(args);
}

/* Returns 0 or an errno. */
static int spawn(const char *verb, struct call *call, int reply_fd, pid_t *pid)
{
	char *no_environment[] = {NULL};
	posix_spawn_file_actions_t files;
	posix_spawnattr_t attributes;
	Dl_info loader, plugin;
	sigset_t all;
	int err;

	if (call->broken || !call->words)
		return ENOMEM;
	if (!dladdr((void *)getauxval(AT_BASE), &loader) || !dladdr((void *)spawn, &plugin))
		return ENOENT;
	call->words[0] = (char *)loader.dli_fname;
	call->words[1] = (char *)plugin.dli_fname;
	call->words[2] = (char *)verb;
	call->words[3] = "hook=1";

	/* Signals stay blocked for good: one meant for the step must not cut a restore short. */
	sigfillset(&all);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &all);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
	posix_spawn_file_actions_init(&files);
	err = posix_spawn_file_actions_adddup2(&files, reply_fd, REPLY_FD);
	for (int fd = 0; !err && fd < REPLY_FD; fd++)
		err = posix_spawn_file_actions_addopen(&files, fd, "/dev/null", O_RDWR, 0);
	if (!err)
		err = posix_spawn(pid, call->words[0], &files, &attributes, call->words, no_environment);
	posix_spawn_file_actions_destroy(&files);
	posix_spawnattr_destroy(&attributes);
	return err;
}

/* Returns the end of a pipe that has the worker's reply, or -1 and errno. */
static int start(const char *verb, struct call *call, pid_t *pid)
{
	int ends[2], writer, err;

	if (pipe2(ends, O_CLOEXEC))
		return -1;
	/* Before glibc 2.29, dup2 onto the same number would leave O_CLOEXEC set. */
	writer = fcntl(ends[1], F_DUPFD_CLOEXEC, REPLY_FD + 1);
	err = writer < 0 ? errno : spawn(verb, call, writer, pid);
	close(ends[1]);
	if (writer >= 0)
		close(writer);
	if (!err)
		return ends[0];
	close(ends[0]);
	errno = err;
	return -1;
}

static void listen_to(spank_t sp, int fd, struct reply *reply, int64_t *deadline)
{
	char text[4096];
	size_t have = 0;

	while (!reply->detach && readable_by(fd, *deadline)) {
		ssize_t got = TEMP_FAILURE_RETRY(read(fd, text + have, sizeof(text) - 1 - have));
		size_t used;

		if (got <= 0)
			return;
		have += got;
		text[have] = '\0';
		used = obey(sp, text, reply, deadline);
		have -= used;
		memmove(text, text + used, have);
	}
}

/* Never a blocking waitpid(): a process stuck in the driver may never exit. */
static bool reap(pid_t pid, int *status, int64_t deadline)
{
	for (useconds_t pause = 50; waitpid(pid, status, WNOHANG) == 0; pause += pause < 10000 ? pause / 2 : 0) {
		if (now_ms() >= deadline) {
			kill(pid, SIGKILL);
			return false;
		}
		usleep(pause);
	}
	return true;
}

/* Runs a worker, hands its reply to Slurm, and frees the call. */
void run_worker(spank_t sp, const char *verb, struct call *call, struct reply *reply)
{
	int64_t deadline = now_ms() + FIRST_DEADLINE_MS;
	char cause[128] = "";
	int status = 0, fd;
	pid_t pid = 0;

	memset(reply, 0, sizeof(*reply));
	if ((fd = start(verb, call, &pid)) < 0) {
		snprintf(cause, sizeof(cause), "cannot start the worker: %s", strerror(errno));
	} else {
		listen_to(sp, fd, reply, &deadline);
		close(fd);
		if (!reply->detach && !reap(pid, &status, deadline))
			strcpy(cause, "the worker did not answer in time");
		else if (WIFSIGNALED(status))
			snprintf(cause, sizeof(cause), "the worker was killed by signal %d", WTERMSIG(status));
		else
			snprintf(cause, sizeof(cause), "the worker exited with status %d", WEXITSTATUS(status));
	}
	if (reply->verdict == NO_VERDICT && strcmp(verb, "check"))
		obey_failure(sp, reply, cause);

	for (size_t i = 0; i < call->count; i++)
		free(call->words[LEADING_WORDS + i]);
	free(call->words);
}
