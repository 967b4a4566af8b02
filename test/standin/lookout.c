/*
 * From 25.05, on cgroup v2, Slurm waits for a step's processes before it calls the exit hook.
 * This plugin does the same on any Slurm. It is listed before ours, and notes in
 * /driver/stragglers each process of ours that is still there after av[0] seconds.
 */
#define _GNU_SOURCE
#include <glob.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <slurm/spank.h>

SPANK_PLUGIN(lookout, 1)

/* Reads /proc/PID/NAME, with spaces for its NULs. */
static const char *read_text(const char *process, const char *name)
{
	static char text[4096];
	char path[64];
	FILE *file;
	size_t size = 0;

	snprintf(path, sizeof(path), "%s/%s", process, name);
	if ((file = fopen(path, "re"))) {
		size = fread(text, 1, sizeof(text) - 1, file);
		fclose(file);
	}
	for (size_t i = 0; i < size; i++)
		text[i] = text[i] ?: ' ';
	text[size] = '\0';
	return text;
}

/* A worker has the step among its arguments. A task that waits for it is our child, and is named gpu_cmode. */
static bool is_ours(const char *process, const char *step)
{
	const char *line = read_text(process, "cmdline");
	char state;
	int parent;

	if (strstr(line, "gpu_cmode.so ") && strstr(line, step))
		return true;
	return sscanf(read_text(process, "stat"), "%*d (gpu_cmode) %c %d", &state, &parent) == 2 && state != 'Z' && parent == getpid();
}

static bool find_ours(const char *step, char process[32])
{
	glob_t all;
	bool found = false;

	if (glob("/proc/[0-9]*", 0, NULL, &all))
		return false;
	for (size_t i = 0; !found && i < all.gl_pathc; i++) {
		snprintf(process, 32, "%s", all.gl_pathv[i]);
		found = is_ours(process, step);
	}
	globfree(&all);
	return found;
}

int slurm_spank_exit(spank_t sp, int ac, char **av)
{
	uint32_t job = 0, id = 0;
	char step[64], process[32];
	FILE *log;

	if (spank_remote(sp) != 1 || ac != 1)
		return 0;
	spank_get_item(sp, S_JOB_ID, &job);
	spank_get_item(sp, S_JOB_STEPID, &id);
	snprintf(step, sizeof(step), " job=%u step=%u ", job, id);
	for (int naps = 20 * atoi(av[0]); naps > 0; naps--) {
		if (!find_ours(step, process))
			return 0;
		usleep(50000);
	}
	if ((log = fopen("/driver/stragglers", "ae"))) {
		fprintf(log, "%s%s%s\n", process, step, read_text(process, "cmdline"));
		fclose(log);
	}
	return 0;
}
