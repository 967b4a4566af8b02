/*
 * A stand-in for a user's CUDA program. It takes a context on its first GPU, prints
 * "UUID direct" or "UUID server PID", and keeps the context while its arguments run.
 */
#include <stdio.h>
#include <unistd.h>

#include "cuda.h"

int main(int argc, char **argv)
{
	char uuid[17] = "";
	void *context;
	int device = 0;
	int code = cuInit(0) ?: cuDeviceGet(&device, 0) ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuDeviceGetUuid(uuid, device);

	if (code) {
		printf("CUDA error %d\n", code);
		return 1;
	}
	if (standin_server)
		printf("%s server %d\n", uuid, standin_server);
	else
		printf("%s direct\n", uuid);
	fflush(stdout);
	return argc > 1 && execvp(argv[1], argv + 1);
}
