/*
 * A stand-in for PySlurm: submits a one-GPU job through libslurm, with no SPANK options.
 * usage: pyslurm SCRIPT_TEXT VARIABLE=VALUE...
 */
#include <stdio.h>
#include <unistd.h>

#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>
#include <slurm/slurm_version.h>

int main(int argc, char **argv)
{
	submit_response_msg_t *response;
	job_desc_msg_t job;

	if (argc < 3)
		return 2;
	slurm_init(NULL);
	slurm_init_job_desc_msg(&job);
	job.script = argv[1];
	job.environment = argv + 2;
	job.env_size = argc - 2;
	job.tres_per_job = "gres:gpu:1";
	job.work_dir = getcwd(NULL, 0);
	job.user_id = getuid();
	job.group_id = getgid();
	if (slurm_submit_batch_job(&job, &response)) {
		slurm_perror("slurm_submit_batch_job");
		return 1;
	}
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(25, 11, 0)
	printf("%u\n", response->step_id.job_id);
#else
	printf("%u\n", response->job_id);
#endif
	return 0;
}
