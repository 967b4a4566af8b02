/* Another site's plugin. Like those for a private /tmp, it gives each job a /dev/shm that the user owns. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include <slurm/spank.h>

SPANK_PLUGIN(usershm, 1)

/* Its argument is the directory's mode. */
int slurm_spank_init_post_opt(spank_t sp, int ac, char **av)
{
	uint32_t job = 0, uid = 0;
	char path[64];

	if (spank_remote(sp) != 1 || ac != 1)
		return 0;
	spank_get_item(sp, S_JOB_ID, &job);
	spank_get_item(sp, S_JOB_UID, &uid);
	snprintf(path, sizeof(path), "/run/usershm.%u", job);
	mkdir(path, 0700);
	if (chown(path, uid, -1) || chmod(path, strtol(av[0], NULL, 8)) || unshare(CLONE_NEWNS))
		return -1;
	return mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) ?: mount(path, "/dev/shm", NULL, MS_BIND, NULL);
}
