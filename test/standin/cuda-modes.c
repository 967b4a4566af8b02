/*
 * A user's CUDA program. It prints "modes", and the compute mode of each GPU that CUDA gives it.
 * With an argument, it prints "server" or "direct" instead, and each GPU as UUID=MODE.
 */
#include <stdio.h>

#include "cuda.h"

#define COMPUTE_MODE 20

int main(int argc, char **argv)
{
	static const char *const names[] = {"shared", "?", "prohibited", "exclusive"};
	int device, mode, failed = cuInit(0);
	char uuid[17] = "";

	(void)argv;
	printf("%s", argc == 1 ? "modes" : standin_server ? "server" : "direct");
	for (int i = 0; !failed && !cuDeviceGet(&device, i); i++) {
		printf(" ");
		if (argc > 1 && !cuDeviceGetUuid(uuid, device))
			printf("%s=", uuid);
		printf("%s", cuDeviceGetAttribute(&mode, COMPUTE_MODE, device) ? "?" : names[mode]);
	}
	printf("\n");
	return 0;
}
