/*
 * What the plugin's C files share. They run inside Slurm's processes, and never call Go. A hook is a function that
 * Slurm calls. A worker is this same library, which a hook runs as a separate program to do the work in Go.
 */
#ifndef GPU_CMODE_PLUGIN_H
#define GPU_CMODE_PLUGIN_H

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <slurm/spank.h>

#define PREFIX "gpu_cmode: "
#define INTERACTIVE_STEP 0xfffffffau
#define BATCH_STEP 0xfffffffbu
#define EXTERN_STEP 0xfffffffcu
#define WORKER_FD 3
#define HELPER_VERB "child" /* the protocol's word for the helper, a worker that starts an MPS daemon */
#define MAX_VALUE 1024 /* bytes of a variable that reach the worker */
#define MAX_HELP 160
#define MAX_LINE 16384
#define FIRST_WAIT_MS 30000 /* until the worker names its own deadline */
#define SILENCE_MS 5000	    /* after that deadline, a worker that tells no task anything for this long has stopped */

/* What Slurm passes to a hook. */
struct hook {
	spank_t sp;
	int ac;
	char **av;
};

/* One exchange with a worker. */
struct reply {
	enum { NO_VERDICT, VERDICT_OK, VERDICT_FAIL } verdict;
	int ms_left;
	bool deadline_is_final;
	bool wants_helper; /* the worker needs a helper, which only this task can start */
	/*
	 * For a task that waits: how many lines all the step's tasks have got so far, and how many they had got when
	 * this task's time last ran out.
	 */
	_Atomic unsigned *lines;
	unsigned lines_before;
};

/* channel.c */
int open_channel(int ends[2]);
bool wait_for(int fd, short events, int *ms_left);
bool send_line(int to, const char *line, int fd, int *ms_left);
ssize_t receive_line(int from, char line[MAX_LINE], int *fd, int flags);

/* helper.c */
void note_cwd_of_tasks(void);
void describe_task(FILE *words, struct hook h);

/* help.c */
void help_modes(struct hook h, char text[MAX_HELP]);
void help_usage(struct hook h, char text[MAX_HELP]);

/* request.c */
void register_option(struct hook h);
void keep_lua_option(struct hook h);
void keep_outer_mode(struct hook h);
void pass_request_on(struct hook h);
bool has_request(struct hook h);
bool has_request_in_script(struct hook h);
bool names_partition_with_default(struct hook h);
bool job_var(struct hook h, const char *name, char value[MAX_VALUE + 1]);
const char *node_name(void);
void describe(FILE *words, struct hook h);

/* script.c */
const char *script_with_option(struct hook h);

/* reply.c */
void apply_reply(struct hook h, int from, char *line, struct reply *reply);
void report_no_verdict(const struct reply *reply);
void name_gpus(struct hook h);

/* worker.c */
pid_t start_worker(struct hook h, const char *verb, int fd);
void ask_worker(struct hook h, int channel, const char *line, struct reply *reply);
void reap_child(pid_t pid, struct reply *reply);
void end_step_worker(pid_t group, const struct reply *reply);
void run_worker(struct hook h, const char *verb, struct reply *reply);

/* step.c */
void step_begin(struct hook h);
void step_task_placed(struct hook h);
bool step_claim(struct hook h);
void step_task_exited(struct hook h);
void step_release(struct hook h);

/* task.c */
bool wait_until_placed(int gate);
void let_signals_act(void);
void put_signals_back(void);

/* rundir.c */
bool has_note(struct hook h, const char *kind);
void remove_notes(struct hook h);
bool may_make_pending_reset(struct hook h);
bool job_has_daemon(struct hook h);
bool any_step_ended(void);
bool may_open_a_gpu(void);

#endif
