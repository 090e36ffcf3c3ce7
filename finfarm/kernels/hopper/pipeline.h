// A persistent matrix product in which loading and multiplying are done by different waves.
//
// Everything is counted in panels of 64 × 64 elements. A block takes one tile of TILE_M × TILE_N panels after
// another. Its last four waves keep a ring of STAGES stages full, running ahead into the next tile: through TMA,
// or with copies of their own for an operand that TMA cannot address (GATHER_A, GATHER_B).
// Each of the GROUPS warpgroups before them multiplies STRIPS panels of A by all of B, and writes them out.
//
// A Job says what the matrices are: its TILES; and for one of them the number of `chunks` of 64 terms,
// `load_a` and `load_b` for a panel of a chunk, and `write` for a strip of sums.
#include "hopper/PLATFORM.h"

using T = ELEMENT;

constexpr int PANEL = 8192, TILE_M = GROUPS * STRIPS, STAGE = (TILE_M + TILE_N) * PANEL;
constexpr int THREADS = 128 * (GROUPS + 1);
constexpr bool GATHERS = GATHER_A || GATHER_B;
using Strip = float[32 * TILE_N];

template <bool PLAIN> struct Place { using type = TensorMap; };
template <> struct Place<true> { using type = T*; };
using PlaceA = Place<GATHER_A>::type;
using PlaceB = Place<GATHER_B>::type;
using PlaceOut = Place<!SENT>::type;  // a result that is SENT goes through TMA
#define PLACES const __grid_constant__ PlaceA a, const __grid_constant__ PlaceB b, const __grid_constant__ PlaceOut out

struct Places {
    const PlaceA& a;
    const PlaceB& b;
    const PlaceOut& out;
};

DEVICE void prefetch(const T*) {}
DEVICE u32 swizzled(u32 row, u32 column) { return row * 128 + (column / 8 ^ row % 8) * 16 + column % 8 * 2; }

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
            store_matrices<TRANSPOSED>(panel + swizzled(row, 8 * piece), pairs);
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
            store(row, column, load<WIDTH>((const T*)(panel + swizzled(row, column))));
        }
    }
};

// One lane of each loading wave asks TMA for every fourth panel. All the lanes share a gathered one.
template <class Job, int LOADER> DEVICE void load_tiles(Shared& shared, const Places& places) {
    constexpr int FIRST = (GATHER_A ? TILE_M : 0) + LOADER, END = TILE_M + (GATHER_B ? 0 : TILE_N);
    if (!GATHERS && !elect_one()) return;
    Cursor cursor;
    for (u32 tile = blockIdx.x; tile < Job::TILES; tile += gridDim.x) {
        const Job job(tile);
        _Pragma("unroll 1") for (int chunk = 0; chunk < job.chunks; chunk++, cursor.advance()) {
            Barrier& full = shared.full[cursor.stage];
            char* stage = shared.stages[cursor.stage];
            auto load_a = [&](int panel) { job.load_a(stage + panel * PANEL, places.a, full, chunk, panel); };
            auto load_b = [&](int panel) { job.load_b(stage + (TILE_M + panel) * PANEL, places.b, full, chunk, panel); };
            shared.free[cursor.stage].wait(cursor.lap ^ 1);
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

template <class Job> DEVICE void multiply_tiles(Shared& shared, const Places& places, int group) {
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
            if (GATHERS) fence_async();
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
        UNROLL for (int strip = 0; strip < STRIPS; strip++) job.write(outbox, places, sums[strip], group * STRIPS + strip);
    }
    store_wait<0>();
}

template <class Job> DEVICE void run(const Places& places) {
    Shared& shared = *(Shared*)dynamic_shared();
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(GATHERS ? 4 + 128 : 4);
        shared.free[threadIdx.x].init(4 * GROUPS);
        fence_async();
    }
    if (threadIdx.x == 32) prefetch(places.a), prefetch(places.b);
    __syncthreads();
    await_earlier();

    const int wave = shuffle(int(threadIdx.x) / 32, 0);  // tells the compiler that it is the same in all lanes
    if (wave >= 4 * GROUPS) {
        if (GROUPS > 1) give_up_registers<GROUPS == 2 ? 40 : 32>();
        if (wave % 4 == 0) load_tiles<Job, 0>(shared, places);
        if (wave % 4 == 1) load_tiles<Job, 1>(shared, places);
        if (wave % 4 == 2) load_tiles<Job, 2>(shared, places);
        if (wave % 4 == 3) load_tiles<Job, 3>(shared, places);
    } else {
        if (GROUPS > 1) take_registers<GROUPS == 2 ? 232 : 160>();
        multiply_tiles<Job>(shared, places, wave / 4);
    }
}
