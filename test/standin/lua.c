/* A stand-in for the Lua plugin on a submit host: the same plugin name and option, and no more. */
#include <stddef.h>
#include <stdint.h>

#include <slurm/spank.h>

SPANK_PLUGIN(lua, 1)

int slurm_spank_init(spank_t sp, int ac, char **av)
{
	struct spank_option option = {"gpu_cmode", "MODE", "compute mode", 1, 0, NULL};

	(void)ac;
	(void)av;
	return spank_option_register(sp, &option);
}
