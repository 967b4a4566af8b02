/*
 * A stand-in for nvidia-cuda-mps-server. It takes a context on each of the daemon's GPUs,
 * names them on its output, and stays: after its last client, and after the daemon's death.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "cuda.h"
#include "mps.h"

int main(void)
{
	char uuid[17] = "";
	void *context;
	int device;

	setenv("CUDA_MPS_PIPE_DIRECTORY", "/nowhere", 1); /* or it would be its own client */
	dprintf(open_log("server.log"), "started\n");
	if (cuInit(0))
		return 1;
	for (int i = 0; !cuDeviceGet(&device, i); i++) {
		if (cuDevicePrimaryCtxRetain(&context, device) || cuDeviceGetUuid(uuid, device))
			_exit(1);
		printf("%s%s", i ? "," : "", uuid);
	}
	fflush(stdout);
	for (;;)
		pause();
}
