/* A stand-in for the Lua plugin on a submit host: the same name and option, and it fails if its line names no script. */
#include <stddef.h>
#include <stdint.h>

#include <slurm/spank.h>

SPANK_PLUGIN(lua, 1)

int slurm_spank_init(spank_t sp, int ac, char **av)
{
	struct spank_option option = {"gpu_cmode", "MODE", "compute mode", 1, 0, NULL};

	(void)av;
	return ac == 0 ? -1 : (int)spank_option_register(sp, &option);
}
