/*
 * A stand-in for the three calls of libcuda.so.1 that scripts/cuda_contexts.py makes. It
 * grants contexts on the first GPU as NVIDIA documents for each compute mode.
 */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>

#include <nvml.h>

enum { SUCCESS = 0, NO_DEVICE = 100, DEVICE_UNAVAILABLE = 46 };

int cuInit(unsigned flags)
{
	(void)flags;
	return nvmlInit_v2() ? NO_DEVICE : SUCCESS;
}

int cuDeviceGet(int *device, int ordinal)
{
	*device = ordinal;
	return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **context, int ordinal)
{
	nvmlComputeMode_t mode;
	nvmlDevice_t device;
	unsigned minor;
	char path[32];

	*context = context;
	if (nvmlDeviceGetHandleByIndex_v2(ordinal, &device) || nvmlDeviceGetComputeMode(device, &mode) ||
	    nvmlDeviceGetMinorNumber(device, &minor))
		return NO_DEVICE;
	if (mode == NVML_COMPUTEMODE_PROHIBITED)
		return DEVICE_UNAVAILABLE;
	snprintf(path, sizeof(path), "/driver/mode.%u", minor);
	if (flock(open(path, O_RDONLY), (mode == NVML_COMPUTEMODE_DEFAULT ? LOCK_SH : LOCK_EX) | LOCK_NB))
		return DEVICE_UNAVAILABLE;
	return SUCCESS;
}
