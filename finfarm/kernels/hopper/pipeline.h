// A persistent, warp-specialized matrix product.
//
// Sizes are counted in panels of 64 × 64 elements. A block processes one tile of TILE_M × TILE_N panels after another.
// Its last four waves are the producers. They fill a ring of STAGES stages and run ahead into the next tile, through
// TMA, or with copy_async for an operand that TMA cannot address (GATHER_A, GATHER_B). The WARPGROUPS warpgroups
// before them are the consumers: each multiplies STRIPS panels of A by all of B, and stores the result.
//
// A Job describes the matrices. It gives the number of TILES and, for one tile, the number of `chunks` of 64 terms,
// `load_a` and `load_b` to load one panel of a chunk, and `write` to store one strip of sums.
#include "hopper/PLATFORM.h"

using T = ELEMENT;

constexpr int PANEL = 8192, TILE_M = WARPGROUPS * STRIPS, STAGE = (TILE_M + TILE_N) * PANEL;
constexpr int THREADS = 128 * (WARPGROUPS + 1);
constexpr bool GATHERS = GATHER_A || GATHER_B;
using Strip = float[32 * TILE_N];

template <bool PLAIN> struct Operand { using type = TensorMap; };
template <> struct Operand<true> { using type = T*; };
using OperandA = Operand<GATHER_A>::type;
using OperandB = Operand<GATHER_B>::type;
using OperandOut = Operand<!TMA_STORE>::type;  // a tensor map if TMA stores the result
#define OPERANDS const __grid_constant__ OperandA a, const __grid_constant__ OperandB b, const __grid_constant__ OperandOut out

struct Operands {
    const OperandA& a;
    const OperandB& b;
    const OperandOut& out;
};

DEVICE void prefetch(const T*) {}
DEVICE u32 swizzled(u32 row, u32 column) { return row * 128 + (column / 8 ^ row % 8) * 16 + column % 8 * 2; }

struct Shared {
    char stages[STAGES][STAGE];
    char store_buffers[WARPGROUPS][STORE_BUFFERS][PANEL];
    Barrier full[STAGES], empty[STAGES];
};

struct Cursor {
    int stage = 0, parity = 0;
    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Rounds sums to panels of T in shared memory, from which TMA or ordinary stores write whole cache lines.
struct TileWriter {
    char (*panels)[PANEL];
    int group, next = 0;

    // The panel `which` of a strip; with TRANSPOSED, its columns become rows.
    template <bool TRANSPOSED> DEVICE const char* fill(const Strip& sums, int which) {
        char* panel = panels[next];
        next = (next + 1) % STORE_BUFFERS;
        if (threadIdx.x % 128 == 0) store_wait<STORE_BUFFERS - 1>();
        warpgroup_sync(group);
        int wave = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
        UNROLL for (int i = 0; i < 4; i++) {
            const float* eight = sums + 32 * which + 8 * i;
            Vec<u32, 4> pairs;
            UNROLL for (int j = 0; j < 4; j++) pairs[j] = pack_pair(T(), eight[2 * j], eight[2 * j + 1]);
            int down = 2 * wave + lane / 8 % 2, across = 2 * i + lane / 16;  // in 8×8 matrices
            int row = 8 * (TRANSPOSED ? across : down) + lane % 8, piece = TRANSPOSED ? down : across;
            store_matrices<TRANSPOSED>(panel + swizzled(row, 8 * piece), pairs);
        }
        fence_async();
        warpgroup_sync(group);
        return panel;
    }

    static DEVICE void store_tma(const char* panel, const TensorMap& map, int x, int y, int z) {
        if (threadIdx.x % 128 == 0) store_box(panel, map, x, y, z);
    }

    // Call store(row, column, values) for each vector of a panel. A thread's column is fixed.
    template <int WIDTH, class Store> static DEVICE void scatter(const char* panel, Store store) {
        constexpr int ACROSS = 64 / WIDTH;
        int column = threadIdx.x % ACROSS * WIDTH;
        _Pragma("unroll 8") for (int i = 0; i < ACROSS / 2; i++) {
            int row = threadIdx.x % 128 / ACROSS + i * 2 * WIDTH;
            store(row, column, load<WIDTH>((const T*)(panel + swizzled(row, column))));
        }
    }
};

// One lane of each producer wave issues the TMA load of every fourth panel. All lanes copy a gathered panel together.
template <class Job, int LOADER> DEVICE void load_tiles(Shared& shared, const Operands& operands) {
    constexpr int FIRST = (GATHER_A ? TILE_M : 0) + LOADER, END = TILE_M + (GATHER_B ? 0 : TILE_N);
    if (!GATHERS && !elect_one()) return;
    Cursor cursor;
    for (u32 tile = blockIdx.x; tile < Job::TILES; tile += gridDim.x) {
        const Job job(tile);
        _Pragma("unroll 1") for (int chunk = 0; chunk < job.chunks; chunk++, cursor.advance()) {
            Barrier& full = shared.full[cursor.stage];
            char* stage = shared.stages[cursor.stage];
            auto load_a = [&](int panel) { job.load_a(stage + panel * PANEL, operands.a, full, chunk, panel); };
            auto load_b = [&](int panel) { job.load_b(stage + (TILE_M + panel) * PANEL, operands.b, full, chunk, panel); };
            shared.empty[cursor.stage].wait(cursor.parity ^ 1);
            if (!GATHERS || elect_one()) {
                full.arrive_expecting(ceil_div(END - FIRST, 4) * PANEL);
                UNROLL for (int panel = FIRST; panel < END; panel += 4) panel < TILE_M ? load_a(panel) : load_b(panel - TILE_M);
            }
            if (GATHER_A) _Pragma("unroll 1") for (int panel = 0; panel < TILE_M; panel++) load_a(panel);
            if (GATHER_B) _Pragma("unroll 1") for (int panel = 0; panel < TILE_N; panel++) load_b(panel);
            if (GATHERS) full.arrive_after_copies();
        }
    }
    if (GATHERS) copy_commit(), copy_wait<0>();
}

template <class Job> DEVICE void multiply_tiles(Shared& shared, const Operands& operands, int group) {
    Cursor cursor;
    TileWriter writer{shared.store_buffers[group], group};
    for (u32 tile = blockIdx.x; tile < Job::TILES; tile += gridDim.x) {
        const Job job(tile);
        Strip sums[STRIPS] = {};
        auto fence_sums = [&] { UNROLL for (auto& strip : sums) UNROLL for (float& sum : strip) fence_register(sum); };
        auto release = [&](int stage) { if (threadIdx.x % 32 == 0) shared.empty[stage].arrive(); };

        int previous = 0;
        fence_sums();
        _Pragma("unroll 1") for (int chunk = 0; chunk < job.chunks; chunk++, cursor.advance()) {
            const char* stage = shared.stages[cursor.stage];
            shared.full[cursor.stage].wait(cursor.parity);
            if (GATHERS) fence_async();
            multiply_begin();
            UNROLL for (int step = 0; step < 4; step++)
                UNROLL for (int strip = 0; strip < STRIPS; strip++)
                    multiply(sums[strip], stage + (group * STRIPS + strip) * PANEL, stage + TILE_M * PANEL, step);
            multiply_commit();
            multiply_wait<1>();  // this chunk stays in flight, and the previous one has finished reading its stage
            if (chunk) release(previous);
            previous = cursor.stage;
        }
        multiply_wait<0>();
        fence_sums();
        if (job.chunks) release(previous);
        UNROLL for (int strip = 0; strip < STRIPS; strip++) job.write(writer, operands, sums[strip], group * STRIPS + strip);
    }
    store_wait<0>();
}

template <class Job> DEVICE void run(const Operands& operands) {
    Shared& shared = *(Shared*)dynamic_shared();
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(GATHERS ? 4 + 128 : 4);
        shared.empty[threadIdx.x].init(4 * WARPGROUPS);
        fence_async();
    }
    if (threadIdx.x == 32) prefetch(operands.a), prefetch(operands.b);
    __syncthreads();
    await_earlier();

    const int wave = shuffle(int(threadIdx.x) / 32, 0);  // tells the compiler that it is the same in all lanes
    if (wave >= 4 * WARPGROUPS) {
        if (WARPGROUPS > 1) give_up_registers<WARPGROUPS == 2 ? 40 : 32>();
        if (wave % 4 == 0) load_tiles<Job, 0>(shared, operands);
        if (wave % 4 == 1) load_tiles<Job, 1>(shared, operands);
        if (wave % 4 == 2) load_tiles<Job, 2>(shared, operands);
        if (wave % 4 == 3) load_tiles<Job, 3>(shared, operands);
    } else {
        if (WARPGROUPS > 1) take_registers<WARPGROUPS == 2 ? 232 : 160>();
        multiply_tiles<Job>(shared, operands, wave / 4);
    }
}
