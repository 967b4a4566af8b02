/* The option, the variables by which a request reaches a node, and what a worker is told. */
#include "plugin.h"

#define REQUEST_VAR "SLURM_GPU_CMODE"
#define OPTION_VAR "_SLURM_SPANK_OPTION_gpu_cmode_gpu_cmode"
#define LUA_VAR "_SLURM_SPANK_OPTION_lua_gpu_cmode"
#define OPTION_MARK "GPU_CMODE_OPTION"
#define RESULT_VAR "SLURM_STEP_GPU_CMODE"
#define NO_ELEMENT 0xfffffffeu /* Slurm's NO_VAL */

/* Each of these variables can carry a request. spank/internal/worker/variables.go decides which one counts. */
static const char *const submit_vars[] = {REQUEST_VAR, NULL};
static const char *const step_vars[] = {
	REQUEST_VAR, "SLURM_SPANK_GPU_CMODE", "SLURM_SPANK_" OPTION_VAR, LUA_VAR, "SLURM_SPANK_" LUA_VAR, NULL,
};
static const char *const prolog_vars[] = {"SPANK_GPU_CMODE", "SPANK_" LUA_VAR, "SPANK_SRUN_GPU_CMODE", NULL};

static const char *const other_vars[] = {
	"SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_JOB_PARTITION", "SLURM_SHARDS_ON_NODE",
	"CUDA_VISIBLE_DEVICES", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_MPS_PIPE_DIRECTORY",
	"CUDA_MPS_LOG_DIRECTORY", "CUDA_DEVICE_ORDER", "SLURM_HET_SIZE", "SLURM_SPANK_" OPTION_MARK, NULL,
};

static bool option_given, later_component;
static char option[MAX_VALUE + 1], lua_option[MAX_VALUE + 1];
static char earlier[MAX_VALUE + 1]; /* the request of a heterogeneous job's previous component */
static char outer[MAX_VALUE + 1];   /* the mode of the script or task that has started this step */

static const char *variable; /* SBATCH_GPU_CMODE or SALLOC_GPU_CMODE, if the request has come from there */
static const char *script;   /* the path of a batch script that may have the option */

/* A site may have moved the program aside for a wrapper, as to "sbatch.real". */
static bool is_program(const char *name)
{
	return strstr(program_invocation_short_name, name);
}

static int take_option(int val, const char *text, int remote)
{
	(void)val;
	if (is_program("scrontab")) {
		slurm_error(PREFIX "scrontab would drop --gpu_cmode: start the command with srun --gpu_cmode=MODE");
		return -1;
	}
	option_given = true;
	snprintf(option, sizeof(option), "%s", text ? text : "");
	/* An empty variable would be no request, which the node could not refuse. */
	if (!remote)
		setenv(REQUEST_VAR, *option ? option : " ", 1);
	return 0; /* after a -1, Slurm would echo the whole value */
}

/* Slurm calls take_option() after this, so the option wins over the variable. */
static void take_programs_variable(void)
{
	const char *name = is_program("sbatch") ? "SBATCH_GPU_CMODE" : is_program("salloc") ? "SALLOC_GPU_CMODE" : NULL;
	const char *value = name ? getenv(name) : NULL;

	if (value && *value) {
		setenv(REQUEST_VAR, value, 1);
		variable = name;
	}
}

void register_option(struct hook h)
{
	char modes[MAX_HELP], usage[MAX_HELP];
	struct spank_option alias = {"gpu-cmode", "MODE", "Same as --gpu_cmode", 1, 0, take_option};
	struct spank_option usual = {"gpu_cmode", modes, usage, 1, 0, take_option};

	help_modes(h, modes);
	help_usage(h, usage);
	spank_option_register(h.sp, &alias);
	spank_option_register(h.sp, &usual);
	take_programs_variable();

	/* "sbatch --gpu_cmode=shared" exports this, and it would beat an inner "srun --gpu-cmode=prohibited". */
	if (spank_remote(h.sp) != 1 && getenv(REQUEST_VAR))
		unsetenv("SLURM_SPANK_" OPTION_VAR);
}

/* Reads a variable of the job, cut to MAX_VALUE bytes. */
bool job_var(struct hook h, const char *name, char value[MAX_VALUE + 1])
{
	*value = '\0';
	if (spank_remote(h.sp) != 1)
		snprintf(value, MAX_VALUE + 1, "%s", getenv(name) ?: "");
	else if (spank_getenv(h.sp, name, value, MAX_VALUE + 1) == ESPANK_NOSPACE && !*value)
		memset(value, '?', MAX_VALUE);
	value[MAX_VALUE] = '\0';
	if (!*value && !strcmp(name, LUA_VAR))
		memmove(value, lua_option, sizeof(lua_option));
	return *value;
}

/* Slurm erases the variables of plugins' options between init and init_post_opt. */
void keep_lua_option(struct hook h)
{
	job_var(h, LUA_VAR, lua_option);
}

/* SLURM_STEP_GPU_CMODE tells a task its own mode, so an inherited value must go. The worker needs that value. */
void keep_outer_mode(struct hook h)
{
	job_var(h, RESULT_VAR, outer);
	spank_unsetenv(h.sp, RESULT_VAR);
}

/* Runs on the submit host, once for each component of the job. */
void pass_request_on(struct hook h)
{
	if (option_given) {
		/* After "--gpu-cmode=shared --gpu_cmode=prohibited", Slurm's variable may hold either. */
		unsetenv(OPTION_VAR);
		spank_job_control_unsetenv(h.sp, OPTION_VAR);
	}
	later_component = true;
	/*
	 * On the node, Slurm calls no option callback for a batch script. This mark tells the node that sbatch had the
	 * option.
	 */
	if (option_given && is_program("sbatch"))
		spank_job_control_setenv(h.sp, OPTION_MARK, "1", 1);
	/* The prolog gets this as SPANK_GPU_CMODE. The request of an srun is not the job's, so it has another name. */
	unsetenv("SLURM_SPANK_GPU_CMODE");
	if (job_var(h, REQUEST_VAR, earlier))
		spank_job_control_setenv(h.sp, spank_context() == S_CTX_ALLOCATOR ? "GPU_CMODE" : "SRUN_GPU_CMODE", earlier, 1);
}

static const char *const *request_vars(struct hook h)
{
	return spank_remote(h.sp) == 1 ? step_vars : spank_context() == S_CTX_JOB_SCRIPT ? prolog_vars : submit_vars;
}

/* Returns whether any of the variables is set, and adds those that are to words, if given. */
static bool pass_vars(FILE *words, struct hook h, const char *const *names)
{
	char value[MAX_VALUE + 1];
	bool any = false;

	for (; *names; names++) {
		any |= job_var(h, *names, value);
		if (words && *value)
			fprintf(words, "env=%s=%s%c", *names, value, 0);
	}
	return any;
}

bool has_request(struct hook h)
{
	return option_given || pass_vars(NULL, h, request_vars(h));
}

bool has_request_in_script(struct hook h)
{
	script = script_with_option(h);
	return script;
}

/* Finds "viz" in "partition_default=shared:login,viz". Slurm may have left a CR at the end. */
static bool lists_name(const char *argument, const char *name)
{
	size_t length = strlen(name);

	for (const char *mark = strchr(argument, ':'); mark; mark = strchr(mark + 1, ','))
		if (!strncmp(mark + 1, name, length) && strchr(",\r", mark[1 + length]))
			return true;
	return false;
}

/* In an srun's step, SLURM_JOB_PARTITION can be a list of partitions, or whatever the user has exported. */
bool names_partition_with_default(struct hook h)
{
	static const char key[] = "partition_default=";
	char partitions[MAX_VALUE + 1], *rest = partitions, *name;

	job_var(h, "SLURM_JOB_PARTITION", partitions);
	while ((name = strsep(&rest, ",")))
		for (int i = 0; i < h.ac; i++)
			if (!strncasecmp(h.av[i], key, strlen(key)) && lists_name(h.av[i], name))
				return true;
	return false;
}

/* getenv() reads the environment that slurmd gave to this process, not the job's. */
const char *node_name(void)
{
	return getenv("SLURMD_NODENAME") ?: "";
}

/* Writes a worker's arguments, each with a NUL after it. What Slurm does not know here stays 0. */
void describe(FILE *words, struct hook h)
{
	uint32_t job = 0, step = EXTERN_STEP, tasks = 0, uid = 0, gid = 0;
	uint32_t array = 0, element = NO_ELEMENT;
	gid_t *groups = NULL;
	char *version = NULL;
	int count = 0;

	if (spank_remote(h.sp) == 1 || spank_context() == S_CTX_JOB_SCRIPT) {
		spank_get_item(h.sp, S_JOB_ID, &job);
		spank_get_item(h.sp, S_JOB_UID, &uid);
		fprintf(words, "node=%s%cenv=SLURM_CONF=%s%c", node_name(), 0, getenv("SLURM_CONF") ?: "", 0);
	}
	if (spank_remote(h.sp) == 1) {
		spank_get_item(h.sp, S_JOB_STEPID, &step);
		spank_get_item(h.sp, S_JOB_LOCAL_TASK_COUNT, &tasks);
		spank_get_item(h.sp, S_JOB_GID, &gid);
		spank_get_item(h.sp, S_JOB_SUPPLEMENTARY_GIDS, &groups, &count);
		spank_get_item(h.sp, S_JOB_ARRAY_ID, &array);
		spank_get_item(h.sp, S_JOB_ARRAY_TASK_ID, &element);
	}
	if (array && element != NO_ELEMENT)
		fprintf(words, "array=%u_%u%c", array, element, 0);
	fprintf(words, "job=%u%cstep=%u%ctasks=%u%cuid=%u%cgid=%u%c", job, 0, step, 0, tasks, 0, uid, 0, gid, 0);
	if (spank_get_item(h.sp, S_SLURM_VERSION, &version) == ESPANK_SUCCESS)
		fprintf(words, "slurm=%s%c", version, 0);
	if (variable)
		fprintf(words, "variable=%s%c", variable, 0);
	if (script)
		fprintf(words, "script=%s%c", script, 0);
	for (int i = 0; i < count; i++)
		fprintf(words, "group=%u%c", groups[i], 0);
	for (int i = 0; i < h.ac; i++)
		fprintf(words, "arg=%s%c", h.av[i], 0);
	if (option_given)
		fprintf(words, "option=%s%c", option, 0);
	if (later_component)
		fprintf(words, "earlier=%s%c", earlier, 0);
	if (*outer)
		fprintf(words, "env=" RESULT_VAR "=%s%c", outer, 0);
	pass_vars(words, h, request_vars(h));
	pass_vars(words, h, other_vars);
}
