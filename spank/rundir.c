/* What a hook does in /run/gpu_cmode and /dev by itself, so that most jobs need no worker. */
#include "plugin.h"

#include <dirent.h>
#include <glob.h>
#include <sys/file.h>

#define STATE_DIR "/run/gpu_cmode"

static uint32_t job_id(struct hook h)
{
	uint32_t job = 0;

	spank_get_item(h.sp, S_JOB_ID, &job);
	return job;
}

/*
 * The prolog leaves a file for a job's steps: "job7" has job 7's own request, "default7" its partition's default,
 * and "gpus7" only its GPUs. gpu-cmode reset leaves "keep7" if job 7 is running.
 */
bool has_note(struct hook h, const char *kind)
{
	char path[64];

	snprintf(path, sizeof(path), STATE_DIR "/%s%u", kind, job_id(h));
	return !access(path, F_OK);
}

/*
 * Removes the files of an earlier job with this number, whose epilog the node has missed. "keep7" stays, since
 * gpu-cmode reset can have written it for this very job.
 */
void remove_notes(struct hook h)
{
	static const char *const kinds[] = {"job", "default", "gpus", NULL};
	int dir = open(STATE_DIR, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	char name[32];

	if (dir < 0)
		return;
	for (const char *const *kind = kinds; *kind; kind++) {
		snprintf(name, sizeof(name), "%s%u", *kind, job_id(h));
		unlinkat(dir, name, 0);
	}
	close(dir);
}

static bool any_file_matches(const char *pattern)
{
	glob_t files;

	if (glob(pattern, GLOB_NOSORT, NULL, &files))
		return false;
	globfree(&files);
	return true;
}

/* Is a reset pending on some GPU, and has this job started since gpu-cmode reset ran? */
bool may_make_pending_reset(struct hook h)
{
	return any_file_matches(STATE_DIR "/due*") && !has_note(h, "keep");
}

bool job_has_daemon(struct hook h)
{
	char pattern[64];

	snprintf(pattern, sizeof(pattern), STATE_DIR "/steps/%u.*/mps*", job_id(h));
	return any_file_matches(pattern);
}

/*
 * A step's directory is locked while the step runs. An unlocked one means that the step has left something to
 * repair.
 */
bool any_step_ended(void)
{
	DIR *steps = opendir(STATE_DIR "/steps");
	bool ended = false;

	if (!steps)
		return false;
	for (struct dirent *entry; !ended && (entry = readdir(steps));) {
		int fd = *entry->d_name == '.' ? -1 : openat(dirfd(steps), entry->d_name, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);

		if (fd >= 0) {
			ended = !flock(fd, LOCK_SH | LOCK_NB);
			close(fd);
		}
	}
	closedir(steps);
	return ended;
}

bool may_open_a_gpu(void)
{
	glob_t files;
	bool may = false;

	if (glob("/dev/nvidia[0-9]*", 0, NULL, &files))
		return false;
	for (size_t i = 0; i < files.gl_pathc; i++)
		may |= !access(files.gl_pathv[i], R_OK | W_OK);
	globfree(&files);
	return may;
}
