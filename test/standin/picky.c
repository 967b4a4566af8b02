/*
 * Another site's plugin. Each of its arguments is HOOK:TASK:ACT. In that hook, for that task or
 * for "all", it does one of "fail", "die", "hold" until the test lets it go, or a number of seconds to
 * sleep. It spares the batch and the extern step, where Slurm would drain the node for a failure.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <slurm/spank.h>

SPANK_PLUGIN(picky, 1)

#define FIRST_UNNUMBERED_STEP 0xfffffff0u

static int act(const char *hook, spank_t sp, int ac, char **av)
{
	char where[32], whom[16], what[16];
	uint32_t step = 0;
	int task = 0;

	spank_get_item(sp, S_JOB_STEPID, &step);
	spank_get_item(sp, S_TASK_ID, &task);
	for (int i = 0; i < ac && step < FIRST_UNNUMBERED_STEP; i++) {
		if (sscanf(av[i], "%31[^:]:%15[^:]:%15s", where, whom, what) != 3 || strcmp(where, hook))
			continue;
		if (strcmp(whom, "all") && atoi(whom) != task)
			continue;
		if (!strcmp(what, "fail"))
			return -1;
		if (!strcmp(what, "die"))
			_exit(1);
		while (!strcmp(what, "hold") && access("/cluster/home/picky.go", F_OK))
			usleep(20000);
		for (unsigned left = atoi(what); left > 0;)
			left = sleep(left);
	}
	return 0;
}

#define HOOK(name) \
	int slurm_spank_##name(spank_t sp, int ac, char **av) \
	{ \
		return act(#name, sp, ac, av); \
	}

HOOK(user_init)
HOOK(task_init_privileged)
HOOK(task_post_fork)
HOOK(task_exit)
