/* Does what the lines of a worker's reply say. docs/design.md lists them. */
#include "plugin.h"

static char *gpu_names;

/* "/dev/nvidia0 /dev/nvidia1" gets "0 1 ": the errno for each. access() does not wake a GPU. */
static void probe(int worker, char *paths, struct reply *reply)
{
	char answer[MAX_LINE] = "";
	size_t used = 0;

	for (char *path; (path = strsep(&paths, " ")) && used + 16 < sizeof(answer);)
		used += sprintf(answer + used, "%d ", access(path, R_OK | W_OK) ? errno : 0);
	send_line(worker, answer, -1, &reply->ms_left);
}

void apply_reply(struct hook h, int from, char *line, struct reply *reply)
{
	char *text = strsep(&line, "\n");
	const char *kind = strsep(&text, " ");

	reply->wants_child = !strcmp(kind, "child");
	if (!text) {
		if (!strcmp(kind, "ok"))
			reply->verdict = VERDICT_OK;
		else if (!strcmp(kind, "fail"))
			reply->verdict = VERDICT_FAIL;
	} else if (!strcmp(kind, "deadline") && !reply->deadline_is_final) {
		reply->ms_left = atoi(text);
	} else if (!strcmp(kind, "log")) {
		slurm_info(PREFIX "%s", text);
	} else if (!strcmp(kind, "warn")) {
		slurm_spank_log(PREFIX "%s", text);
	} else if (!strcmp(kind, "error")) {
		slurm_error(PREFIX "%s", text);
	} else if (!strcmp(kind, "set") && strchr(text, '=')) {
		kind = strsep(&text, "=");
		spank_setenv(h.sp, kind, text, 1);
	} else if (!strcmp(kind, "unset") && spank_remote(h.sp) == 1) {
		spank_unsetenv(h.sp, text);
	} else if (!strcmp(kind, "unset")) {
		unsetenv(text);
	} else if (!strcmp(kind, "probe")) {
		probe(from, text, reply);
	} else if (!strcmp(kind, "gpus")) {
		gpu_names = strdup(text);
	}
}

void report_no_verdict(const struct reply *reply)
{
	if (reply->verdict == NO_VERDICT)
		slurm_error(PREFIX "%s: the worker %s", node_name(), reply->ms_left > 0 ? "died" : "did not answer in time");
}

static int count_commas(const char *text)
{
	int count = 0;

	for (; *text; text++)
		count += *text == ',';
	return count;
}

/*
 * Slurm sets a task's CUDA_VISIBLE_DEVICES after the worker has spoken. Given the line
 * "gpus 0,1 2 A 3 B", this turns Slurm's "3" into "B". A value that names both GPUs, or neither, becomes "0,1".
 */
void name_gpus(struct hook h)
{
	char slurms[MAX_VALUE + 1], list[MAX_VALUE + 3], entry[128], named[MAX_LINE] = "";
	const char *all = strsep(&gpu_names, " "), *key, *name;

	if (!all)
		return;
	job_var(h, "CUDA_VISIBLE_DEVICES", slurms);
	snprintf(list, sizeof(list), ",%s,", slurms);
	while ((key = strsep(&gpu_names, " ")) && (name = strsep(&gpu_names, " "))) {
		snprintf(entry, sizeof(entry), ",%s,", key);
		if (strstr(list, entry))
			strcat(strcat(named, ","), name); /* shorter than the line that it is from */
	}
	spank_setenv(h.sp, "CUDA_VISIBLE_DEVICES", *named && count_commas(named + 1) < count_commas(all) ? named + 1 : all, 1);
}
