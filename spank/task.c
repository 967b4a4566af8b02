/*
 * A task's wait, in its own process, before its program starts.
 *
 * Slurm forks all tasks, and then places them in their cgroups one by one, which can take
 * minutes. If that fails, it tells no plugin. It only closes the pipe on which each task
 * would wait after our hook, and then waits for the tasks to end.
 */
#include "plugin.h"

#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#define LOOK_EVERY_MS 250

/* A task may inherit other pipes, such as another plugin's. slurmstepd still has those under the same number. */
static bool slurmstepd_lacks(int fd, const struct stat *ours)
{
	char path[64];
	struct stat its;

	snprintf(path, sizeof(path), "/proc/%d/fd/%d", getppid(), fd);
	return stat(path, &its) ? errno == ENOENT : its.st_ino != ours->st_ino;
}

/* After a launch that has worked, the pipe has a byte in it, and so POLLIN as well. */
static bool is_abandoned_pipe(int fd)
{
	struct pollfd state = {.fd = fd, .events = POLLIN};
	struct stat info;

	if (poll(&state, 1, 0) != 1 || state.revents != POLLHUP)
		return false;
	return !fstat(fd, &info) && S_ISFIFO(info.st_mode) && slurmstepd_lacks(fd, &info);
}

static bool launch_has_failed(void)
{
	DIR *fds = opendir("/proc/self/fd");
	struct dirent *entry;
	bool failed = false;

	if (!fds)
		return false;
	while (!failed && (entry = readdir(fds)))
		failed = *entry->d_name != '.' && is_abandoned_pipe(atoi(entry->d_name));
	closedir(fds);
	return failed;
}

/*
 * Returns false if the launch has failed. All tasks share the gate, a socket that gets one line
 * when the last task is placed. Each task has the descriptors of all, thousands perhaps, so only
 * the one with the lock looks through them. It tells the others by shutting the gate down.
 */
bool wait_until_placed(int gate)
{
	struct flock lock = {.l_type = F_WRLCK}, unlock = {.l_type = F_UNLCK};
	char line[MAX_LINE];

	while (fcntl(gate, F_SETLKW, &lock) && errno == EINTR)
		;
	for (int ms = LOOK_EVERY_MS; !wait_for(gate, POLLIN, &ms); ms = LOOK_EVERY_MS)
		if (launch_has_failed())
			shutdown(gate, SHUT_RD);
	fcntl(gate, F_SETLK, &unlock);
	return receive_line(gate, line, NULL, MSG_PEEK) > 0;
}

/* Slurm blocks or catches these signals until the program starts, and then forgets them, even those from scancel. */
static const int ending_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGPIPE, SIGALRM, SIGTERM, SIGPROF};

#define ENDING_SIGNALS (sizeof(ending_signals) / sizeof(*ending_signals))

static struct sigaction slurms_actions[ENDING_SIGNALS];
static sigset_t slurms_mask;

void let_signals_act(void)
{
	sigset_t set;

	sigemptyset(&set);
	for (size_t i = 0; i < ENDING_SIGNALS; i++) {
		sigaction(ending_signals[i], NULL, &slurms_actions[i]);
		if (slurms_actions[i].sa_handler != SIG_IGN)
			signal(ending_signals[i], SIG_DFL);
		sigaddset(&set, ending_signals[i]);
	}
	sigprocmask(SIG_UNBLOCK, &set, &slurms_mask);
	prctl(PR_SET_NAME, "gpu_cmode"); /* proctrack/linuxproc signals nothing that is named slurmstepd */
}

void put_signals_back(void)
{
	sigprocmask(SIG_SETMASK, &slurms_mask, NULL);
	for (size_t i = 0; i < ENDING_SIGNALS; i++)
		sigaction(ending_signals[i], &slurms_actions[i], NULL);
}
