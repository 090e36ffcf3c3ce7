// The dialect on the CPU, over the fibers of backends/cpu/runtime.cpp. nvidia.h says what each name means.

#define ON_CPU 1
#define __global__ __attribute__((visibility("default")))
#define __device__
#define __shared__ thread_local  // an OS thread runs one block at a time
#define DEVICE inline
#define BOUNDS(threads, blocks_per_cu)

struct Dim3 { unsigned x, y, z; };

extern "C" {
__attribute__((tls_model("initial-exec"))) extern const __thread Dim3 threadIdx asm("finfarm_thread");
__attribute__((tls_model("initial-exec"))) extern const __thread Dim3 blockIdx asm("finfarm_block");
__attribute__((tls_model("initial-exec"))) extern const __thread unsigned finfarm_rank;  // in the block, x fastest
extern const Dim3 blockDim asm("finfarm_block_size"), gridDim asm("finfarm_grid_size");
__global__ extern const unsigned finfarm_chip[] = {WAVE, SHARED_LIMIT};

void __syncthreads() asm("finfarm_block_sync");
void wave_sync() asm("finfarm_wave_sync");
char* dynamic_shared() asm("finfarm_dynamic_shared");
void copy_commit() asm("finfarm_copy_commit");
#if HAS_CLUSTER
void cluster_sync() asm("finfarm_cluster_sync");
#endif

// For imitations of hardware: let the block's other threads run; stop the process with a message.
void fiber_yield() asm("finfarm_yield");
[[noreturn]] void fiber_fail(const char* why) asm("finfarm_fail");

char* finfarm_gather_buffer();
void finfarm_copy_async(void* to, const void* from, unsigned bytes), finfarm_copy_wait(unsigned pending_groups);
}

DEVICE void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

#include "prelude/clang.h"

DEVICE unsigned finfarm_lane() { return finfarm_rank % WAVE; }

// Every lane's value, by lane. The array lasts until this thread's next wave-wide operation.
template <class V> DEVICE const V* wave_gather(const V& value) {
    static_assert(sizeof(V) <= 256);
    V* values = (V*)finfarm_gather_buffer();
    values[finfarm_lane()] = value;
    wave_sync();
    return values;
}

DEVICE unsigned shuffle_word(unsigned word, int lane) { return wave_gather(word)[lane & (WAVE - 1)]; }
DEVICE unsigned shuffle_xor_word(unsigned word, int mask) { return shuffle_word(word, finfarm_lane() ^ mask); }

template <class V> DEVICE V atomic_add(V* address, V value) {
    return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

DEVICE void wait_for(const unsigned* counter, unsigned count) {
    while (__atomic_load_n(counter, __ATOMIC_ACQUIRE) < count) fiber_yield();
}

template <class V> DEVICE void store_streaming(V* address, V value) { *address = value; }

template <class V> DEVICE V load_or_zero(const V* from, bool valid) { return valid ? *from : V{}; }

template <class V> DEVICE void copy_async(V* to, const V* from, bool valid = true) {
    if (((unsigned long)to | (valid ? (unsigned long)from : 0)) % sizeof(V)) fiber_fail("misaligned address");
    V value = valid ? *from : V{};
    if constexpr (sizeof(V) >= 4) finfarm_copy_async(to, &value, sizeof(V));
    else *to = value;
}
template <int N> DEVICE void copy_wait() { finfarm_copy_wait(N); }
