/* Enough of NVIDIA's driver for Triton to load and launch a kernel. Nothing runs: `on_launch` sees what would. */
#include <string.h>

void (*on_launch)(const unsigned *grid_and_block, const char *name, void **parameters);

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuGetErrorString) SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
/* Triton 3.9 links to these too, though a launch calls none of them. */
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuDriverGetVersion) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamIsCapturing)

int cuCtxGetCurrent(void **context) { *context = context; return 0; }
int cuModuleGetFunction(char **function, void *module, const char *name) { *function = strdup(name); return 0; }
/* Attribute 0 is the most threads in a block, and 97 the most shared memory. */
int cuFuncGetAttribute(int *value, int attribute) { *value = attribute ? 0 : 1024; return 0; }
int cuDeviceGetAttribute(int *value, int attribute) { *value = attribute == 97 ? 232448 : 32; return 0; }
int cuPointerGetAttribute(long *found, int attribute, long address) { *found = address; return 0; }

int cuLaunchKernelEx(const unsigned *config, const char *function, void **parameters) {
    if (on_launch) on_launch(config, function, parameters);
    return 0;
}
