/*
 * Part of the build: fails if loading a library starts a thread. A Go release that
 * moved the runtime's constructor would otherwise put Go into every Slurm process unseen.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <sys/stat.h>

/* The directory has one link for each thread, and two more. */
static long threads(void)
{
	struct stat tasks;

	return stat("/proc/self/task", &tasks) ? -1 : (long)tasks.st_nlink - 2;
}

int main(int argc, char **argv)
{
	long before = threads();

	if (argc != 2 || before < 1) {
		fprintf(stderr, "usage: loadcheck LIBRARY, with /proc mounted\n");
		return 2;
	}
	if (!dlopen(argv[1], RTLD_LAZY)) {
		fprintf(stderr, "%s\n", dlerror());
		return 1;
	}
	if (threads() != before) {
		fprintf(stderr, "%s starts a thread when loaded: see docs/design.md\n", argv[1]);
		return 1;
	}
	return 0;
}
