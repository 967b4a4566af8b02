/* Another site's plugin, which ends task 1 before ours has seen it. */
#include <stdint.h>
#include <unistd.h>

#include <slurm/spank.h>

SPANK_PLUGIN(picky, 1)

int slurm_spank_task_init_privileged(spank_t sp, int ac, char **av)
{
	int task = 0;

	(void)ac;
	(void)av;
	spank_get_item(sp, S_TASK_ID, &task);
	if (task == 1)
		_exit(1);
	return 0;
}
