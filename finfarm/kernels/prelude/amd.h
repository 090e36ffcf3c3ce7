// The dialect on AMD, from clang's builtins alone. nvidia.h says what each name means.

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define DEVICE __attribute__((host, device, always_inline)) inline  // constants at file scope count as host code

// The hardware counts waves on each of a compute unit's four SIMDs, not blocks.
constexpr int waves_per_simd(int threads) { return threads > 32 * WAVE ? 8 : (threads + 4 * WAVE - 1) / (4 * WAVE); }
#define BOUNDS(threads, blocks_per_cu) \
    __attribute__((amdgpu_flat_work_group_size(1, threads), \
                   amdgpu_waves_per_eu(waves_per_simd((threads) * (blocks_per_cu)))))

#define INDEX(name, of_x, of_y, of_z)                       \
    static constexpr __device__ struct name##Type {         \
        static DEVICE unsigned get_x() { return of_x; }     \
        static DEVICE unsigned get_y() { return of_y; }     \
        static DEVICE unsigned get_z() { return of_z; }     \
        __declspec(property(get = get_x)) unsigned x;       \
        __declspec(property(get = get_y)) unsigned y;       \
        __declspec(property(get = get_z)) unsigned z;       \
    } name {}
// In code objects of version 5, the runtime's hidden arguments start with the grid's size in blocks.
#define BLOCK_COUNT(axis) ((const __attribute__((address_space(4))) unsigned*)__builtin_amdgcn_implicitarg_ptr())[axis]
INDEX(threadIdx, __builtin_amdgcn_workitem_id_x(), __builtin_amdgcn_workitem_id_y(),
      __builtin_amdgcn_workitem_id_z());
INDEX(blockIdx, __builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(),
      __builtin_amdgcn_workgroup_id_z());
INDEX(blockDim, __builtin_amdgcn_workgroup_size_x(), __builtin_amdgcn_workgroup_size_y(),
      __builtin_amdgcn_workgroup_size_z());
INDEX(gridDim, BLOCK_COUNT(0), BLOCK_COUNT(1), BLOCK_COUNT(2));
#undef INDEX
#undef BLOCK_COUNT

DEVICE void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE void wave_sync() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
DEVICE void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }

#include "prelude/clang.h"

DEVICE char* dynamic_shared() {
    extern __shared__ __attribute__((aligned(16))) char dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

DEVICE unsigned finfarm_lane() {
    unsigned low = __builtin_amdgcn_mbcnt_lo(~0u, 0);
    return WAVE == 64 ? __builtin_amdgcn_mbcnt_hi(~0u, low) : low;
}
DEVICE unsigned shuffle_word(unsigned word, int lane) {
    return __builtin_amdgcn_ds_bpermute(4 * (lane & (WAVE - 1)), word);
}
DEVICE unsigned shuffle_xor_word(unsigned word, int mask) { return shuffle_word(word, finfarm_lane() ^ mask); }

template <class V> DEVICE V atomic_add(V* address, V value) {
    return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

DEVICE void wait_for(const unsigned* counter, unsigned count) {
    while (__hip_atomic_load(counter, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT) < count) __builtin_amdgcn_s_sleep(1);
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}

// Values move as clang's own vectors, which stay in registers where a structure may not.
template <int BYTES> struct Native { using type = unsigned __attribute__((ext_vector_type(BYTES / 4))); };
template <> struct Native<4> { using type = unsigned; };  // inline assembly takes no vector of one element
template <> struct Native<2> { using type = unsigned short; };
template <> struct Native<1> { using type = unsigned char; };

template <class V> DEVICE void store_streaming(V* address, V value) {
    using Words = typename Native<sizeof(V)>::type;
    __builtin_nontemporal_store(__builtin_bit_cast(Words, value), (Words*)address);
}

// Reading these in place of invalid data needs no branch, so the loads of several copies are in flight together.
__device__ Native<16>::type zero_words;

template <class V> DEVICE V load_or_zero(const V* from, bool valid) {
    using Words = typename Native<sizeof(V)>::type;
    return __builtin_bit_cast(V, *(valid ? (const Words*)from : (const Words*)&zero_words));
}

// The copy goes through registers, and is done on return.
template <class V> DEVICE void copy_async(V* to, const V* from, bool valid = true) {
    using Words = typename Native<sizeof(V)>::type;
    *(Words*)to = *(valid ? (const Words*)from : (const Words*)&zero_words);
}
// Keeps the loads above it in flight during the code below it. Otherwise LLVM merges a loop's prefetch with the one
// before the loop, or schedules it just before its use.
DEVICE void copy_commit() {
    asm volatile("" ::: "memory");
    __builtin_amdgcn_sched_barrier(0);
}
template <int N> DEVICE void copy_wait() {}
