/*
 * A stand-in for libnvidia-ml.so.1. Its GPUs are the files in /driver:
 *
 *   gpus     a line for each, in NVML's order: device number, UUID, MIG 0/1, persistence 0/1
 *   mode.N   the compute mode of /dev/nvidiaN, as one digit
 *   fast.N   if present, /dev/nvidiaN is a faster model than the others
 *   listed   if present, a denied GPU keeps its index and answers NO_PERMISSION
 *   faults   lines of: function or *, device number or -1, and "error CODE", "sleep MS" or "hang 0"
 *   stuck.N  if present, NVML's start hangs in every process that may open /dev/nvidiaN
 *   wake     if present, the milliseconds that a GPU takes to wake when no process has it open
 *   open.N   a process has /dev/nvidiaN open while it holds a shared lock on this
 *   calls    a log: program, process id, function, device number
 *   changes  a log of each mode that was set: device number, mode, and the caller's command line
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <nvml.h>

#define DIR "/driver/"

static struct gpu {
	int minor, mig, persistent;
	char uuid[64];
	bool denied;
	int open;
} gpus[64];
static unsigned count;
static bool started;

static bool find_fault(const char *function, int minor, char action[16], int *number)
{
	FILE *faults = fopen(DIR "faults", "re");
	char name[64];
	bool found = false;
	int device;

	while (faults && !found && fscanf(faults, "%63s %d %15s %d", name, &device, action, number) == 4)
		found = (!strcmp(name, function) || !strcmp(name, "*")) && (device < 0 || device == minor);
	if (faults)
		fclose(faults);
	return found;
}

/* Logs a call and plays its fault. A hang lasts until its line is taken away. */
static nvmlReturn_t enter(const char *function, int minor)
{
	int log = open(DIR "calls", O_WRONLY | O_APPEND | O_CLOEXEC), number;
	char action[16];

	dprintf(log, "%s %d %s %d\n", program_invocation_short_name, getpid(), function, minor);
	close(log);
	/* The tests' own nvidia-smi must see through the faults. */
	while (strcmp(program_invocation_short_name, "nvidia-smi") && find_fault(function, minor, action, &number)) {
		if (!strcmp(action, "error"))
			return number;
		usleep(strcmp(action, "hang") ? number * 1000 : 20000);
		if (strcmp(action, "hang"))
			break;
	}
	return started || !strcmp(function, "nvmlInit_v2") ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}

#define ENTER(minor) \
	do { \
		nvmlReturn_t ret = enter(__func__, minor); \
		if (ret != NVML_SUCCESS) \
			return ret; \
	} while (0)

static struct gpu *gpu_of(nvmlDevice_t device)
{
	return (struct gpu *)device.handle;
}

/* The real library opens the device too. Ours has no driver behind it, so ENXIO is a yes. */
static bool is_denied(int minor)
{
	char path[32];
	int fd;

	snprintf(path, sizeof(path), "/dev/nvidia%d", minor);
	fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd < 0)
		return errno == EPERM;
	close(fd);
	return false;
}

static int open_gpu(int minor)
{
	FILE *wake = fopen(DIR "wake", "re");
	char path[32];
	int fd, ms;

	snprintf(path, sizeof(path), DIR "stuck.%d", minor);
	while (!access(path, F_OK))
		usleep(20000);
	snprintf(path, sizeof(path), DIR "open.%d", minor);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (wake && fscanf(wake, "%d", &ms) == 1 && ms && !flock(fd, LOCK_EX | LOCK_NB))
		usleep(ms * 1000);
	if (wake)
		fclose(wake);
	flock(fd, LOCK_SH);
	return fd;
}

nvmlReturn_t nvmlShutdown(void)
{
	ENTER(-1);
	while (count)
		close(gpus[--count].open);
	started = false;
	return NVML_SUCCESS;
}

/* Like the real one, it opens every GPU that the process may use. */
nvmlReturn_t nvmlInit_v2(void)
{
	struct gpu gpu;
	FILE *list;

	ENTER(-1);
	if (!(list = fopen(DIR "gpus", "re")))
		return NVML_ERROR_DRIVER_NOT_LOADED;
	for (count = 0; count < 64 && fscanf(list, "%d %63s %d %d", &gpu.minor, gpu.uuid, &gpu.mig, &gpu.persistent) == 4;) {
		gpu.denied = is_denied(gpu.minor);
		gpu.open = gpu.denied ? -1 : open_gpu(gpu.minor);
		if (!gpu.denied || !access(DIR "listed", F_OK))
			gpus[count++] = gpu;
	}
	fclose(list);
	started = true;
	return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result)
{
	switch (result) {
	case NVML_ERROR_NOT_SUPPORTED:
		return "Not Supported";
	case NVML_ERROR_NO_PERMISSION:
		return "Insufficient Permissions";
	case NVML_ERROR_NOT_FOUND:
		return "Not Found";
	case NVML_ERROR_DRIVER_NOT_LOADED:
		return "Driver Not Loaded";
	case NVML_ERROR_GPU_IS_LOST:
		return "GPU is lost";
	default:
		return "Unknown Error";
	}
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *devices)
{
	ENTER(-1);
	*devices = count;
	return NVML_SUCCESS;
}

static nvmlReturn_t handle_of(struct gpu *gpu, nvmlDevice_t *device)
{
	if (gpu->denied)
		return NVML_ERROR_NO_PERMISSION;
	device->handle = (void *)gpu;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
	if (index >= count)
		return NVML_ERROR_INVALID_ARGUMENT;
	ENTER(gpus[index].minor);
	return handle_of(&gpus[index], device);
}

/* As nvml.h says, it fails if any GPU is lost. */
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
	char action[16];
	int code;

	for (unsigned i = 0; i < count; i++)
		if (find_fault(__func__, gpus[i].minor, action, &code) && code == NVML_ERROR_GPU_IS_LOST)
			return code;
	for (unsigned i = 0; i < count; i++) {
		if (!strcmp(gpus[i].uuid, uuid)) {
			ENTER(gpus[i].minor);
			return handle_of(&gpus[i], device);
		}
	}
	return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor)
{
	ENTER(gpu_of(device)->minor);
	*minor = gpu_of(device)->minor;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length)
{
	ENTER(gpu_of(device)->minor);
	snprintf(uuid, length, "%s", gpu_of(device)->uuid);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length)
{
	char path[32];

	ENTER(gpu_of(device)->minor);
	snprintf(path, sizeof(path), DIR "fast.%d", gpu_of(device)->minor);
	snprintf(name, length, "%s", access(path, F_OK) ? "Stand-in GPU" : "Fast stand-in GPU");
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPersistenceMode(nvmlDevice_t device, nvmlEnableState_t *mode)
{
	ENTER(gpu_of(device)->minor);
	*mode = gpu_of(device)->persistent ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
	return NVML_SUCCESS;
}

static int open_mode(nvmlDevice_t device, int flags)
{
	char path[32];

	snprintf(path, sizeof(path), DIR "mode.%d", gpu_of(device)->minor);
	return open(path, flags | O_CLOEXEC);
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode)
{
	char digit = 0;
	int fd;
	bool ok;

	ENTER(gpu_of(device)->minor);
	fd = open_mode(device, O_RDONLY);
	ok = read(fd, &digit, 1) == 1;
	close(fd);
	*mode = digit - '0';
	return ok ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

#ifndef INCOMPLETE /* a library that lacks a symbol we need, and one we can do without */
/* The driver asks for CAP_SYS_ADMIN in the first user namespace, whose number is fixed. */
static bool is_the_machines_root(void)
{
	struct stat users;

	return geteuid() == 0 && !stat("/proc/self/ns/user", &users) && users.st_ino == 0xeffffffd;
}

static void log_change(int minor, char digit)
{
	int own = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC), log = open(DIR "changes", O_WRONLY | O_APPEND | O_CLOEXEC);
	char words[512] = "";
	ssize_t size = read(own, words, sizeof(words) - 1);

	for (ssize_t i = 0; i < size; i++)
		words[i] = words[i] < ' ' ? ' ' : words[i];
	dprintf(log, "%d %c %s\n", minor, digit, words);
	close(own);
	close(log);
}

nvmlReturn_t nvmlDeviceSetComputeMode(nvmlDevice_t device, nvmlComputeMode_t mode)
{
	char digit = '0' + mode;
	int fd;
	bool ok;

	ENTER(gpu_of(device)->minor);
	if (!is_the_machines_root())
		return NVML_ERROR_NO_PERMISSION;
	if (gpu_of(device)->mig || mode == NVML_COMPUTEMODE_EXCLUSIVE_THREAD)
		return NVML_ERROR_NOT_SUPPORTED;
	log_change(gpu_of(device)->minor, digit);
	fd = open_mode(device, O_WRONLY);
	ok = write(fd, &digit, 1) == 1;
	close(fd);
	return ok ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending)
{
	ENTER(gpu_of(device)->minor);
	*current = *pending = gpu_of(device)->mig;
	return NVML_SUCCESS;
}
#endif
