/*
 * A stand-in for a few calls of libcuda.so.1. It grants contexts as NVIDIA documents for
 * each compute mode. Where an MPS daemon listens it is that daemon's client; where none
 * does, it uses the GPUs directly and says nothing.
 */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <fcntl.h>
#include <sys/file.h>

#include <nvml.h>

#include "mps.h"

enum { SUCCESS = 0, DEVICE_UNAVAILABLE = 46, NO_DEVICE = 100, INVALID_DEVICE = 101 };

static char offered[MAX_GPUS][64], visible[MAX_GPUS][64];
static int offered_count, visible_count;
int standin_server; /* the process id of this client's server, or 0 */

static int ask_daemon(int daemon)
{
	char answer[4096] = "", *rest = answer;
	int code;

	if (dprintf(daemon, "client\n") < 0 || read(daemon, answer, sizeof(answer) - 1) <= 0)
		return MPS_CONNECTION_FAILED;
	if ((code = atoi(strsep(&rest, " "))))
		return code;
	standin_server = atoi(strsep(&rest, " "));
	while (rest && offered_count < MAX_GPUS)
		snprintf(offered[offered_count++], sizeof(*offered), "%s", strsep(&rest, ","));
	return SUCCESS; /* the connection stays open for as long as we are a client */
}

/* The fastest come first, unless CUDA_DEVICE_ORDER says otherwise. */
static void ask_driver(void)
{
	int by_bus = !strcmp(getenv("CUDA_DEVICE_ORDER") ?: "", "PCI_BUS_ID");
	char name[64];
	nvmlDevice_t device;
	unsigned count = 0;

	nvmlDeviceGetCount_v2(&count);
	for (int first = 1; first >= 0; first--)
		for (unsigned i = 0; i < count; i++)
			if (!nvmlDeviceGetHandleByIndex_v2(i, &device) && !nvmlDeviceGetName(device, name, sizeof(name)) &&
			    (by_bus || *name == 'F') == first)
				nvmlDeviceGetUUID(device, offered[offered_count++], sizeof(*offered));
}

int cuInit(unsigned flags)
{
	char *names = getenv("CUDA_VISIBLE_DEVICES");
	int daemon = connect_to_daemon(), code;

	(void)flags;
	if (nvmlInit_v2())
		return NO_DEVICE;
	if (daemon < 0)
		ask_driver();
	else if ((code = ask_daemon(daemon)))
		return code;
	if (!names) {
		memcpy(visible, offered, sizeof(visible));
		visible_count = offered_count;
	}
	/* A number counts within what is on offer: for a client, the daemon's GPUs. */
	for (char *rest = names ? strdup(names) : NULL, *name; (name = strsep(&rest, ",")) && *name;)
		for (int i = 0; i < offered_count; i++)
			if (*name == 'G' ? !strcmp(name, offered[i]) : atoi(name) == i)
				strcpy(visible[visible_count++], offered[i]);
	return visible_count ? SUCCESS : NO_DEVICE;
}

int cuDeviceGet(int *device, int ordinal)
{
	*device = ordinal;
	return ordinal < visible_count ? SUCCESS : INVALID_DEVICE;
}

/* Work on the GPU takes no time here, and nothing measures it. */
int cuCtxSetCurrent() { return SUCCESS; }
int cuMemAlloc_v2() { return SUCCESS; }
int cuMemsetD32_v2() { return SUCCESS; }
int cuCtxSynchronize() { return usleep(1000); }

int cuDeviceGetUuid(char uuid[16], int device)
{
	memcpy(uuid, visible[device], 16);
	return SUCCESS;
}

/* The only attribute here is the compute mode. Any number of processes can use a MIG instance. */
int cuDeviceGetAttribute(int *value, int attribute, int ordinal)
{
	nvmlComputeMode_t mode;
	nvmlDevice_t device;
	unsigned mig, pending;

	(void)attribute;
	if (nvmlDeviceGetHandleByUUID(visible[ordinal], &device) || nvmlDeviceGetComputeMode(device, &mode) ||
	    nvmlDeviceGetMigMode(device, &mig, &pending))
		return NO_DEVICE;
	*value = mig ? NVML_COMPUTEMODE_DEFAULT : mode;
	return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **context, int ordinal)
{
	nvmlComputeMode_t mode;
	nvmlDevice_t device;
	unsigned minor;
	char path[32];

	*context = context;
	/* A client too must be allowed to open the GPU. */
	if (nvmlDeviceGetHandleByUUID(visible[ordinal], &device) || nvmlDeviceGetComputeMode(device, &mode) ||
	    nvmlDeviceGetMinorNumber(device, &minor))
		return NO_DEVICE;
	if (standin_server)
		return SUCCESS;
	if (mode == NVML_COMPUTEMODE_PROHIBITED)
		return DEVICE_UNAVAILABLE;
	snprintf(path, sizeof(path), "/driver/mode.%u", minor);
	if (flock(open(path, O_RDONLY), (mode == NVML_COMPUTEMODE_DEFAULT ? LOCK_SH : LOCK_EX) | LOCK_NB))
		return DEVICE_UNAVAILABLE;
	return SUCCESS;
}
