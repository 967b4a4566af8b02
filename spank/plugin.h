/* What the plugin's C files share. They run inside Slurm's processes, and never call Go. */
#ifndef GPU_CMODE_PLUGIN_H
#define GPU_CMODE_PLUGIN_H

#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include <slurm/spank.h>

#define PREFIX "gpu_cmode: "
#define STATE_DIR "/run/gpu_cmode"
#define STEPS_DIR STATE_DIR "/steps"
#define REQUEST_VAR "SLURM_GPU_CMODE"
#define EXTERN_STEP 0xfffffffcu
#define REPLY_FD 3
#define MAX_VALUE 1024 /* bytes of a value that reach the worker */
#define MAX_DEVICES 255

/* A worker's command line. */
struct call {
	char **words;
	size_t count;
	bool broken; /* out of memory */
};

enum verdict { NO_VERDICT, VERDICT_OK, VERDICT_FAIL };

/* What a worker said, beyond the lines that have been handed to Slurm. */
struct reply {
	enum verdict verdict;
	bool detach;
	bool skip;
	char hold[128];
	char watch[MAX_DEVICES][24];
	size_t watched;
	char repeat[4096]; /* the lines that hold for a sibling task too */
};

/* request.c */
void register_option(spank_t sp, int ac, char **av);
void note_early_request(spank_t sp);
bool has_request(spank_t sp);
void describe(struct call *call, spank_t sp, int ac, char **av);
void submit(spank_t sp, int ac, char **av);

/* step.c */
void step_begin(spank_t sp, int ac, char **av);
void step_task_placed(spank_t sp, int ac, char **av);
bool step_claim(spank_t sp, int ac, char **av);
void step_task_exited(spank_t sp, int ac, char **av);
void step_release(spank_t sp, int ac, char **av);
bool job_is_noted(spank_t sp);
bool any_step_ended(void);

/* worker.c */
void add_word(struct call *call, const char *format, ...) __attribute__((format(printf, 2, 3)));
void run_worker(spank_t sp, const char *verb, struct call *call, struct reply *reply);
int64_t now_ms(void);
bool readable_by(int fd, int64_t deadline);

/* reply.c */
const char *node_name(void);
size_t obey(spank_t sp, char *lines, struct reply *reply, int64_t *deadline);
void obey_failure(spank_t sp, struct reply *reply, const char *cause);

#endif
