/* Hands the lines of a worker's reply to Slurm. docs/design.md lists them. */
#include "plugin.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* From slurmstepd's own environment, not the job's. */
const char *node_name(void)
{
	static char host[256];

	if (getenv("SLURMD_NODENAME"))
		return getenv("SLURMD_NODENAME");
	gethostname(host, sizeof(host) - 1);
	return host;
}

static void keep(struct reply *reply, const char *kind, const char *text)
{
	size_t used = strlen(reply->repeat);

	if (used + strlen(kind) + strlen(text) + sizeof(" \nfail\n") < sizeof(reply->repeat))
		sprintf(reply->repeat + used, "%s %s\n", kind, text);
}

static void obey_line(spank_t sp, const char *kind, char *text, struct reply *reply, int64_t *deadline)
{
	if (!strcmp(kind, "deadline") && deadline) {
		*deadline = now_ms() + atoi(text);
	} else if (!strcmp(kind, "log")) {
		slurm_info(PREFIX "%s", text);
	} else if (!strcmp(kind, "warn")) {
		slurm_spank_log(PREFIX "%s", text);
	} else if (!strcmp(kind, "error")) {
		keep(reply, kind, text);
		slurm_error(PREFIX "%s", text);
	} else if (!strcmp(kind, "set") && strchr(text, '=')) {
		keep(reply, kind, text);
		kind = strsep(&text, "=");
		spank_setenv(sp, kind, text, 1);
	} else if (!strcmp(kind, "unset")) {
		spank_unsetenv(sp, text);
	} else if (!strcmp(kind, "hold")) {
		snprintf(reply->hold, sizeof(reply->hold), "%s", text);
	} else if (!strcmp(kind, "watch") && reply->watched < MAX_DEVICES) {
		snprintf(reply->watch[reply->watched++], sizeof(*reply->watch), "%s", text);
	} else if (!strcmp(kind, "skip")) {
		reply->skip = true;
	} else if (!strcmp(kind, "ok") || !strcmp(kind, "detach")) {
		reply->verdict = VERDICT_OK;
		reply->detach = !strcmp(kind, "detach");
	} else if (!strcmp(kind, "fail")) {
		reply->verdict = VERDICT_FAIL;
	}
}

/* Obeys the whole lines in a string, and returns how many bytes they took. */
size_t obey(spank_t sp, char *lines, struct reply *reply, int64_t *deadline)
{
	char *line = lines, *end;

	for (; (end = strchr(line, '\n')); line = end + 1) {
		char *text = line;

		*end = '\0';
		strsep(&text, " ");
		obey_line(sp, line, text ? text : end, reply, deadline);
	}
	return line - lines;
}

/* Says what a worker could not. */
void obey_failure(spank_t sp, struct reply *reply, const char *cause)
{
	char text[512];

	snprintf(text, sizeof(text), "%s: %s", node_name(), cause);
	obey_line(sp, "error", text, reply, NULL);
}
