/* For /etc/ld.so.preload: logs the verb of each worker that starts on a host, and its CPU time when it ends. */
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_worker;

__attribute__((constructor)) static void spy(int argc, char **argv)
{
	int log;

	if (argc < 2 || !strstr(argv[0], "gpu_cmode.so"))
		return;
	is_worker = true;
	log = open("/driver/workers", O_WRONLY | O_APPEND | O_CLOEXEC);
	dprintf(log, "%s\n", argv[1]);
	close(log);
}

static long microseconds(int who)
{
	struct rusage used;

	getrusage(who, &used);
	return (used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1000000 + used.ru_utime.tv_usec + used.ru_stime.tv_usec;
}

/* The time includes the programs that the worker has run. It is logged only if /driver/cpu exists. */
void _exit(int status)
{
	if (is_worker)
		dprintf(open("/driver/cpu", O_WRONLY | O_APPEND), "%ld\n", microseconds(RUSAGE_SELF) + microseconds(RUSAGE_CHILDREN));
	for (;;)
		syscall(SYS_exit_group, status);
}
