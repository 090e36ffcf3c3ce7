// A persistent matrix product in which loading and multiplying are done by different waves.
//
// Everything is counted in panels of 64 × 64 elements. A block takes one tile of TILE_M × TILE_N panels after
// another. Its last four waves keep a ring of STAGES stages full through TMA, running ahead into the next tile.
// Each of the GROUPS warpgroups before them multiplies STRIPS panels of A by all of B, and writes them out.
//
// A Job says what the matrices are: its TILES; and for one of them the number of `chunks` of 64 terms,
// `load_a` and `load_b` for a panel of a chunk, and `write` for a strip of sums.
#include "hopper/PLATFORM.h"

using T = ELEMENT;

constexpr int PANEL = 8192, TILE_M = GROUPS * STRIPS, STAGE = (TILE_M + TILE_N) * PANEL;
constexpr int THREADS = 128 * (GROUPS + 1), LOADERS = lesser(TILE_M + TILE_N, 4);
using Strip = float[32 * TILE_N];

struct Maps {
    const TensorMap &a, &b, &out;
    void* result;
};

struct Shared {
    char stages[STAGES][STAGE];
    char outgoing[GROUPS][OUTGOING][PANEL];
    Barrier full[STAGES], free[STAGES];
};

struct Cursor {
    int stage = 0, lap = 0;
    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }
};

// Turns sums into panels of T in shared memory, from where TMA or plain stores take them in whole lines.
struct Outbox {
    char (*panels)[PANEL];
    int group, next = 0;

    // The panel `which` of a strip; with TRANSPOSED, its columns become rows.
    template <bool TRANSPOSED> DEVICE const char* fill(const Strip& sums, int which) {
        char* panel = panels[next];
        next = (next + 1) % OUTGOING;
        if (threadIdx.x % 128 == 0) store_wait<OUTGOING - 1>();
        warpgroup_sync(group);
        int wave = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
        UNROLL for (int i = 0; i < 4; i++) {
            const float* eight = sums + 32 * which + 8 * i;
            Vec<u32, 4> pairs;
            UNROLL for (int j = 0; j < 4; j++) pairs[j] = pack_pair(T(), eight[2 * j], eight[2 * j + 1]);
            int down = 2 * wave + lane / 8 % 2, across = 2 * i + lane / 16;  // in 8×8 matrices
            int row = 8 * (TRANSPOSED ? across : down) + lane % 8, piece = TRANSPOSED ? down : across;
            store_matrices<TRANSPOSED>(panel + row * 128 + (piece ^ lane % 8) * 16, pairs);
        }
        fence_async();
        warpgroup_sync(group);
        return panel;
    }

    static DEVICE void send(const char* panel, const TensorMap& map, int x, int y, int z) {
        if (threadIdx.x % 128 == 0) store_box(panel, map, x, y, z);
    }

    // Call store(row, column, values) for each vector of a panel. A thread keeps to one column.
    template <int WIDTH, class Store> static DEVICE void scatter(const char* panel, Store store) {
        constexpr int ACROSS = 64 / WIDTH;
        int column = threadIdx.x % ACROSS * WIDTH;
        _Pragma("unroll 8") for (int i = 0; i < ACROSS / 2; i++) {
            int row = threadIdx.x % 128 / ACROSS + i * 2 * WIDTH;
            store(row, column, load<WIDTH>((const T*)(panel + row * 128 + (column / 8 ^ row % 8) * 16) + column % 8));
        }
    }
};

template <class Job, int LOADER> DEVICE void load_tiles(Shared& shared, const Maps& maps) {
    if (LOADER >= LOADERS || !elect_one()) return;
    Cursor cursor;
    for (u32 tile = blockIdx.x; tile < Job::TILES; tile += gridDim.x) {
        const Job job(tile);
        _Pragma("unroll 1") for (int chunk = 0; chunk < job.chunks; chunk++, cursor.advance()) {
            Barrier& full = shared.full[cursor.stage];
            shared.free[cursor.stage].wait(cursor.lap ^ 1);
            full.arrive_expecting(ceil_div(TILE_M + TILE_N - LOADER, LOADERS) * PANEL);
            UNROLL for (int panel = LOADER; panel < TILE_M + TILE_N; panel += LOADERS) {
                char* to = shared.stages[cursor.stage] + panel * PANEL;
                if (panel < TILE_M) job.load_a(to, maps.a, full, chunk, panel);
                else job.load_b(to, maps.b, full, chunk, panel - TILE_M);
            }
        }
    }
}

template <class Job> DEVICE void multiply_tiles(Shared& shared, const Maps& maps, int group) {
    Cursor cursor;
    Outbox outbox{shared.outgoing[group], group};
    for (u32 tile = blockIdx.x; tile < Job::TILES; tile += gridDim.x) {
        const Job job(tile);
        Strip sums[STRIPS] = {};
        auto pin_sums = [&] { UNROLL for (auto& strip : sums) UNROLL for (float& sum : strip) pin(sum); };
        auto release = [&](int stage) { if (threadIdx.x % 32 == 0) shared.free[stage].arrive(); };

        int previous = 0;
        pin_sums();
        _Pragma("unroll 1") for (int chunk = 0; chunk < job.chunks; chunk++, cursor.advance()) {
            const char* stage = shared.stages[cursor.stage];
            shared.full[cursor.stage].wait(cursor.lap);
            multiply_begin();
            UNROLL for (int step = 0; step < 4; step++)
                UNROLL for (int strip = 0; strip < STRIPS; strip++)
                    multiply(sums[strip], stage + (group * STRIPS + strip) * PANEL, stage + TILE_M * PANEL, step);
            multiply_commit();
            multiply_wait<1>();  // this chunk stays in flight, and the one before it is done with its stage
            if (chunk) release(previous);
            previous = cursor.stage;
        }
        multiply_wait<0>();
        pin_sums();
        if (job.chunks) release(previous);
        UNROLL for (int strip = 0; strip < STRIPS; strip++) job.write(outbox, maps, sums[strip], group * STRIPS + strip);
    }
    store_wait<0>();
}

template <class Job> DEVICE void run(const Maps& maps) {
    Shared& shared = *(Shared*)dynamic_shared();
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(LOADERS);
        shared.free[threadIdx.x].init(4 * GROUPS);
        fence_async();
    }
    if (threadIdx.x == 32) prefetch(maps.a), prefetch(maps.b);
    __syncthreads();
    await_earlier();

    const int wave = shuffle(int(threadIdx.x) / 32, 0);  // tells the compiler that it is the same in all lanes
    if (wave >= 4 * GROUPS) {
        if (GROUPS > 1) give_up_registers<GROUPS == 2 ? 40 : 32>();
        if (wave % 4 == 0) load_tiles<Job, 0>(shared, maps);
        if (wave % 4 == 1) load_tiles<Job, 1>(shared, maps);
        if (wave % 4 == 2) load_tiles<Job, 2>(shared, maps);
        if (wave % 4 == 3) load_tiles<Job, 3>(shared, maps);
    } else {
        if (GROUPS > 1) take_registers<GROUPS == 2 ? 232 : 160>();
        multiply_tiles<Job>(shared, maps, wave / 4);
    }
}
