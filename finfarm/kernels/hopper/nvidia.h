// Hopper's asynchronous units: transaction barriers, the tensor memory accelerator (TMA) and wgmma.
//
// Data in shared memory comes in panels: 64 rows of 128 bytes, 1024-byte aligned, in which the 16-byte piece p
// of row r lies at p ^ (r % 8). The including file defines ELEMENT_PTX, and A_ALONG_K and B_ALONG_K: whether a
// panel's rows run along the summed axis, or across it. With TF32, wgmma reads only panels that run along it.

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

// Order this thread's accesses to shared memory before later ones by TMA and wgmma. A Barrier alone does not.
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
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"
                 ::"r"(shared_address(panel)), "l"(&map), "r"(x), "r"(y), "r"(z) : "memory");
}
// store_commit closes a group of stores. store_wait returns when all but this thread's latest PENDING groups have left
// shared memory.
DEVICE void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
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

// Where the terms of step `step` lie: 32 bytes along a row, or 16 rows down. Groups of 8 rows are 1024 bytes
// apart, and panels 8192. The swizzle depends on the address alone, so `panel` may point to any row.
template <bool ALONG_K> DEVICE u64 descriptor(const char* panel, int step) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, ROW_GROUPS = u64(1024 / 16) << 32, PANELS = u64(8192 / 16) << 16;
    return SWIZZLE_128 | ROW_GROUPS | PANELS | (shared_address(panel) / 16 % 0x4000 + step * (ALONG_K ? 2 : 128));
}

// wgmma names each sum's register, so every width needs its own list of operands. The inputs' numbers follow those.
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_32 SIXTEEN(0)
#define SUMS_64 SUMS_32, SIXTEEN(16)
#define SUMS_96 SUMS_64, SIXTEEN(32)
#define SUMS_128 SUMS_96, SIXTEEN(48)
#define SUMS_160 SUMS_128, SIXTEEN(64)
#define SUMS_192 SUMS_160, SIXTEEN(80)
#define SUMS_224 SUMS_192, SIXTEEN(96)
#define SUMS_256 SUMS_224, SIXTEEN(112)
#define NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_64 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_96 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_128 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_160 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_192 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_224 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_256 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA_WITH(width, depth, inputs, ...)                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k" #depth ".f32." ELEMENT_PTX "." ELEMENT_PTX " {" \
                 NAMES_##width "}, " inputs ";" : SUMS_##width : __VA_ARGS__)
#if A_IN_REGISTERS
#define WGMMA(width, n0, n1, n2, n3, n4)                                                                            \
    WGMMA_WITH(width, 8, "{%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), \
               "r"(a[3]), "l"(descriptor<true>(b, step)))
#elif TF32
#define WGMMA(width, n0, n1, ...) \
    WGMMA_WITH(width, 8, "%" #n0 ", %" #n1 ", 1, 1, 1", "l"(descriptor<true>(a, step)), "l"(descriptor<true>(b, step)))
#else
#define WGMMA(width, n0, n1, n2, n3, ...)                                                                      \
    WGMMA_WITH(width, 16, "%" #n0 ", %" #n1 ", 1, 1, 1, %" #n2 ", %" #n3, "l"(descriptor<A_ALONG_K>(a, step)), \
               "l"(descriptor<B_ALONG_K>(b, step)), "n"(int(!A_ALONG_K)), "n"(int(!B_ALONG_K)))
#endif

// Start d += A · Bᵀ over one step (32 bytes of terms), for 64 rows of A and COLUMNS of B. Thread t of the warpgroup has
// in d[i] the row 16(t / 32) + t % 32 / 4 + 8(i / 2 % 2) and the column 8(i / 4) + 2(t % 4) + i % 2.
//
// `a` is a panel. With A_IN_REGISTERS it is four words: a[i] is the term t % 4 + 4(i / 2) of d[2(i % 2)]'s row.
template <int COLUMNS, class A> DEVICE void multiply(float* d, const A& a, const char* b, int step) {
    static_assert(COLUMNS % 32 == 0 && COLUMNS <= 256);
    if constexpr (COLUMNS > 192 && WARPGROUPS > 2) {  // one instruction cannot use more registers than the thread had at launch
        multiply<128>(d, a, b, step);
        multiply<COLUMNS - 128>(d + 64, a, b + 2 * 8192, step);
    } else if constexpr (COLUMNS == 32) WGMMA(32, 16, 17, 18, 19, 20);
    else if constexpr (COLUMNS == 64) WGMMA(64, 32, 33, 34, 35, 36);
    else if constexpr (COLUMNS == 96) WGMMA(96, 48, 49, 50, 51, 52);
    else if constexpr (COLUMNS == 128) WGMMA(128, 64, 65, 66, 67, 68);
    else if constexpr (COLUMNS == 160) WGMMA(160, 80, 81, 82, 83, 84);
    else if constexpr (COLUMNS == 192) WGMMA(192, 96, 97, 98, 99, 100);
    else if constexpr (COLUMNS == 224) WGMMA(224, 112, 113, 114, 115, 116);
    else if constexpr (COLUMNS == 256) WGMMA(256, 128, 129, 130, 131, 132);
}

DEVICE void multiply_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void multiply_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void multiply_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Stops the compiler moving accesses to an accumulator across the wgmma instructions that are in flight.
DEVICE void fence_register(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
