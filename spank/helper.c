/* What a task tells its helper, the worker that starts an MPS daemon for it. */
#include "plugin.h"

#include <limits.h>
#include <pthread.h>

/*
 * SPANK gives a job's cores only in Slurm's own numbering. This function of slurmstepd turns them
 * into the kernel's, for task/cgroup. It is not part of SPANK, so we can do without it.
 */
extern int xcpuinfo_abs_to_mac(char *cores, char **cpus) __attribute__((weak));

static char cwd[PATH_MAX];

static void note_cwd(void)
{
	if (!getcwd(cwd, sizeof(cwd)))
		*cwd = '\0';
}

/* A task is forked in its working directory. If it then joins the job's own mounts, it is in "/" when our hook runs. */
void note_cwd_of_tasks(void)
{
	pthread_atfork(NULL, NULL, note_cwd);
}

void describe_task(FILE *words, struct hook h)
{
	char *cores = NULL, *cpus = NULL;

	fprintf(words, "cwd=%s%c", cwd, 0);
	spank_get_item(h.sp, S_JOB_ALLOC_CORES, &cores);
	if (cores && xcpuinfo_abs_to_mac && !xcpuinfo_abs_to_mac(cores, &cpus))
		fprintf(words, "cpus=%s%c", cpus, 0);
}
