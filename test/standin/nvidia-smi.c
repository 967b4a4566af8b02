/* A stand-in for "nvidia-smi [-i LIST] --query-gpu=FIELD,... --format=csv,noheader" and "nvidia-smi [-i LIST] -c MODE". */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <stdio.h>
#include <string.h>

#include <nvml.h>

#pragma weak nvmlDeviceSetComputeMode /* incomplete.so lacks it */

static int print_field(const char *field, nvmlDevice_t device)
{
	static const char *const names[] = {"Default", "Exclusive_Thread", "Prohibited", "Exclusive_Process"};
	char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
	nvmlComputeMode_t mode;

	if (!strcmp(field, "compute_mode") && !nvmlDeviceGetComputeMode(device, &mode))
		return printf("%s", names[mode]);
	if (!strcmp(field, "uuid") && !nvmlDeviceGetUUID(device, uuid, sizeof(uuid)))
		return printf("%s", uuid);
	if (!strcmp(field, "name") || !strcmp(field, "driver_version"))
		return printf("%s", *field == 'n' ? "Stand-in GPU" : "0.0");
	return -1;
}

int main(int argc, char **argv)
{
	unsigned count = 0, shown = 0;
	nvmlDevice_t device;
	char list[256] = "", index[16];
	int sets;

	if (argc > 2 && !strcmp(argv[1], "-i")) {
		snprintf(list, sizeof(list), ",%s,", argv[2]);
		argc -= 2;
		argv += 2;
	}
	sets = argc == 3 && !strcmp(argv[1], "-c");
	if (!sets && (argc != 3 || strncmp(argv[1], "--query-gpu=", 12) || strcmp(argv[2], "--format=csv,noheader"))) {
		fprintf(stderr, "this stand-in knows only --query-gpu=uuid,compute_mode,name,driver_version --format=csv,noheader\n");
		return 2;
	}
	if (nvmlInit_v2() || nvmlDeviceGetCount_v2(&count))
		return 9;
	for (unsigned i = 0; i < count; i++) {
		char fields[128];

		snprintf(index, sizeof(index), ",%u,", i);
		if ((*list && !strstr(list, index)) || nvmlDeviceGetHandleByIndex_v2(i, &device))
			continue;
		shown++;
		if (sets && nvmlDeviceSetComputeMode(device, argv[2][0] - '0'))
			return 4;
		if (sets)
			continue;
		snprintf(fields, sizeof(fields), "%s", argv[1] + 12);
		for (char *field = strtok(fields, ","); field; field = strtok(NULL, ",")) {
			printf("%s", field == fields ? "" : ", ");
			if (print_field(field, device) < 0)
				return 2;
		}
		printf("\n");
	}
	if (!shown)
		printf("No devices were found\n");
	return shown ? 0 : 6;
}
