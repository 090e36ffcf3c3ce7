// A persistent, warp-specialized matrix product.
//
// A panel holds 64 rows of A, or of B, for one chunk of LINE terms (128 bytes). A block processes one tile of
// TILE_M × TILE_N panels after another. Its last four waves are the producers. They fill a ring of STAGES stages and
// run ahead into the next tile, through TMA, or with copy_async for an operand that TMA cannot address (GATHER_A,
// GATHER_B). The WARPGROUPS warpgroups before them are the consumers: each multiplies STRIPS panels of A by the first
// TILE_COLUMNS rows of B, and stores the result in panels of 64 × LINE. B's panels may have fewer rows, B_ROWS.
//
// A tile has HEIGHT panels of A. That is TILE_M in the static form. The dynamic form may get a lower one at run time,
// which spreads the same work over more blocks and leaves room for more stages.
//
// With ROW_TAPS > 1, that many consecutive chunks read the same rows of A, each TAP_SHIFT rows further down. Those
// rows are loaded once, with the first of the chunks, as a patch of HEIGHT + 1 panels. Then the stages hold only B.
// The patches need no barriers: there are so many PATCHES that one is free when the stage for its first chunk is.
//
// With EPILOGUE_ADD, a tile's residual follows its last chunk through the ring, so it loads during the multiplication.
//
// A Job describes the matrices. Its `step` leads from one of a block's TILES to the next. For one tile, it gives:
//   chunks                 how many there are
//   has_strip(strip)       false for the strips that a lower tile lacks. A warpgroup has all of its strips or none
//   is_short(chunk)        whether only the first SHORT_STEPS of its four steps have terms
//   has_a, has_b           whether a panel is needed. TMA is slow to supply zeros, so the others keep stale data,
//                          whose sums are never stored
//   load_a, load_b         load one panel of a chunk
//   load_residual          loads one panel of the residual, which may be RESIDUAL_TRANSPOSED
//   write                  stores one strip of sums

using T = ELEMENT;
constexpr int LINE = 128 / sizeof(T), VECTOR_ELEMENTS = 16 / sizeof(T);

// wgmma cannot transpose 32-bit elements. It can take A from registers, so the consumers transpose A as they load it.
#define A_IN_REGISTERS (TF32 && !A_ALONG_K)

#include "dependent_launch.h"
#include "hopper/PLATFORM.h"
#include "sizes.h"

constexpr int PANEL = 8192, TILE_M = WARPGROUPS * STRIPS;
constexpr int THREADS = 128 * (WARPGROUPS + 1);
constexpr bool GATHERS = GATHER_A || GATHER_B;
using Strip = float[32 * TILE_N];

// The result's panels in a strip, a thread's sums in each, and how many of a strip's residual panels share a stage.
constexpr int STRIP_PANELS = ceil_div(TILE_COLUMNS, LINE), PANEL_SUMS = LINE / 2, RESIDUAL_PANELS = 1 + TILE_N / TILE_M;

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
    char ring[RING_PANELS][PANEL];  // the stages, then the patches
    char store_buffers[WARPGROUPS][STORE_BUFFERS][PANEL];
    Barrier full[BARRIERS], empty[BARRIERS];
};

// A chunk's place in the ring.
struct Cursor {
    Shared& shared;
    EMPTY_IF_STATIC Sizes sizes;
    int stage = 0, parity = 0, patch = 0, tap = 0;

    DEVICE Barrier& full() const { return shared.full[stage]; }
    DEVICE Barrier& empty() const { return shared.empty[stage]; }
    DEVICE char* a() const { return shared.ring[ROW_TAPS > 1 ? STAGES * TILE_N + patch * (HEIGHT + 1) : stage * (HEIGHT + TILE_N)]; }
    DEVICE char* b() const { return ROW_TAPS > 1 ? shared.ring[stage * TILE_N] : a() + HEIGHT * PANEL; }
    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
        if (ROW_TAPS > 1 && ++tap == ROW_TAPS) tap = 0, patch = patch + 1 == PATCHES ? 0 : patch + 1;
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

// A producer wave's share of the panels below END. It starts load(panel) for each that has any rows(panel).
template <int FIRST, int END, class Rows, class Load> DEVICE void load_panels(Barrier& full, Rows rows, Load load) {
    if (GATHERS && !elect_one()) return;
    int count = 0;
    UNROLL for (int panel = FIRST; panel < END; panel += 4) count += rows(panel);
    full.arrive_expecting(count * 128);
    UNROLL for (int panel = FIRST; panel < END; panel += 4) if (rows(panel)) load(panel);
}

#if EPILOGUE_ADD
// The producers' part. A stage has a panel for each strip, then the next panel for each.
template <int LOADER, class Job> DEVICE void load_residual(Sizes sizes, Cursor& cursor, const Job& job) {
    UNROLL for (int first = 0; first < STRIP_PANELS; first += RESIDUAL_PANELS, cursor.advance()) {
        auto rows = [&](int panel) {
            return 64 * (panel % TILE_M < HEIGHT && job.has_strip(panel % TILE_M) && first + panel / TILE_M < STRIP_PANELS);
        };
        cursor.empty().wait(cursor.parity ^ 1);
        load_panels<LOADER, TILE_M * RESIDUAL_PANELS>(cursor.full(), rows, [&](int panel) {
            const int strip = panel % TILE_M, which = panel / TILE_M;
            job.load_residual(cursor.a() + (which * HEIGHT + strip) * PANEL, cursor.full(), strip, first + which);
        });
        if (GATHERS) cursor.full().arrive_after_copies();
    }
}

// The consumers' part.
template <int COUNT> DEVICE void add_residual(Sizes sizes, Cursor& cursor, Strip (&sums)[COUNT], int first_strip) {
    UNROLL for (int first = 0; first < STRIP_PANELS; first += RESIDUAL_PANELS, cursor.advance()) {
        cursor.full().wait(cursor.parity);
        UNROLL for (int which = first; which < lesser(first + RESIDUAL_PANELS, STRIP_PANELS); which++)
            UNROLL for (int strip = 0; strip < COUNT; strip++) {
                const char* panel = cursor.a() + ((which - first) * HEIGHT + first_strip + strip) * PANEL;
                constexpr int RUN = RESIDUAL_TRANSPOSED ? 1 : 2;
                UNROLL for (int i = 0; i < PANEL_SUMS; i += RUN) {
                    const auto values = load<RUN>(element_at<RESIDUAL_TRANSPOSED>(panel, sum_row(i), sum_column(i)));
                    UNROLL for (int j = 0; j < RUN; j++) sums[strip][PANEL_SUMS * which + i + j] += values[j];
                }
            }
        fence_async();  // or TMA could refill the stage while these loads are still queued
        wave_sync();
        if (threadIdx.x % 32 == 0) cursor.empty().arrive();
    }
}
#endif

// One lane of each producer wave issues the TMA load of every fourth panel. All lanes copy a gathered panel together.
template <class Job, int LOADER, class... Context>
DEVICE void load_tiles(Shared& shared, const Operands& operands, Sizes sizes, const Context&... context) {
    constexpr int A_PANELS = TILE_M + (ROW_TAPS > 1);
    if (!GATHERS && !elect_one()) return;
    Cursor cursor{shared, sizes};
    for (u32 tile = blockIdx.x; tile < TILES; tile += Job::step(sizes)) {
        const Job job(sizes, tile, context...);
        _Pragma("unroll 1") for (int chunk = 0; chunk < job.chunks; chunk++, cursor.advance()) {
            Barrier& full = cursor.full();
            auto load_a = [&](int panel) { job.load_a(cursor.a() + panel * PANEL, operands.a, full, chunk, panel); };
            auto load_b = [&](int panel) { job.load_b(cursor.b() + panel * B_ROWS * 128, operands.b, full, chunk, panel); };
            auto rows = [&](int panel) {
                if (panel >= A_PANELS) return B_ROWS * job.has_b(panel - A_PANELS);
                return 64 * (!cursor.tap && panel < HEIGHT + (ROW_TAPS > 1) && job.has_a(panel));
            };
            cursor.empty().wait(cursor.parity ^ 1);
            load_panels<(GATHER_A ? A_PANELS : 0) + LOADER, A_PANELS + (GATHER_B ? 0 : TILE_N)>(
                full, rows, [&](int panel) { panel < A_PANELS ? load_a(panel) : load_b(panel - A_PANELS); });
            if (GATHER_A) _Pragma("unroll 1") for (int panel = 0; panel < TILE_M && job.has_strip(panel); panel++) load_a(panel);
            if (GATHER_B) _Pragma("unroll 1") for (int panel = 0; panel < TILE_N; panel++) load_b(panel);
            if (GATHERS) full.arrive_after_copies();
        }
#if EPILOGUE_ADD
        load_residual<LOADER>(sizes, cursor, job);
#endif
    }
    if (GATHERS) copy_commit(), copy_wait<0>();
}

// Starts the products of a chunk's first STEPS steps.
template <int STEPS, int COUNT> DEVICE void multiply_chunk(Strip (&sums)[COUNT], const char* a, const char* b) {
#if A_IN_REGISTERS
    Vec<u32, 4> words[STEPS][COUNT];
    UNROLL for (int step = 0; step < STEPS; step++)
        UNROLL for (int strip = 0; strip < COUNT; strip++)
            UNROLL for (int i = 0; i < 4; i++)
                words[step][strip][i] =
                    *(const u32*)element_at<true>(a + strip * PANEL, sum_row(i % 2 * 2), 8 * step + threadIdx.x % 4 + i / 2 * 4);
    auto left = [&](int step, int strip) { return words[step][strip]; };
#else
    auto left = [&](int, int strip) { return a + strip * PANEL; };
#endif
    multiply_begin();
    UNROLL for (int step = 0; step < STEPS; step++)
        UNROLL for (int strip = 0; strip < COUNT; strip++) multiply<TILE_COLUMNS>(sums[strip], left(step, strip), b, step);
    multiply_commit();
}

// A warpgroup that has no strips in a tile still has to release its stages.
DEVICE void skip_tile(Cursor& cursor, int chunks) {
#if EPILOGUE_ADD
    chunks += ceil_div(STRIP_PANELS, RESIDUAL_PANELS);
#endif
    _Pragma("unroll 1") for (int chunk = 0; chunk < chunks; chunk++, cursor.advance()) {
        cursor.full().wait(cursor.parity);
        wave_sync();
        if (threadIdx.x % 32 == 0) cursor.empty().arrive();
    }
}

// A warpgroup's COUNT strips of each tile.
template <class Job, int COUNT, class... Context>
DEVICE void multiply_tiles(Shared& shared, const Operands& operands, Sizes sizes, int group, int first_strip, const Context&... context) {
    Cursor cursor{shared, sizes};
    TileWriter writer{shared.store_buffers[group], group};
    for (u32 tile = blockIdx.x; tile < TILES; tile += Job::step(sizes)) {
        const Job job(sizes, tile, context...);
        if (!job.has_strip(first_strip)) {
            skip_tile(cursor, job.chunks);
            continue;
        }
        Strip sums[COUNT] = {};
        auto fence_sums = [&] { UNROLL for (auto& strip : sums) UNROLL for (float& sum : strip) fence_register(sum); };
        auto release = [&](int stage) { if (threadIdx.x % 32 == 0) shared.empty[stage].arrive(); };

        [[maybe_unused]] int previous = 0;
        fence_sums();
        _Pragma("unroll 1") for (int chunk = 0; chunk < job.chunks; chunk++, cursor.advance()) {
            const char *a = cursor.a() + first_strip * PANEL + cursor.tap * TAP_SHIFT * 128, *b = cursor.b();
            cursor.full().wait(cursor.parity);
            if (GATHERS) fence_async();
            if (job.is_short(chunk)) multiply_chunk<Job::SHORT_STEPS>(sums, a, b);
            else multiply_chunk<4>(sums, a, b);
#if A_IN_REGISTERS
            multiply_wait<0>();  // the next chunk reuses A's registers; meanwhile the other warpgroups multiply
            release(cursor.stage);
#else
            multiply_wait<1>();  // this chunk stays in flight, and the previous one has finished reading its stage
            if (chunk) release(previous);
            previous = cursor.stage;
#endif
        }
        if (tile + Job::step(sizes) >= TILES) allow_next_launch();
        multiply_wait<0>();
        fence_sums();
#if !A_IN_REGISTERS
        if (job.chunks) release(previous);
#endif
#if EPILOGUE_SCALE
        job.apply_scale(sums);
#endif
#if EPILOGUE_ADD
        add_residual(sizes, cursor, sums, first_strip);
#endif
        UNROLL for (int strip = 0; strip < COUNT; strip++) job.write(writer, operands, sums[strip], first_strip + strip);
    }
    store_wait<0>();
}

// `context` is passed on to the Job's constructor.
template <class Job, class... Context> DEVICE void run(const Operands& operands, Sizes sizes, const Context&... context) {
    Shared& shared = *(Shared*)dynamic_shared();
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(GATHERS ? 4 + 128 : 4);
        shared.empty[threadIdx.x].init(4 * lesser(HEIGHT, WARPGROUPS));
        fence_async();
    }
    if (threadIdx.x == 32) prefetch(operands.a), prefetch(operands.b);
    __syncthreads();
    await_earlier();

    const int wave = shuffle(int(threadIdx.x) / 32, 0);  // tells the compiler that it is the same in all lanes
    if (wave >= 4 * WARPGROUPS) {
        give_up_registers<WARPGROUPS == 2 ? 40 : 32>();
        if (wave % 4 == 0) load_tiles<Job, 0>(shared, operands, sizes, context...);
        if (wave % 4 == 1) load_tiles<Job, 1>(shared, operands, sizes, context...);
        if (wave % 4 == 2) load_tiles<Job, 2>(shared, operands, sizes, context...);
        if (wave % 4 == 3) load_tiles<Job, 3>(shared, operands, sizes, context...);
    } else {
        take_registers<WARPGROUPS == 2 ? 232 : 160>();
        const int group = wave / 4;
#if DYNAMIC
        static_assert(STRIPS <= 2);
        const int first_strip = group * HEIGHT / WARPGROUPS, count = (group + 1) * HEIGHT / WARPGROUPS - first_strip;
        if (count == 1) multiply_tiles<Job, 1>(shared, operands, sizes, group, first_strip, context...);
        else if (STRIPS > 1 && count) multiply_tiles<Job, STRIPS>(shared, operands, sizes, group, first_strip, context...);
#else
        multiply_tiles<Job, STRIPS>(shared, operands, sizes, group, group * STRIPS, context...);
#endif
    }
}
