/*
 * A step's life in slurmstepd and in its tasks. Under contain_spank some hooks run in a
 * child that shares our memory, but has copies of our descriptors. So slurmstepd keeps
 * just one, the channel, and two others wait unread inside it, where any hook can take
 * them out: first the worker's end of the channel, and later the step's lock.
 */
#include "plugin.h"

#include <signal.h>
#include <sys/prctl.h>

#define RELEASE_TRIES 3

static struct {
	bool active, is_extern;
	bool asked; /* else the worker only tidies up, and a task can run without it */
	int channel;
	pid_t worker;
	uint32_t tasks, exited;
	int last_exited;
	struct reply release;
} step = {.channel = -1, .last_exited = -1, .release.ms_left = 5000};

void step_begin(struct hook h)
{
	char pipes[MAX_VALUE + 1];
	int ends[2], no_wait = 0;
	uint32_t id = 0;

	if (step.active)
		return; /* the plugin is listed twice */
	spank_get_item(h.sp, S_JOB_STEPID, &id);
	spank_get_item(h.sp, S_JOB_LOCAL_TASK_COUNT, &step.tasks);
	step.is_extern = id == EXTERN_STEP;
	if (!step.is_extern)
		spank_unsetenv(h.sp, "SLURM_STEP_GPU_CMODE");
	step.asked = (step.is_extern ? has_note(h, "job") : has_request(h)) || has_note(h, "default");
	job_var(h, "CUDA_MPS_PIPE_DIRECTORY", pipes);
	step.active = step.asked || strstr(pipes, "/dev/shm/gpu_cmode.") == pipes || any_step_ended();
	if (!step.active || open_channel(ends))
		return;
	step.channel = ends[0];
	send_line(ends[1], "end", ends[1], &no_wait);
	close(ends[1]);
}

static bool claim(struct hook h, int task)
{
	struct reply reply = {.ms_left = FIRST_WAIT_MS};
	char line[32];

	snprintf(line, sizeof(line), "task %d", task);
	ask_worker(h, step.channel, line, &reply);
	if (step.asked)
		report_no_verdict(&reply);
	return reply.verdict == VERDICT_OK || !step.asked;
}

void step_task_placed(struct hook h)
{
	int task = 0, end, ms_left = FIRST_WAIT_MS;
	char line[MAX_LINE];

	if (!step.active || (step.is_extern && step.worker))
		return;
	/* Not earlier: only now is slurmstepd kept away from other jobs' GPUs. */
	if (!step.worker && receive_line(step.channel, line, &end, 0) > 0) {
		step.worker = start_worker(h, "step", end);
		close(end);
	}
	/* Slurm places the tasks in order. Until then, they can use GPUs that are not their own. */
	spank_get_item(h.sp, S_TASK_ID, &task);
	if (step.is_extern || (uint32_t)task + 1 == step.tasks)
		send_line(step.channel, "placed", -1, &ms_left);
	if (step.is_extern && !claim(h, 0))
		step_release(h);
}

/* Slurm blocks or catches these until the program starts, and forgets those that came: scancel's too. */
static void let_signals_act(void)
{
	static const int signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGPIPE, SIGALRM, SIGTERM, SIGPROF};
	sigset_t set;

	sigemptyset(&set);
	for (size_t i = 0; i < sizeof(signals) / sizeof(*signals); i++) {
		signal(signals[i], SIG_DFL);
		sigaddset(&set, signals[i]);
	}
	sigprocmask(SIG_UNBLOCK, &set, NULL);
	prctl(PR_SET_NAME, "gpu_cmode"); /* proctrack/linuxproc signals nothing that is named slurmstepd */
}

bool step_claim(struct hook h)
{
	int task = 0;
	bool ok;

	if (!step.active)
		return true;
	step.active = false; /* in this task's copy */
	let_signals_act();
	spank_get_item(h.sp, S_TASK_ID, &task);
	ok = claim(h, task);
	close(step.channel);
	return ok;
}

void step_task_exited(struct hook h)
{
	int task = 0, no_wait = 0;
	char line[32];

	spank_get_item(h.sp, S_TASK_ID, &task);
	if (!step.active || task == step.last_exited)
		return;
	step.last_exited = task;
	snprintf(line, sizeof(line), "exited %d", task);
	/* Not left to the exit hook, which may run after srun has returned. */
	if (++step.exited == step.tasks)
		step_release(h);
	else
		send_line(step.channel, line, -1, &no_wait);
}

/* The lock comes with the line "deadline MS", for all tries to release it together. */
static bool holds_lock(struct hook h)
{
	char line[MAX_LINE];

	if (step.worker <= 0 || receive_line(step.channel, line, NULL, MSG_PEEK) <= 0)
		return false;
	apply_reply(h, -1, line, &step.release);
	step.release.deadline_is_final = true;
	return true;
}

void step_release(struct hook h)
{
	struct reply *reply = &step.release;
	char line[MAX_LINE];

	if (!step.active)
		return;
	holds_lock(h);
	if (step.worker > 0)
		ask_worker(h, step.channel, "release", reply);
	reap_worker(step.worker, reply);
	/* Slurm's SIGKILL for the step can hit any worker. Another then works from the records. */
	if (holds_lock(h)) {
		for (int i = 0; i < RELEASE_TRIES && reply->verdict == NO_VERDICT && reply->ms_left > 0; i++)
			run_worker(h, "release", reply);
		report_no_verdict(reply);
	}
	while (receive_line(step.channel, line, NULL, 0) > 0)
		; /* drops the lock */
	step.active = false;
}
