/*
 * A step's life in slurmstepd and in its tasks. The channel is a socket from them to the step's worker. Under
 * contain_spank, some hooks run in a child of slurmstepd, and a descriptor that such a hook opens dies with that
 * child. So two descriptors are kept inside unread messages on the channel, which keep them open, and from which any
 * hook can take them: first the worker's end of the channel, and later the lock that shows the step to be running.
 */
#include "plugin.h"

#include <sys/mman.h>

#define RELEASE_TRIES 3
#define ROOM_FOR_A_TASK 4096 /* bytes in the channel */

static struct {
	bool active, is_extern;
	bool asked; /* it has a request. Without one, a task may run even if the worker fails. */
	bool needs_worker; /* if false, it needs one only if it can open a GPU, for a repair */
	int channel;
	int gate[2]; /* see wait_until_placed() */
	void *lines; /* memory that the tasks share; see wait_for_line() */
	pid_t worker;
	uint32_t tasks, exited;
	int last_exited;
	struct reply release;
} step = {.channel = -1, .gate = {-1, -1}, .last_exited = -1, .release.ms_left = 5000};

static bool has_var(struct hook h, const char *name)
{
	char value[MAX_VALUE + 1];

	return job_var(h, name, value);
}

static bool has_assigned_gpus(struct hook h, uint32_t id)
{
	return has_var(h, id == BATCH_STEP || id == INTERACTIVE_STEP ? "SLURM_JOB_GPUS" : "SLURM_STEP_GPUS");
}

/* Slurm can skip a requeued job's prolog, which then leaves no note. The worker checks the partition. */
static bool may_have_missed_default(struct hook h, uint32_t id)
{
	bool may_be_requeued = id == BATCH_STEP ? has_assigned_gpus(h, id) : has_var(h, "SLURM_RESTART_COUNT");

	return may_be_requeued && names_partition_with_default(h);
}

static bool inherits_our_daemon(struct hook h)
{
	char pipes[MAX_VALUE + 1];

	job_var(h, "CUDA_MPS_PIPE_DIRECTORY", pipes);
	return strstr(pipes, "/dev/shm/gpu_cmode.") == pipes;
}

static void open_sockets(void)
{
	int ends[2], no_wait = 0, room = step.tasks * ROOM_FOR_A_TASK;

	step.lines = mmap(NULL, sizeof(unsigned), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (step.lines == MAP_FAILED || open_channel(step.gate) || open_channel(ends))
		return;
	step.channel = ends[0];
	/* All the tasks that wait for room in one socket are woken for each line that leaves it. */
	if (step.tasks > 64)
		setsockopt(step.channel, SOL_SOCKET, SO_SNDBUFFORCE, &room, sizeof(room));
	send_line(ends[1], "end", ends[1], &no_wait);
	close(ends[1]);
}

void step_begin(struct hook h)
{
	uint32_t id = 0;

	if (step.active)
		return; /* the plugin is listed twice */
	spank_get_item(h.sp, S_JOB_STEPID, &id);
	spank_get_item(h.sp, S_JOB_LOCAL_TASK_COUNT, &step.tasks);
	step.is_extern = id == EXTERN_STEP;
	if (!step.is_extern) {
		keep_outer_mode(h);
		step.asked = has_request(h);
	}
	if (!step.asked && id == BATCH_STEP)
		step.asked = has_request_in_script(h);
	if (!step.asked)
		step.asked = has_note(h, "job") || has_note(h, "default") || may_have_missed_default(h, id);
	step.needs_worker = step.asked || inherits_our_daemon(h) || (has_assigned_gpus(h, id) && job_has_daemon(h));
	step.active = step.needs_worker || any_step_ended() || may_make_pending_reset(h);
	if (step.active)
		open_sockets();
	if (step.asked && has_var(h, "CUDA_MPS_LOG_DIRECTORY"))
		note_cwd_of_tasks();
}

/* If no worker starts, the channel closes. The tasks of a step with no request then run. */
static void start_step_worker(struct hook h)
{
	struct reply reply = {.ms_left = FIRST_WAIT_MS};
	char line[MAX_LINE];
	int end;

	if (receive_line(step.channel, line, &end, 0) > 0) {
		step.worker = step.needs_worker || may_open_a_gpu() ? start_worker(h, "step", end) : -1;
		close(end);
		reap_child(step.worker, &reply); /* the worker forks, and its first process ends at once */
	}
}

/* Tells the worker a task's process id. The worker ends when all tasks have, even if no hook comes to tell it. */
static void name_process(int task, pid_t pid)
{
	char line[64];
	int no_wait = 0;

	snprintf(line, sizeof(line), "process %d %d", task, pid);
	send_line(step.channel, line, -1, &no_wait);
}

static bool claim(struct hook h, int task, struct reply *reply)
{
	char line[32];

	snprintf(line, sizeof(line), "task %d", task);
	ask_worker(h, step.channel, line, reply);
	if (step.asked)
		report_no_verdict(reply);
	return reply->verdict == VERDICT_OK || (reply->verdict == NO_VERDICT && !step.asked);
}

/* Sets the job-wide mode. The extern step has no task that could ask for it, so slurmstepd asks. */
static void claim_for_job(struct hook h)
{
	struct reply reply = {.ms_left = FIRST_WAIT_MS};
	bool ok;

	start_step_worker(h);
	send_line(step.channel, "placed", -1, &reply.ms_left);
	ok = claim(h, 0, &reply);
	end_step_worker(step.worker, &reply);
	if (!ok)
		step_release(h);
}

void step_task_placed(struct hook h)
{
	int task = 0, ms_left = FIRST_WAIT_MS;
	pid_t pid = 0;

	if (!step.active)
		return;
	if (step.is_extern) {
		if (!step.worker)
			claim_for_job(h);
		return;
	}
	/* The worker must not start earlier: only now does the device cgroup keep it from other jobs' GPUs. */
	if (!step.worker)
		start_step_worker(h);
	spank_get_item(h.sp, S_TASK_ID, &task);
	spank_get_item(h.sp, S_TASK_PID, &pid);
	name_process(task, pid);
	/* Slurm puts the tasks into their cgroups in order. Until then, a task can open GPUs that are not its own. */
	if ((uint32_t)task + 1 == step.tasks) {
		send_line(step.channel, "placed", -1, &ms_left);
		send_line(step.gate[1], "placed", -1, &ms_left);
	}
}

bool step_claim(struct hook h)
{
	struct reply reply = {.ms_left = FIRST_WAIT_MS, .lines = step.channel >= 0 ? step.lines : NULL};
	int task = 0;
	bool ok;

	if (!step.active)
		return true;
	step.active = false; /* in this task's copy */
	let_signals_act();
	spank_get_item(h.sp, S_TASK_ID, &task);
	name_process(task, getpid());
	if (step.channel >= 0 && !wait_until_placed(step.gate[0]))
		return !step.asked; /* Slurm has said why */
	ok = claim(h, task, &reply);
	close(step.channel);
	put_signals_back();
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
	/* The release is not left to the exit hook, which may run after srun has returned. */
	if (++step.exited == step.tasks)
		step_release(h);
	else
		send_line(step.channel, line, -1, &no_wait);
}

/*
 * Looks whether the step's lock waits in the channel, which means that the worker may have changed a GPU. The lock
 * comes with the line "deadline MS", the time for all tries of the release together. Any other line is for the log.
 */
static bool holds_lock(struct hook h)
{
	char line[MAX_LINE];

	while (step.worker > 0 && receive_line(step.channel, line, NULL, MSG_PEEK) > 0) {
		bool is_lock = strstr(line, "deadline ") == line;

		apply_reply(h, -1, line, &step.release);
		if (is_lock) {
			step.release.deadline_is_final = true;
			return true;
		}
		receive_line(step.channel, line, NULL, 0);
	}
	return false;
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
	end_step_worker(step.worker, reply);
	/* The step's worker may have ended, or been killed with the step. A new worker then works from the records. */
	if (holds_lock(h)) {
		for (int i = 0; i < RELEASE_TRIES && reply->verdict == NO_VERDICT && reply->ms_left > 0; i++)
			run_worker(h, "release", reply);
		report_no_verdict(reply);
	}
	/* This drops the lock. */
	while (receive_line(step.channel, line, NULL, 0) > 0)
		apply_reply(h, -1, line, reply);
	step.active = false;
}
