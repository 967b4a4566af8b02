/*
 * A plugin that tells the soak what Slurm does on a node. It is listed after ours.
 *
 * A step that has the name NAME in SOAK_STEP adds "begin NODE JOB GPUS" to NAME.witness, and waits
 * while the soak has NAME.launch locked. At its end it adds "end NODE". A job's prolog and epilog add
 * "prolog NODE" and "epilog NODE" to JOB.witness.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include <slurm/spank.h>

SPANK_PLUGIN(witness, 1)

#define BATCH_STEP 0xfffffffbu

static char name[64];

static int open_file(const char *kind, int flags)
{
	char path[128];

	snprintf(path, sizeof(path), "/cluster/home/%s.%s", name, kind);
	return open(path, flags | O_CLOEXEC, 0644);
}

static void tell(const char *event, const char *more)
{
	int log = open_file("witness", O_WRONLY | O_CREAT | O_APPEND);

	dprintf(log, "%s %s %s\n", event, getenv("SLURMD_NODENAME"), more);
	close(log);
}

int slurm_spank_init_post_opt(spank_t sp, int ac __attribute__((unused)), char **av __attribute__((unused)))
{
	char gpus[64] = "", more[96];
	uint32_t job = 0, step = 0;
	int gate;

	if (spank_remote(sp) != 1 || spank_getenv(sp, "SOAK_STEP", name, 32) != ESPANK_SUCCESS)
		return 0;
	if (name[strlen(name) - 1] == '_') /* the script of an array */
		spank_getenv(sp, "SLURM_ARRAY_TASK_ID", name + strlen(name), 16);
	spank_get_item(sp, S_JOB_ID, &job);
	spank_get_item(sp, S_JOB_STEPID, &step);
	spank_getenv(sp, step == BATCH_STEP ? "SLURM_JOB_GPUS" : "SLURM_STEP_GPUS", gpus, sizeof(gpus));
	snprintf(more, sizeof(more), "%u %s", job, gpus);
	tell("begin", more);
	gate = open_file("launch", O_RDONLY);
	while (flock(gate, LOCK_SH) && errno == EINTR)
		;
	close(gate);
	return 0;
}

int slurm_spank_exit(spank_t sp, int ac __attribute__((unused)), char **av __attribute__((unused)))
{
	if (spank_remote(sp) == 1 && *name)
		tell("end", "");
	return 0;
}

static int tell_of_job(spank_t sp, const char *event)
{
	uint32_t job = 0;

	spank_get_item(sp, S_JOB_ID, &job);
	snprintf(name, sizeof(name), "%u", job);
	tell(event, "");
	return 0;
}

int slurm_spank_job_prolog(spank_t sp, int ac __attribute__((unused)), char **av __attribute__((unused)))
{
	return tell_of_job(sp, "prolog");
}

int slurm_spank_job_epilog(spank_t sp, int ac __attribute__((unused)), char **av __attribute__((unused)))
{
	return tell_of_job(sp, "epilog");
}
