// The dialect on NVIDIA. NVRTC knows the qualifiers, the indices, __syncthreads and __threadfence.

#define DEVICE __device__ __forceinline__
#define BOUNDS(threads, blocks_per_cu) __launch_bounds__(threads, blocks_per_cu)

struct half {
    unsigned short bits;
    half() = default;
    DEVICE half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    DEVICE operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
#if __CUDA_ARCH__ >= 800
    DEVICE bfloat16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
#else
    DEVICE bfloat16(float value) {
        unsigned word = __float_as_uint(value);
        bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;  // ties go to even
    }
#endif
    DEVICE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// Two floats rounded into one word, `low` first in memory.
#if __CUDA_ARCH__ >= 800
DEVICE unsigned pack_pair(half, float low, float high) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
DEVICE unsigned pack_pair(bfloat16, float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
#else
template <class V> DEVICE unsigned pack_pair(V, float low, float high) {
    return V(low).bits | unsigned(V(high).bits) << 16;
}
#endif

DEVICE char* dynamic_shared() {
    extern __shared__ __align__(1024) char dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

DEVICE float square_root(float value) { return sqrtf(value); }
DEVICE double square_root(double value) { return sqrt(value); }

DEVICE unsigned shuffle_word(unsigned word, int lane) { return __shfl_sync(~0u, word, lane); }
DEVICE unsigned shuffle_xor_word(unsigned word, int mask) { return __shfl_xor_sync(~0u, word, mask); }
DEVICE void wave_sync() { __syncwarp(); }

// Relaxed and device-wide, for int, unsigned, unsigned long long, float and double. Returns the old value.
template <class V> DEVICE V atomic_add(V* address, V value) { return atomicAdd(address, value); }

// Spin until another block's add brings the counter to `count`, then see what it wrote before its fence.
DEVICE void wait_for(const unsigned* counter, unsigned count) {
    unsigned seen;
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    while (seen < count);
}

// Store 1, 2, 4, 8 or 16 bytes that nothing reads soon, so that they leave the cache first.
template <class V> DEVICE void store_streaming(V* address, V value) {
    if constexpr (sizeof(V) == 16) __stcs((uint4*)address, *(uint4*)&value);
    else if constexpr (sizeof(V) == 8) __stcs((uint2*)address, *(uint2*)&value);
    else *address = value;
}

// *from, or zeros where `valid` is false (then nothing is read there). The load stays in flight.
template <class V> DEVICE V load_or_zero(const V* from, bool valid) { return valid ? *from : V{}; }

// Start copying one V from global to shared memory, or zeros where `valid` is false (then nothing is read).
// copy_commit closes a group of copies; copy_wait<N> returns when at most N of this thread's groups remain.
#if HAS_ASYNC_COPY
template <class V> DEVICE void copy_async(V* to, const V* from, bool valid = true) {
    unsigned shared = __cvta_generic_to_shared(to);
    int bytes = valid ? sizeof(V) : 0;
    if constexpr (sizeof(V) == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(from), "r"(bytes) : "memory");
    else if constexpr (sizeof(V) >= 4)
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(from), "n"(sizeof(V)), "r"(bytes)
                     : "memory");
    else *to = valid ? *from : V{};
}
DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int N> DEVICE void copy_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory"); }
#else
template <class V> DEVICE void copy_async(V* to, const V* from, bool valid = true) { *to = load_or_zero(from, valid); }
DEVICE void copy_commit() {}
template <int N> DEVICE void copy_wait() {}
#endif

// A launch that is marked `early` may start while the kernel before it drains. This waits for that one's writes.
// Such a kernel's pointers must not be __restrict__, which would let a load move up past the wait.
DEVICE void await_earlier() {
#if HAS_EARLY_START
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#if HAS_CLUSTER
// A barrier for all threads of a cluster, which also orders their writes to global memory.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
#endif
