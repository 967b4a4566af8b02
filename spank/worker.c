/* Starts this same file as a program, and talks to it no longer than its deadline. */
#include "plugin.h"

#include <argz.h>
#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/auxv.h>
#include <sys/wait.h>

#define EXIT_WAIT_MS 1000

/* Returns 0 or an errno. */
static int spawn(pid_t *pid, char *words, size_t size, int fd)
{
	char *argv[argz_count(words, size) + 1], *no_environment[] = {NULL};
	posix_spawn_file_actions_t files;
	posix_spawnattr_t attributes;
	sigset_t all;
	int err;

	argz_extract(words, size, argv);
	/* A signal that is meant for the step must not cut a restore short. */
	sigfillset(&all);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &all);
	posix_spawnattr_setsigdefault(&attributes, &all);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP);
	posix_spawn_file_actions_init(&files);
	/* By way of 0: before glibc 2.29, a dup2 from 3 to 3 would leave O_CLOEXEC set. */
	err = posix_spawn_file_actions_adddup2(&files, fd, 0) ?: posix_spawn_file_actions_adddup2(&files, 0, WORKER_FD);
	for (int standard = 0; !err && standard < WORKER_FD; standard++)
		err = posix_spawn_file_actions_addopen(&files, standard, "/dev/null", O_RDWR, 0);
	err = err ?: posix_spawn(pid, argv[0], &files, &attributes, argv, no_environment);
	posix_spawn_file_actions_destroy(&files);
	posix_spawnattr_destroy(&attributes);
	return err;
}

/* Runs "ld.so gpu_cmode.so VERB hook=2 job=7 ...", with fd as its socket. Returns -1 if it cannot. */
pid_t start_worker(struct hook h, const char *verb, int fd)
{
	Dl_info loader, plugin;
	char *words = NULL;
	size_t size = 0;
	FILE *out = NULL;
	int err = ENOMEM;
	pid_t pid = -1;

	if (dladdr((void *)getauxval(AT_BASE), &loader) && dladdr((void *)spawn, &plugin))
		out = open_memstream(&words, &size);
	if (out) {
		fprintf(out, "%s%c%s%c%s%chook=2%c", loader.dli_fname, 0, plugin.dli_fname, 0, verb, 0, 0);
		describe(out, h);
		if (!strcmp(verb, HELPER_VERB))
			describe_task(out, h);
		if (!(ferror(out) | fclose(out)))
			err = spawn(&pid, words, size, fd);
	}
	free(words);
	if (err && spank_remote(h.sp) == 1)
		slurm_error(PREFIX "%s: cannot start the worker: %s", node_name(), strerror(err));
	return err ? -1 : pid;
}

/* Never a blocking waitpid(): a process that is stuck in the driver may never exit. */
void reap_child(pid_t pid, struct reply *reply)
{
	for (int naps = 1; pid > 0 && reply->ms_left > 0 && waitpid(pid, NULL, WNOHANG) == 0; naps++) {
		usleep(naps <= 40 ? 50 : 1000); /* an ordinary exit takes about a millisecond */
		reply->ms_left -= naps > 40;
	}
	if (pid > 0 && reply->ms_left <= 0)
		kill(-pid, SIGKILL);
}

/*
 * Kills a step's worker that has not answered in time, and waits a little for any other to exit. That worker has forked
 * and is no child of ours, so we know only its process group. On cgroup v1 it is in the step's device cgroup. If Slurm
 * cannot remove that cgroup, its rules stay, and would deny a requeued job its new GPU.
 */
void end_step_worker(pid_t group, const struct reply *reply)
{
	if (group <= 0)
		return;
	if (reply->ms_left <= 0) {
		kill(-group, SIGKILL);
		return;
	}
	for (int naps = 0; naps < EXIT_WAIT_MS * 4 && kill(-group, 0) == 0; naps++)
		usleep(250);
}

/*
 * The worker answers the tasks one after another. A task waits past its deadline while other tasks still get
 * answers.
 */
static bool wait_for_line(int fd, struct reply *reply)
{
	while (!wait_for(fd, POLLIN, &reply->ms_left)) {
		if (!reply->lines || *reply->lines == reply->lines_before)
			return false;
		reply->lines_before = *reply->lines;
		reply->ms_left = SILENCE_MS;
	}
	return true;
}

/* Applies each line until the worker closes its end, and then closes ours. */
static void listen_to(struct hook h, int fd, struct reply *reply)
{
	char line[MAX_LINE];

	while (wait_for_line(fd, reply) && receive_line(fd, line, NULL, 0) > 0) {
		if (reply->lines)
			++*reply->lines;
		apply_reply(h, fd, line, reply);
		if (reply->wants_helper) {
			reap_child(start_worker(h, HELPER_VERB, fd), reply);
			send_line(fd, "done", -1, &reply->ms_left);
		}
	}
	close(fd);
}

/* Sends a step's worker a line, with a socket for the reply. If the worker dies, that socket closes. */
void ask_worker(struct hook h, int channel, const char *line, struct reply *reply)
{
	int ends[2];

	if (open_channel(ends))
		return;
	send_line(channel, line, ends[1], &reply->ms_left);
	close(ends[1]);
	listen_to(h, ends[0], reply);
}

/* Runs a worker that does one thing and exits. */
void run_worker(struct hook h, const char *verb, struct reply *reply)
{
	int ends[2];
	pid_t pid;

	if (open_channel(ends))
		return;
	pid = start_worker(h, verb, ends[1]);
	close(ends[1]);
	listen_to(h, ends[0], reply);
	reap_child(pid, reply);
}
