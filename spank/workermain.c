//go:build worker

/*
 * The entry point of gpu_cmode.so when the dynamic loader runs it as a program. This is
 * the only place that starts the Go runtime: plugin.ld has taken its constructor out of
 * .init_array, where loading the plugin would have run it.
 */
#include "plugin.h"

#include <dirent.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "_cgo_export.h"

#define HIDDEN __attribute__((visibility("hidden")))

extern HIDDEN void (*const go_ctor[])(int, char **, char **);

/* Scrt1.o wants these before glibc 2.34. The loader has already run the constructors. */
HIDDEN void __libc_csu_init(void) {}
HIDDEN void __libc_csu_fini(void) {}

static void close_inherited(void)
{
	DIR *fds = opendir("/proc/self/fd");
	struct dirent *entry;

	if (!fds)
		return;
	while ((entry = readdir(fds))) {
		int fd = atoi(entry->d_name);

		if (fd > WORKER_FD && fd != dirfd(fds))
			close(fd);
	}
	closedir(fds);
}

HIDDEN int main(int argc, char **argv, char **envp)
{
	const struct rlimit no_core = {0, 0};

	close_inherited();
	/* An MPS daemon must not inherit the socket to the hook. */
	fcntl(WORKER_FD, F_SETFD, FD_CLOEXEC);
	umask(077);
	/*
	 * A step's worker may end before the tasks. If it were still slurmstepd's child, Slurm would then
	 * sleep for 100 ms or, under --wait-for-children, show the user an error about an unknown process.
	 */
	if (argc > 1 && !strcmp(argv[1], "step") && fork() > 0)
		_exit(0);
	/*
	 * proctrack/linuxproc sends a user's SIGSTOP to all descendants of slurmstepd, except those of that name.
	 * A worker that is stopped would keep its GPU's lock. The helper of a task must stop with that task.
	 */
	if (argc > 1 && !strcmp(argv[1], "release"))
		prctl(PR_SET_NAME, "slurmstepd");
	/* A limit alone does not stop a core_pattern that is a pipe. */
	if (chdir("/") || setrlimit(RLIMIT_CORE, &no_core) || prctl(PR_SET_DUMPABLE, 0))
		return 1;
	go_ctor[0](argc, argv, envp);
	runWorker(argc, argv);
	_exit(0); /* the exit handlers of a library that hangs would hang too */
}
