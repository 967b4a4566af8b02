/* The calls that cuda.c has. */
int cuInit(unsigned flags);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetUuid(char uuid[16], int device);
int cuDevicePrimaryCtxRetain(void **context, int ordinal);

extern int standin_server;
int cuDeviceGetAttribute(int *value, int attribute, int ordinal);
