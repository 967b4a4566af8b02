/* For /etc/ld.so.preload: logs the verb of each worker that starts on a host. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

__attribute__((constructor)) static void spy(int argc, char **argv)
{
	int log;

	if (argc < 2 || !strstr(argv[0], "gpu_cmode.so"))
		return;
	log = open("/driver/workers", O_WRONLY | O_APPEND | O_CLOEXEC);
	dprintf(log, "%s\n", argv[1]);
	close(log);
}
