/* The option, and the variables by which a request reaches a node. */
#include "plugin.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define OPTION_VAR "_SLURM_SPANK_OPTION_gpu_cmode_gpu_cmode"
#define LUA_VAR "_SLURM_SPANK_OPTION_lua_gpu_cmode"
#define CONTROL_VAR "GPU_CMODE"

/* Any of these is a request. internal/hook/routes.go knows which one counts. */
static const char *const step_vars[] = {
	REQUEST_VAR, "SLURM_SPANK_" CONTROL_VAR, "SLURM_SPANK_" OPTION_VAR,
	LUA_VAR, "SLURM_SPANK_" LUA_VAR, NULL,
};
static const char *const prolog_vars[] = {"SPANK_" CONTROL_VAR, "SPANK_" LUA_VAR, NULL};
static const char *const gpu_vars[] = {
	"SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_SHARDS_ON_NODE",
	"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", NULL,
};

static bool option_given;
static char option[MAX_VALUE + 1];
static char lua_option[MAX_VALUE + 1];

static int take_option(int val, const char *text, int remote)
{
	(void)val;
	option_given = true;
	snprintf(option, sizeof(option), "%s", text ? text : "");
	if (remote)
		return 0;
	/* An empty variable would be no request, which the node could not refuse. */
	setenv(REQUEST_VAR, *option ? option : " ", 1);
	if (!strcmp(program_invocation_short_name, "scrontab"))
		slurm_error(PREFIX "scrontab drops --gpu_cmode: start the command with srun --gpu_cmode=MODE");
	return 0; /* after a -1, Slurm would echo the whole value */
}

static const char *site_default(int ac, char **av)
{
	static const char *const names[] = {"shared", "exclusive", "prohibited"};

	for (int i = 0; i < ac; i++) {
		if (strncasecmp(av[i], "default=", 8))
			continue;
		for (size_t m = 0; m < sizeof(names) / sizeof(*names); m++)
			if (!strncasecmp(av[i] + 8, names[m], strlen(names[m])))
				return names[m];
		if (!strncasecmp(av[i] + 8, "previous", 8))
			return "the GPU's previous mode";
	}
	return "exclusive";
}

void register_option(spank_t sp, int ac, char **av)
{
	char usage[160];
	struct spank_option alias = {"gpu-cmode", "MODE", "Same as --gpu_cmode", 1, 0, take_option};
	struct spank_option usual = {"gpu_cmode", "<shared|exclusive|prohibited>", usage, 1, 0, take_option};

	snprintf(usage, sizeof(usage), "Put the job's GPUs in this compute mode while it runs. Default is %s",
		 site_default(ac, av));
	spank_option_register(sp, &alias);
	spank_option_register(sp, &usual);

	/* Slurm would replay this one as an option, over the variable that outranks it. */
	if (spank_remote(sp) != 1 && getenv(REQUEST_VAR))
		unsetenv("SLURM_SPANK_" OPTION_VAR);
}

/* Reads a variable of the job, cut to MAX_VALUE bytes. */
static bool job_var(spank_t sp, const char *name, char value[MAX_VALUE + 1])
{
	*value = '\0';
	if (spank_remote(sp) == 1) {
		spank_err_t err = spank_getenv(sp, name, value, MAX_VALUE + 1);

		if (err == ESPANK_NOSPACE && !*value)
			memset(value, '?', MAX_VALUE);
		value[MAX_VALUE] = '\0';
	} else if (getenv(name)) {
		snprintf(value, MAX_VALUE + 1, "%s", getenv(name));
	}
	if (!*value && !strcmp(name, LUA_VAR))
		strcpy(value, lua_option);
	return *value;
}

/* Slurm erases the variables of plugins' options between init and init_post_opt. */
void note_early_request(spank_t sp)
{
	char value[MAX_VALUE + 1];

	job_var(sp, LUA_VAR, value);
	strcpy(lua_option, value);
}

/* Adds those of the variables that are set to a call, if there is one. */
static bool pass_vars(struct call *call, spank_t sp, const char *const *names)
{
	char value[MAX_VALUE + 1];
	bool any = false;

	for (; *names; names++) {
		if (!job_var(sp, *names, value))
			continue;
		any = true;
		if (call)
			add_word(call, "env=%s=%s", *names, value);
	}
	return any;
}

static const char *const *request_vars(spank_t sp)
{
	return spank_remote(sp) == 1 ? step_vars : prolog_vars;
}

bool has_request(spank_t sp)
{
	return option_given || pass_vars(NULL, sp, request_vars(sp));
}

static void describe_site(struct call *call, int ac, char **av)
{
	for (int i = 0; i < ac; i++)
		add_word(call, "arg=%s", av[i]);
	if (option_given)
		add_word(call, "option=%s", option);
}

/* Everything that a worker on a node is told. */
void describe(struct call *call, spank_t sp, int ac, char **av)
{
	uint32_t job = 0, step = EXTERN_STEP;
	uid_t uid = 0;

	spank_get_item(sp, S_JOB_ID, &job);
	spank_get_item(sp, S_JOB_UID, &uid);
	if (spank_remote(sp) == 1)
		spank_get_item(sp, S_JOB_STEPID, &step);
	else if (getenv("SLURM_CONF"))
		add_word(call, "env=SLURM_CONF=%s", getenv("SLURM_CONF"));
	add_word(call, "job=%u", job);
	add_word(call, "step=%u", step);
	add_word(call, "uid=%u", uid);
	add_word(call, "node=%s", node_name());
	describe_site(call, ac, av);
	pass_vars(call, sp, request_vars(sp));
	pass_vars(call, sp, gpu_vars);
}

/* Runs on the submit host, once for each component of the job. */
void submit(spank_t sp, int ac, char **av)
{
	static bool later_component;
	static char earlier[MAX_VALUE + 1];
	struct call call = {0};
	struct reply reply;

	if (option_given) {
		describe_site(&call, ac, av);
		add_word(&call, "client=%s", program_invocation_short_name);
		if (later_component)
			add_word(&call, "earlier=%s", earlier);
		/* With no verdict, as under a low "ulimit -v", the node is the judge. */
		run_worker(sp, "check", &call, &reply);
		if (reply.verdict == VERDICT_FAIL)
			exit(1);
		/* Both spellings share Slurm's variable, which may so hold the value that lost. */
		unsetenv(OPTION_VAR);
		spank_job_control_unsetenv(sp, OPTION_VAR);
	}
	later_component = true;

	/* For the prolog. A lone srun needs no job-wide mode: its one step is the job. */
	unsetenv("SLURM_SPANK_" CONTROL_VAR);
	if (job_var(sp, REQUEST_VAR, earlier) && spank_context() == S_CTX_ALLOCATOR)
		spank_job_control_setenv(sp, CONTROL_VAR, earlier, 1);
}
