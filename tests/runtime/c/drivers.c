/* Stands in for both libcuda and libamdhip64, with one sm_90 or gfx942, and prints the calls that matter. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

/* The probe's arguments are a pointer, a null pointer, an int, an i64, a float and a scalar; or tensor maps. */
static int launched(const char *kernel, const unsigned *g, const unsigned *b, unsigned shared, long stream, void **a) {
    printf("%s %u,%u,%u %u,%u,%u shared %u stream %ld: %ld", kernel, g[0], g[1], g[2], b[0], b[1], b[2], shared, stream,
           *(long *)a[0]);
    if (!strcmp(kernel, "probe"))
        printf(" %ld %d %ld %g %g", *(long *)a[1], *(int *)a[2], *(long *)a[3], *(float *)a[4], *(float *)a[5]);
    if (!strcmp(kernel, "finfarm_batchnorm_inference"))  /* its sizes follow 16 operands */
        for (int i = 0; i < setting("SIZES", 0); i++) printf(" %d", *(int *)a[16 + i]);
    return puts(""), 0;
}

int cuModuleLoadData(void **module, const char *code) { return *module = 0, printf("load %.4s\n", code + 1), 0; }
int cuModuleGetFunction(const char **function, void *module, const char *name) { return *function = name, 0; }
int cuFuncGetAttribute(int *value, int which, const char *function) { return *value = 24, which != 1; }
int cuFuncSetAttribute(const char *function, int which, int value) { return printf("set %d=%d\n", which, value), 0; }
int cuCtxGetCurrent(void **context) { return *context = 0; }
int cuStreamGetCtx(void *stream, void **context) { return *context = stream, 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuCtxGetId(void *context, uint64_t *id) { return *id = 1, 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    return *value = which == 75 ? 9 - setting("OTHER_ARCH", 0) : which == 76 ? 0 : which == 97 ? 1024 : setting("UNITS", 999), 0;
}
int cuMemsetD8Async(long address, unsigned char byte, size_t count, long stream) {
    return printf("fill %ld %d %zu stream %ld\n", address, byte, count, stream), 0;
}
int cuTensorMapEncodeTiled(long *map, int type, unsigned rank, long address, long *shape, long *strides, unsigned *box,
                           unsigned *steps, int interleave, int swizzle) {
    printf("tiled %d %u %ld %ld %u %d\n", type, rank, shape[1], strides[1], box[1], swizzle);
    return *map = address, (uintptr_t)map % 64;
}
int cuTensorMapEncodeIm2col(long *map, int type, unsigned rank, long address, long *shape, long *strides, int *lower,
                            int *upper, unsigned channels, unsigned pixels) {
    return *map = address, printf("im2col %u %d %d %u %u\n", rank, lower[0], upper[1], channels, pixels), 0;
}
struct config {
    unsigned grid[3], block[3], shared;
    long stream;
    struct { int id, pad, value[16]; } *attributes;
    unsigned count;
};
int cuLaunchKernelEx(const struct config *c, const char *kernel, void **arguments) {
    for (unsigned i = 0; i < c->count; i++) printf("attribute %d=%d\n", c->attributes[i].id, c->attributes[i].value[0]);
    return launched(kernel, c->grid, c->block, c->shared, c->stream, arguments);
}

int hipModuleLoadData(void **module, const char *code) { return cuModuleLoadData(module, code); }
int hipModuleGetFunction(const char **function, void *module, const char *name) { return *function = name, 0; }
int hipMemsetAsync(long address, int byte, size_t count, long stream) {
    return cuMemsetD8Async(address, byte, count, stream);
}
int hipGetDevice(int *device) { return *device = 0; }
int hipGetDevicePropertiesR0600(char *chip, int device) {
    memset(chip, 0, 1472);
    *(int *)(chip + 388) = setting("UNITS", 999);
    return strcpy(chip + 1160, setting("OTHER_ARCH", 0) ? "gfx950" : "gfx942:sramecc+:xnack-"), 0;
}
int hipRuntimeGetVersion(int *version) { return *version = 60342131, 0; }
int hipStreamIsCapturing(void *stream, int *status) { return *status = setting("CAPTURING", 0), 0; }
int hipModuleLaunchKernel(const char *kernel, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz,
                          unsigned shared, long stream, void **arguments) {
    return launched(kernel, (unsigned[]){x, y, z}, (unsigned[]){bx, by, bz}, shared, stream, arguments);
}
int hipModuleLaunchCooperativeKernel(const char *kernel, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by,
                                     unsigned bz, unsigned shared, long stream, void **arguments) {
    puts("cooperative");
    return hipModuleLaunchKernel(kernel, x, y, z, bx, by, bz, shared, stream, arguments);
}

/* For the example. No kernel runs, so a download gives what was uploaded. */
int cuInit(unsigned flags) { return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = 0, 0; }
int cuMemAlloc_v2(void **address, size_t bytes) { return !(*address = malloc(bytes)); }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes) { return !memcpy(to, from, bytes); }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) { return !memcpy(to, from, bytes); }
int hipInit(unsigned flags) { return 0; }
int hipMalloc(void **address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int hipMemcpyHtoD(void *to, const void *from, size_t bytes) { return !memcpy(to, from, bytes); }
int hipMemcpyDtoH(void *to, const void *from, size_t bytes) { return !memcpy(to, from, bytes); }
