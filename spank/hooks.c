/*
 * Slurm's entry points. On a node, a failure in most of them drains it, so only the
 * epilog ever returns one, and only where the site asked for that.
 */
#include "plugin.h"

SPANK_PLUGIN(gpu_cmode, 1)

#define HOOK ((struct hook){sp, ac, av})

static bool on_submit_host(void)
{
	return spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR;
}

/* If the worker cannot run, as under a low "ulimit -v", a submit host lets the job pass. The node judges it. */
static bool worker_refuses(struct hook h, const char *verb)
{
	struct reply reply = {.ms_left = FIRST_WAIT_MS};

	run_worker(h, verb, &reply);
	if (!on_submit_host())
		report_no_verdict(&reply);
	return reply.verdict == VERDICT_FAIL;
}

int slurm_spank_init(spank_t sp, int ac, char **av)
{
	if (on_submit_host() || spank_remote(sp) == 1)
		register_option(HOOK);
	if (spank_remote(sp) == 1)
		keep_lua_option(HOOK);
	return 0;
}

int slurm_spank_init_post_opt(spank_t sp, int ac, char **av)
{
	if (on_submit_host()) {
		if (has_request(HOOK) && worker_refuses(HOOK, "check"))
			exit(1);
		pass_request_on(HOOK);
	} else if (spank_remote(sp) == 1) {
		step_begin(HOOK);
	}
	return 0;
}

int slurm_spank_task_post_fork(spank_t sp, int ac, char **av)
{
	step_task_placed(HOOK);
	return 0;
}

int slurm_spank_task_init_privileged(spank_t sp, int ac, char **av)
{
	/* This is the task's own process. Under "optional", Slurm would ignore a -1. */
	if (!step_claim(HOOK))
		_exit(1);
	return 0;
}

int slurm_spank_task_init(spank_t sp, int ac, char **av)
{
	name_gpus(HOOK);
	return 0;
}

int slurm_spank_task_exit(spank_t sp, int ac, char **av)
{
	step_task_exited(HOOK);
	return 0;
}

int slurm_spank_exit(spank_t sp, int ac, char **av)
{
	step_release(HOOK);
	return 0;
}

int slurm_spank_job_prolog(spank_t sp, int ac, char **av)
{
	remove_notes(HOOK);
	if ((has_request(HOOK) || names_partition_with_default(HOOK)) && (getenv("SLURM_JOB_GPUS") || may_open_a_gpu()))
		worker_refuses(HOOK, "prolog");
	return 0;
}

int slurm_spank_job_epilog(spank_t sp, int ac, char **av)
{
	bool noted = has_note(HOOK, "job") || has_note(HOOK, "default") || has_note(HOOK, "gpus");
	bool work = noted || has_note(HOOK, "keep") || any_step_ended();

	return work && worker_refuses(HOOK, "epilog") ? -1 : 0;
}
