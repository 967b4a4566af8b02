/* What the stand-ins for the MPS programs and for their clients share. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { MAX_GPUS = 64, MPS_CONNECTION_FAILED = 805, MPS_MAX_CLIENTS_REACHED = 808 };

static inline const char *pipe_directory(void)
{
	return getenv("CUDA_MPS_PIPE_DIRECTORY") ?: "/tmp/nvidia-mps";
}

static inline int open_log(const char *name)
{
	char path[4096];

	snprintf(path, sizeof(path), "%s/%s", getenv("CUDA_MPS_LOG_DIRECTORY") ?: "/var/log/nvidia-mps", name);
	return open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
}

static inline struct sockaddr_un address_of(const char *name)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};

	snprintf(address.sun_path, sizeof(address.sun_path), "%.87s/%s", pipe_directory(), name);
	return address;
}

static inline int connect_to_daemon(void)
{
	struct sockaddr_un address = address_of("control");
	int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);

	if (!connect(fd, (struct sockaddr *)&address, sizeof(address)))
		return fd;
	close(fd);
	return -1;
}
