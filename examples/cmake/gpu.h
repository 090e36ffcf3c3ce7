/* The few driver calls that the example needs. An application would use its own allocator and streams. */
#include <stddef.h>

#ifdef USE_HIP
int hipInit(unsigned), hipMalloc(void **, size_t);
int hipMemcpyHtoD(void *, const void *, size_t), hipMemcpyDtoH(void *, const void *, size_t);
#define gpu_allocate hipMalloc
#define gpu_upload hipMemcpyHtoD
#define gpu_download hipMemcpyDtoH
static int gpu_open(void) { return hipInit(0); }
#else
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuMemAlloc_v2(void **, size_t);
int cuMemcpyHtoD_v2(void *, const void *, size_t), cuMemcpyDtoH_v2(void *, const void *, size_t);
#define gpu_allocate cuMemAlloc_v2
#define gpu_upload cuMemcpyHtoD_v2
#define gpu_download cuMemcpyDtoH_v2
static int gpu_open(void) {
    void *context;
    return cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context);
}
#endif
