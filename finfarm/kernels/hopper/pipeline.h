// A persistent, warp-specialized matrix product.
//
// A panel holds 64 rows of A, or of B, for one chunk of LINE terms (128 bytes). A block processes one tile of
// TILE_M × TILE_N panels after another. Its last four waves are the producers. They fill a ring of STAGES stages and
// run ahead into the next tile, through TMA, or with copy_async for an operand that TMA cannot address (GATHER_A,
// GATHER_B). The WARPGROUPS warpgroups before them are the consumers: each multiplies STRIPS panels of A by the first
// TILE_COLUMNS rows of B, and stores the result in panels of 64 × LINE.
//
// With EPILOGUE_ADD, a tile's residual follows its last chunk through the ring, so it loads during the multiplication.
//
// A Job describes the matrices. It gives the number of TILES and, for one tile:
//   chunks                 how many there are
//   is_short(chunk)        whether only the first SHORT_STEPS of its four steps have terms
//   load_a, load_b         load one panel of a chunk
//   load_residual          loads one panel of the residual, which may be RESIDUAL_TRANSPOSED
//   write                  stores one strip of sums

using T = ELEMENT;
constexpr int LINE = 128 / sizeof(T), VECTOR_ELEMENTS = 16 / sizeof(T);

// wgmma cannot transpose 32-bit elements. It can take A from registers, so the consumers transpose A as they load it.
#define A_IN_REGISTERS (TF32 && !A_ALONG_K)

#include "dependent_launch.h"
#include "hopper/PLATFORM.h"

constexpr int PANEL = 8192, TILE_M = WARPGROUPS * STRIPS, STAGE = (TILE_M + TILE_N) * PANEL;
constexpr int THREADS = 128 * (WARPGROUPS + 1);
constexpr bool GATHERS = GATHER_A || GATHER_B;
using Strip = float[32 * TILE_N];

// The result's panels in a strip, a thread's sums in each, and how many of a strip's residual panels share a stage.
constexpr int STRIP_PANELS = ceil_div(TILE_COLUMNS, LINE), PANEL_SUMS = LINE / 2, RESIDUAL_PANELS = STAGE / PANEL / TILE_M;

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

// The byte offset of an element in a panel's 64 lines of 128 bytes.
DEVICE u32 swizzled(u32 line, u32 i) {
    return line * 128 + (i / VECTOR_ELEMENTS ^ line % 8) * 16 + i % VECTOR_ELEMENTS * sizeof(T);
}

// An element of a 64 × LINE panel. If TRANSPOSED, the panel is stored as 64 / LINE transposed squares.
template <bool TRANSPOSED> DEVICE T* element_at(const char* panel, u32 row, u32 column) {
    return (T*)(panel + (TRANSPOSED ? swizzled(row / LINE * LINE + column, row % LINE) : swizzled(row, column)));
}

// Where a thread's i-th sum lies in a strip.
DEVICE u32 sum_row(int i) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
DEVICE u32 sum_column(int i) { return threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2; }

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
#if TF32
        UNROLL for (int i = 0; i < PANEL_SUMS; i += 2) {
            const Vec<float, 2> pair = {sums[PANEL_SUMS * which + i], sums[PANEL_SUMS * which + i + 1]};
            if (!TRANSPOSED) store(element_at<false>(panel, sum_row(i), sum_column(i)), pair);
            else UNROLL for (int j = 0; j < 2; j++) *element_at<true>(panel, sum_row(i), sum_column(i + j)) = pair[j];
        }
#else
        int wave = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
        UNROLL for (int i = 0; i < 4; i++) {
            const float* eight = sums + 32 * which + 8 * i;
            Vec<u32, 4> pairs;
            UNROLL for (int j = 0; j < 4; j++) pairs[j] = pack_pair(T(), eight[2 * j], eight[2 * j + 1]);
            int down = 2 * wave + lane / 8 % 2, across = 2 * i + lane / 16;  // in 8×8 matrices
            int row = 8 * (TRANSPOSED ? across : down) + lane % 8, piece = TRANSPOSED ? down : across;
            store_matrices<TRANSPOSED>(panel + swizzled(row, 8 * piece), pairs);
        }
#endif
        fence_async();
        warpgroup_sync(group);
        return panel;
    }

    // store_boxes() calls store_box for each box of the panel that was filled last.
    template <class StoreBoxes> static DEVICE void store_tma(StoreBoxes store_boxes) {
        if (threadIdx.x % 128 == 0) store_boxes(), store_commit();
    }

    // Calls store(row, column, values) for each vector of a panel. It runs along a row, or down a column if TRANSPOSED.
    template <int WIDTH, bool TRANSPOSED, class Store> static DEVICE void scatter(const char* panel, Store store) {
        constexpr int PER_LINE = LINE / WIDTH;
        int first = threadIdx.x % PER_LINE * WIDTH;
        _Pragma("unroll 8") for (int i = 0; i < PER_LINE / 2; i++) {
            int line = threadIdx.x % 128 / PER_LINE + i * (128 / PER_LINE), square = i * (128 / PER_LINE) / LINE % (64 / LINE) * LINE;
            const auto values = load<WIDTH>((const T*)(panel + swizzled(line, first)));
            if (TRANSPOSED) store(square + first, line - square, values);
            else store(line, first, values);
        }
    }
};

#if EPILOGUE_ADD
// The producers' part. Panel p of a stage belongs to the strip p % TILE_M.
template <int LOADER, class Job> DEVICE void load_residual(Shared& shared, Cursor& cursor, const Job& job) {
    UNROLL for (int first = 0; first < STRIP_PANELS; first += RESIDUAL_PANELS, cursor.advance()) {
        const int panels = TILE_M * lesser(RESIDUAL_PANELS, STRIP_PANELS - first);
        Barrier& full = shared.full[cursor.stage];
        shared.empty[cursor.stage].wait(cursor.parity ^ 1);
        if (!GATHERS || elect_one()) {
            full.arrive_expecting(ceil_div(panels - LOADER, 4) * PANEL);
            UNROLL for (int panel = LOADER; panel < panels; panel += 4)
                job.load_residual(shared.stages[cursor.stage] + panel * PANEL, full, panel % TILE_M, first + panel / TILE_M);
        }
        if (GATHERS) full.arrive_after_copies();
    }
}

// The consumers' part.
DEVICE void add_residual(Shared& shared, Cursor& cursor, Strip (&sums)[STRIPS], int group) {
    UNROLL for (int first = 0; first < STRIP_PANELS; first += RESIDUAL_PANELS, cursor.advance()) {
        shared.full[cursor.stage].wait(cursor.parity);
        UNROLL for (int which = first; which < lesser(first + RESIDUAL_PANELS, STRIP_PANELS); which++)
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                const char* panel = shared.stages[cursor.stage] + ((which - first) * TILE_M + group * STRIPS + strip) * PANEL;
                constexpr int RUN = RESIDUAL_TRANSPOSED ? 1 : 2;
                UNROLL for (int i = 0; i < PANEL_SUMS; i += RUN) {
                    const auto values = load<RUN>(element_at<RESIDUAL_TRANSPOSED>(panel, sum_row(i), sum_column(i)));
                    UNROLL for (int j = 0; j < RUN; j++) sums[strip][PANEL_SUMS * which + i + j] += values[j];
                }
            }
        fence_async();  // or TMA could refill the stage while these loads are still queued
        wave_sync();
        if (threadIdx.x % 32 == 0) shared.empty[cursor.stage].arrive();
    }
}
#endif

// One lane of each producer wave issues the TMA load of every fourth panel. All lanes copy a gathered panel together.
template <class Job, int LOADER, class... Context>
DEVICE void load_tiles(Shared& shared, const Operands& operands, const Context&... context) {
    constexpr int FIRST = (GATHER_A ? TILE_M : 0) + LOADER, END = TILE_M + (GATHER_B ? 0 : TILE_N);
    if (!GATHERS && !elect_one()) return;
    Cursor cursor;
    for (u32 tile = blockIdx.x; tile < Job::TILES; tile += gridDim.x) {
        const Job job(tile, context...);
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
#if EPILOGUE_ADD
        load_residual<LOADER>(shared, cursor, job);
#endif
    }
    if (GATHERS) copy_commit(), copy_wait<0>();
}

// Starts the products of a chunk's first STEPS steps.
template <int STEPS> DEVICE void multiply_chunk(Strip (&sums)[STRIPS], const char* stage, int group) {
    const char *a = stage + group * STRIPS * PANEL, *b = stage + TILE_M * PANEL;
#if A_IN_REGISTERS
    Vec<u32, 4> words[STEPS][STRIPS];
    UNROLL for (int step = 0; step < STEPS; step++)
        UNROLL for (int strip = 0; strip < STRIPS; strip++)
            UNROLL for (int i = 0; i < 4; i++)
                words[step][strip][i] =
                    *(const u32*)element_at<true>(a + strip * PANEL, sum_row(i % 2 * 2), 8 * step + threadIdx.x % 4 + i / 2 * 4);
    auto left = [&](int step, int strip) { return words[step][strip]; };
#else
    auto left = [&](int, int strip) { return a + strip * PANEL; };
#endif
    multiply_begin();
    UNROLL for (int step = 0; step < STEPS; step++)
        UNROLL for (int strip = 0; strip < STRIPS; strip++) multiply<TILE_COLUMNS>(sums[strip], left(step, strip), b, step);
    multiply_commit();
}

template <class Job, class... Context>
DEVICE void multiply_tiles(Shared& shared, const Operands& operands, int group, const Context&... context) {
    Cursor cursor;
    TileWriter writer{shared.store_buffers[group], group};
    for (u32 tile = blockIdx.x; tile < Job::TILES; tile += gridDim.x) {
        const Job job(tile, context...);
        Strip sums[STRIPS] = {};
        auto fence_sums = [&] { UNROLL for (auto& strip : sums) UNROLL for (float& sum : strip) fence_register(sum); };
        auto release = [&](int stage) { if (threadIdx.x % 32 == 0) shared.empty[stage].arrive(); };

        [[maybe_unused]] int previous = 0;
        fence_sums();
        _Pragma("unroll 1") for (int chunk = 0; chunk < job.chunks; chunk++, cursor.advance()) {
            const char* stage = shared.stages[cursor.stage];
            shared.full[cursor.stage].wait(cursor.parity);
            if (GATHERS) fence_async();
            if (job.is_short(chunk)) multiply_chunk<Job::SHORT_STEPS>(sums, stage, group);
            else multiply_chunk<4>(sums, stage, group);
#if A_IN_REGISTERS
            multiply_wait<0>();  // the next chunk reuses A's registers; meanwhile the other warpgroups multiply
            release(cursor.stage);
#else
            multiply_wait<1>();  // this chunk stays in flight, and the previous one has finished reading its stage
            if (chunk) release(previous);
            previous = cursor.stage;
#endif
        }
        if (tile + gridDim.x >= Job::TILES) allow_next_launch();
        multiply_wait<0>();
        fence_sums();
#if !A_IN_REGISTERS
        if (job.chunks) release(previous);
#endif
#if EPILOGUE_SCALE
        job.apply_scale(sums);
#endif
#if EPILOGUE_ADD
        add_residual(shared, cursor, sums, group);
#endif
        UNROLL for (int strip = 0; strip < STRIPS; strip++) job.write(writer, operands, sums[strip], group * STRIPS + strip);
    }
    store_wait<0>();
}

// `context` is passed on to the Job's constructor.
template <class Job, class... Context> DEVICE void run(const Operands& operands, const Context&... context) {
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
        if (wave % 4 == 0) load_tiles<Job, 0>(shared, operands, context...);
        if (wave % 4 == 1) load_tiles<Job, 1>(shared, operands, context...);
        if (wave % 4 == 2) load_tiles<Job, 2>(shared, operands, context...);
        if (wave % 4 == 3) load_tiles<Job, 3>(shared, operands, context...);
    } else {
        if (WARPGROUPS > 1) take_registers<WARPGROUPS == 2 ? 232 : 160>();
        multiply_tiles<Job>(shared, operands, wave / 4, context...);
    }
}
