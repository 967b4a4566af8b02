/* Carries out the lines of a worker's reply, such as "set NAME=VALUE" or "log TEXT". */
#include "plugin.h"

static char *gpu_names;

/*
 * Tells the worker which files this process may open. For "/dev/nvidia0 /dev/nvidia1", the answer "0 1 " is the
 * errno of each. Unlike open(), access() does not wake a GPU.
 */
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

	reply->wants_helper = !strcmp(kind, HELPER_VERB);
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
 * Rewrites CUDA_VISIBLE_DEVICES, which Slurm sets only after the worker has replied. The worker's line is "gpus ALL
 * OLD NEW OLD NEW ...". If Slurm's value names only some of those GPUs, each OLD in it becomes its NEW. Otherwise
 * the value becomes ALL.
 */
void name_gpus(struct hook h)
{
	char slurms[MAX_VALUE + 1], list[MAX_VALUE + 3], entry[128], named[MAX_LINE] = "";
	const char *all = strsep(&gpu_names, " "), *key, *name;
	bool names_only_some;

	if (!all)
		return;
	job_var(h, "CUDA_VISIBLE_DEVICES", slurms);
	snprintf(list, sizeof(list), ",%s,", slurms);
	while ((key = strsep(&gpu_names, " ")) && (name = strsep(&gpu_names, " "))) {
		snprintf(entry, sizeof(entry), ",%s,", key);
		if (strstr(list, entry))
			strcat(strcat(named, ","), name); /* shorter than the line that it is from */
	}
	names_only_some = *named && count_commas(named + 1) < count_commas(all);
	spank_setenv(h.sp, "CUDA_VISIBLE_DEVICES", names_only_some ? named + 1 : all, 1);
}
