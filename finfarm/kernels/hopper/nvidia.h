// Hopper's asynchronous units: transaction barriers, the tensor memory accelerator (TMA) and wgmma.
//
// Data in shared memory comes in panels: 64 rows of 128 bytes, 1024-byte aligned, in which the 16-byte piece p
// of row r lies at p ^ (r % 8). The including file defines ELEMENT_PTX, and A_ALONG_K and B_ALONG_K: whether a
// panel's rows run along the summed axis, or across it.

struct alignas(64) TensorMap {
    u64 opaque[16];
};

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A phase ends when `count` threads have arrived and all the bytes that they expect have been written.
struct Barrier {
    u64 state;

    DEVICE void init(int count) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count)); }
    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    DEVICE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // Arrive once this thread's copy_async calls so far have completed.
    DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }
    // Wait for the end of the latest phase of this parity. A new barrier counts as having ended one of parity 1.
    DEVICE void wait(int parity) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                     ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// True in one lane of the wave, in a way that lets the compiler keep that lane's operands in uniform registers.
DEVICE bool elect_one() {
    int elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// Make this thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void warpgroup_sync(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

template <int COUNT> DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Start loading the box of a 3D map at these coordinates, innermost first. Outside the tensor it reads zeros.
DEVICE void load_box(char* panel, const TensorMap& map, Barrier& barrier, int x, int y, int z) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
                 ::"r"(shared_address(panel)), "l"(&map), "r"(shared_address(&barrier)), "r"(x), "r"(y), "r"(z) : "memory");
}

// Start loading consecutive pixels of an im2col map's bounding box from (w, h, d, n) on, each moved by `tap`.
template <int AXES>
DEVICE void load_pixels(char* panel, const TensorMap& map, Barrier& barrier, int c, Vec<int, 4> at, Vec<short, 4> tap) {
    if constexpr (AXES == 2)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                     ::"r"(shared_address(panel)), "l"(&map), "r"(shared_address(&barrier)), "r"(c), "r"(at[0]), "r"(at[1]),
                     "r"(at[3]), "h"(tap[0]), "h"(tap[1]) : "memory");
    else
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
                     ::"r"(shared_address(panel)), "l"(&map), "r"(shared_address(&barrier)), "r"(c), "r"(at[0]), "r"(at[1]),
                     "r"(at[2]), "r"(at[3]), "h"(tap[0]), "h"(tap[1]), "h"(tap[2]) : "memory");
}

// Start storing a panel to the box of a 3D map, skipping what lies outside the tensor.
DEVICE void store_box(const char* panel, const TensorMap& map, int x, int y, int z) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];\ncp.async.bulk.commit_group;"
                 ::"r"(shared_address(panel)), "l"(&map), "r"(x), "r"(y), "r"(z) : "memory");
}
// Wait until all but this thread's latest PENDING stores have left shared memory.
template <int PENDING> DEVICE void store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// Store four 8×8 matrices. Lane l holds elements 2(l % 4) and the next of row l / 4 in each, and gives the
// address of row l % 8 of matrix l / 8.
template <bool TRANSPOSED> DEVICE void store_matrices(char* row, Vec<u32, 4> pairs) {
    if constexpr (TRANSPOSED)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// Where the 16 terms of step `step` lie: 32 bytes along a row, or 16 rows down. Groups of 8 rows are 1024 bytes
// apart, and panels 8192.
template <bool ALONG_K> DEVICE u64 descriptor(const char* panel, int step) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, ROW_GROUPS = u64(1024 / 16) << 32, PANELS = u64(8192 / 16) << 16;
    return SWIZZLE_128 | ROW_GROUPS | PANELS | (shared_address(panel) / 16 % 0x4000 + step * (ALONG_K ? 2 : 128));
}

#define SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define UP_TO_30 TEN() TEN(1) TEN(2)
#define UP_TO_60 UP_TO_30 TEN(3) TEN(4) TEN(5)
#define UP_TO_90 UP_TO_60 TEN(6) TEN(7) TEN(8)
#define WGMMA(width, operands, ...)                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." ELEMENT_PTX "." ELEMENT_PTX " {" operands \
                 : __VA_ARGS__                                                                                  \
                 : "l"(descriptor<A_ALONG_K>(a, step)), "l"(descriptor<B_ALONG_K>(b, step)), "n"(int(!A_ALONG_K)), \
                   "n"(int(!B_ALONG_K)))

// Start d += A · Bᵀ over 16 terms, for one panel of A and COUNT / 32 panels of B. Thread t of the warpgroup has
// in d[i] the row 16(t / 32) + t % 32 / 4 + 8(i / 2 % 2) and the column 8(i / 4) + 2(t % 4) + i % 2.
template <int COUNT> DEVICE void multiply(float (&d)[COUNT], const char* a, const char* b, int step) {
    if constexpr (COUNT == 32) WGMMA(64, UP_TO_30 "%30,%31}, %32, %33, 1, 1, 1, %34, %35;", SUMS_32(0));
    if constexpr (COUNT == 64)
        WGMMA(128, UP_TO_60 "%60,%61,%62,%63}, %64, %65, 1, 1, 1, %66, %67;", SUMS_32(0), SUMS_32(32));
    if constexpr (COUNT == 96)
        WGMMA(192, UP_TO_90 "%90,%91,%92,%93,%94,%95}, %96, %97, 1, 1, 1, %98, %99;", SUMS_32(0), SUMS_32(32), SUMS_32(64));
    if constexpr (COUNT == 128 && WARPGROUPS > 2) {  // one instruction cannot use more registers than the thread had at launch
        multiply(*(float(*)[64])d, a, b, step);
        multiply(*(float(*)[64])(d + 64), a, b + 2 * 8192, step);
    } else if constexpr (COUNT == 128)
        WGMMA(256, UP_TO_90 TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, 1, 1, 1, %130, %131;",
              SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96));
}

DEVICE void multiply_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void multiply_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void multiply_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Stops the compiler moving accesses to an accumulator across the wgmma instructions that are in flight.
DEVICE void fence_register(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
