/* A user's CUDA program. It prints "modes", and the compute mode of each GPU that CUDA gives it. */
#include <stdio.h>

#include "cuda.h"

#define COMPUTE_MODE 20

int main(void)
{
	static const char *const names[] = {"shared", "?", "prohibited", "exclusive"};
	int device, mode, failed = cuInit(0);

	printf("modes");
	for (int i = 0; !failed && !cuDeviceGet(&device, i); i++)
		printf(" %s", cuDeviceGetAttribute(&mode, COMPUTE_MODE, device) ? "?" : names[mode]);
	printf("\n");
	return 0;
}
