// CUDA's qualifiers on AMD and the CPU.
// macros: __host__ __constant__ __forceinline__ __noinline__ __align__ __launch_bounds__ assert

#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define assert(condition) ((condition) ? void() : __builtin_trap())

#if ON_CPU
#define __host__
#define __constant__
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#else
#define __host__ __attribute__((host))
#define __constant__ __attribute__((constant))
#define FINFARM_BOUNDS(threads, blocks_per_cu, ...) BOUNDS(threads, blocks_per_cu)
#define __launch_bounds__(...) FINFARM_BOUNDS(__VA_ARGS__, 1)
#endif
