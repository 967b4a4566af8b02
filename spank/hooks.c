/*
 * Slurm's entry points. On a node, a failure in most of them drains it, so only the
 * epilog ever returns one, and only where the site asked for that.
 */
#include "plugin.h"

#include <unistd.h>

SPANK_PLUGIN(gpu_cmode, 1)

static bool on_submit_host(void)
{
	return spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR;
}

int slurm_spank_init(spank_t sp, int ac, char **av)
{
	if (on_submit_host() || spank_remote(sp) == 1)
		register_option(sp, ac, av);
	if (spank_remote(sp) == 1)
		note_early_request(sp);
	return 0;
}

int slurm_spank_init_post_opt(spank_t sp, int ac, char **av)
{
	if (on_submit_host())
		submit(sp, ac, av);
	else if (spank_remote(sp) == 1)
		step_begin(sp, ac, av);
	return 0;
}

int slurm_spank_task_post_fork(spank_t sp, int ac, char **av)
{
	step_task_placed(sp, ac, av);
	return 0;
}

int slurm_spank_task_init_privileged(spank_t sp, int ac, char **av)
{
	/* This is the task's own process. Under "optional", Slurm would ignore a -1. */
	if (!step_claim(sp, ac, av))
		_exit(1);
	return 0;
}

int slurm_spank_task_exit(spank_t sp, int ac, char **av)
{
	step_task_exited(sp, ac, av);
	return 0;
}

int slurm_spank_exit(spank_t sp, int ac, char **av)
{
	step_release(sp, ac, av);
	return 0;
}

static enum verdict job_script(spank_t sp, const char *verb, int ac, char **av)
{
	struct call call = {0};
	struct reply reply;

	describe(&call, sp, ac, av);
	run_worker(sp, verb, &call, &reply);
	return reply.verdict;
}

int slurm_spank_job_prolog(spank_t sp, int ac, char **av)
{
	if (has_request(sp))
		job_script(sp, "prolog", ac, av);
	return 0;
}

int slurm_spank_job_epilog(spank_t sp, int ac, char **av)
{
	if (!job_is_noted(sp) && !any_step_ended())
		return 0;
	return job_script(sp, "epilog", ac, av) == VERDICT_FAIL ? -1 : 0;
}
