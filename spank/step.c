/* A step's life in slurmstepd: its lock, its tasks' claims, its release. */
#include "plugin.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* A backstop: a parent that fails to place its tasks kills them, or closes the pipe. */
#define PLACEMENT_MS (300 * 1000)

static struct {
	bool active; /* a request, and perhaps a GPU */
	bool is_extern;
	int folder; /* locked while the step is live */
	int placed[2];
	uint32_t tasks, exited;
	int last_exited;
	struct reply begun;
} step = {.folder = -1, .placed = {-1, -1}, .last_exited = -1};

static void close_once(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

static void run(spank_t sp, const char *verb, int ac, char **av, struct reply *reply)
{
	struct call call = {0};

	describe(&call, sp, ac, av);
	if (step.folder >= 0)
		add_word(&call, "folder=%s", step.begun.hold);
	run_worker(sp, verb, &call, reply);
}

/* The folder gets its name only when locked, or an epilog could take the step for ended. */
static void hold(const char *name)
{
	char hidden[256], path[256];

	snprintf(hidden, sizeof(hidden), STEPS_DIR "/.%s", name);
	snprintf(path, sizeof(path), STEPS_DIR "/%s", name);
	if (!mkdir(hidden, 0700))
		step.folder = open(hidden, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (step.folder < 0 || flock(step.folder, LOCK_EX | LOCK_NB) || rename(hidden, path)) {
		slurm_error(PREFIX "%s: cannot lock %s: %s", node_name(), path, strerror(errno));
		close_once(&step.folder);
		rmdir(hidden);
	}
}

void step_begin(spank_t sp, int ac, char **av)
{
	uint32_t id = 0;

	if (step.active)
		return; /* the plugin is listed twice */
	spank_get_item(sp, S_JOB_STEPID, &id);
	spank_get_item(sp, S_JOB_LOCAL_TASK_COUNT, &step.tasks);
	step.is_extern = id == EXTERN_STEP;
	if (!step.is_extern)
		spank_unsetenv(sp, "SLURM_STEP_GPU_CMODE");
	if (step.is_extern ? !job_is_noted(sp) : !has_request(sp))
		return;

	run(sp, "begin", ac, av, &step.begun);
	step.active = !step.begun.skip;
	if (*step.begun.hold)
		hold(step.begun.hold);
	if (step.active && pipe2(step.placed, O_CLOEXEC))
		slurm_error(PREFIX "%s: pipe: %s", node_name(), strerror(errno));
}

void step_task_placed(spank_t sp, int ac, char **av)
{
	struct reply reply;
	int task = 0;

	if (!step.active)
		return;
	if (step.is_extern) {
		run(sp, "claim-job", ac, av, &reply);
		return;
	}
	/* Slurm places the tasks in order, and none can run before the last is placed. */
	spank_get_item(sp, S_TASK_ID, &task);
	if ((uint32_t)task + 1 == step.tasks && TEMP_FAILURE_RETRY(write(step.placed[1], "", 1)) < 0)
		slurm_error(PREFIX "%s: cannot wake the tasks: %s", node_name(), strerror(errno));
}

static bool wait_until_placed(void)
{
	int unread = 0;

	close_once(&step.placed[1]);
	/* Nobody reads the byte, so every task sees it. */
	return step.placed[0] >= 0 && readable_by(step.placed[0], now_ms() + PLACEMENT_MS) &&
	       !ioctl(step.placed[0], FIONREAD, &unread) && unread;
}

/*
 * Tasks that may use the same of the watched files would get the same reply, so the first
 * runs a worker and keeps its reply here for the others. They sleep on the file's lock,
 * which the first holds no longer than its deadline.
 */
static int open_shared_reply(void)
{
	char name[MAX_DEVICES + 1] = "";
	int fd;

	if (step.folder < 0 || !step.begun.watched)
		return -1;
	for (size_t i = 0; i < step.begun.watched; i++)
		name[i] = access(step.begun.watch[i], R_OK | W_OK) ? '0' : '1';
	fd = openat(step.folder, name, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (fd >= 0 && TEMP_FAILURE_RETRY(flock(fd, LOCK_EX)))
		close_once(&fd);
	return fd;
}

bool step_claim(spank_t sp, int ac, char **av)
{
	struct reply reply = {0};
	char kept[sizeof(reply.repeat)] = "";
	int shared;

	if (!step.active)
		return true;
	/* Until then the task can use GPUs that are not its own. */
	if (!wait_until_placed()) {
		obey_failure(sp, &reply, "Slurm did not place the task in its cgroup");
		return false;
	}
	shared = open_shared_reply();
	if (shared >= 0 && read(shared, kept, sizeof(kept) - 1) > 0) {
		close_once(&shared);
		obey(sp, kept, &reply, NULL);
	}
	if (reply.verdict == NO_VERDICT)
		run(sp, "claim", ac, av, &reply);
	if (shared >= 0)
		dprintf(shared, "%s%s", reply.repeat, reply.verdict == VERDICT_OK ? "ok\n" : "fail\n");
	close_once(&shared);
	return reply.verdict == VERDICT_OK;
}

void step_task_exited(spank_t sp, int ac, char **av)
{
	int task = 0;

	spank_get_item(sp, S_TASK_ID, &task);
	if (task == step.last_exited)
		return; /* the plugin is listed twice */
	step.last_exited = task;
	/* Not left to the exit hook, which may run after srun has returned. */
	if (++step.exited == step.tasks)
		step_release(sp, ac, av);
}

void step_release(spank_t sp, int ac, char **av)
{
	struct reply reply;

	if (!step.active || step.folder < 0)
		return;
	/* Not close(): under contain_spank this process has only a copy of the descriptor. */
	flock(step.folder, LOCK_UN);
	run(sp, "release", ac, av, &reply);
	/* If the worker was killed, the exit hook tries once more. */
	step.active = reply.verdict == NO_VERDICT;
}

bool job_is_noted(spank_t sp)
{
	char path[64];
	uint32_t job = 0;

	spank_get_item(sp, S_JOB_ID, &job);
	snprintf(path, sizeof(path), STATE_DIR "/job%u", job);
	return !access(path, F_OK);
}

/* A step's folder outlives its lock only while something of the step is left to mend. */
bool any_step_ended(void)
{
	DIR *steps = opendir(STEPS_DIR);
	struct dirent *entry;
	bool ended = false;

	if (!steps)
		return false;
	while (!ended && (entry = readdir(steps))) {
		int fd = -1;

		if (*entry->d_name != '.')
			fd = openat(dirfd(steps), entry->d_name, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
		ended = fd >= 0 && !flock(fd, LOCK_SH | LOCK_NB);
		close_once(&fd);
	}
	closedir(steps);
	return ended;
}
