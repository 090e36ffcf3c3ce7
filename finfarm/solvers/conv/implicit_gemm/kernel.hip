// Convolution as a matrix product on the matrix cores: out[row, column] = Σ a[row, depth] · b[column, depth].
//
// The rows, columns and depth are gemm_view.h's three axes in some order, which makes the three directions one kernel.
// A block computes TILE_ROWS × TILE_COLUMNS of the output. It loops over the depth in steps of TILE_DEPTH, and while
// it multiplies one step's tiles of a and b, the next STAGES − 1 steps load into shared memory. With one stage, the
// next step waits in registers, which leaves room for a second block on a compute unit.
//
// With SPLITS > 1, that many blocks share a tile's depth and leave partial sums, which are added in a fixed order:
// by the same blocks if they form a cluster, else by a second kernel.

#include "dependent_launch.h"
#include "block_order.h"
#include "buffer.h"
#include "matrix/tile.h"
#include "sizes.h"
#include "wave.h"
#include "conv/implicit_gemm/gemm_view.h"
#include "conv/implicit_gemm/loader.h"
#include "conv/partial_sums.h"
#include "conv/epilogue.h"

constexpr Count ROW_TILES = ceil_div(max_length(ROW_AXIS), TILE_ROWS);
constexpr Count COLUMN_TILES = ceil_div(max_length(COLUMN_AXIS), TILE_COLUMNS);

using LoaderA = TileLoader<ROW_AXIS, TILE_ROWS, A_TRANSPOSED, A_VECTOR, A_COPY>;
using LoaderB = TileLoader<COLUMN_AXIS, TILE_COLUMNS, B_TRANSPOSED, B_VECTOR, B_COPY>;
constexpr int WAVE_ROWS = TILE_ROWS / WAVES_DOWN, WAVE_COLUMNS = TILE_COLUMNS / WAVES_ACROSS;
using Sums = WaveTile<In, WAVE_ROWS / MATRIX_SIDE, WAVE_COLUMNS / MATRIX_SIDE, LoaderA::STORED_TRANSPOSED,
                      LoaderB::STORED_TRANSPOSED>;
using Sum = Sums::Sum;
constexpr int STAGE_SIZE = LoaderA::SIZE + LoaderB::SIZE, TILE_SIZE = TILE_ROWS * TILE_COLUMNS;

DEVICE u32 wave_row() { return threadIdx.x / WAVE / WAVES_ACROSS % WAVES_DOWN * WAVE_ROWS; }
DEVICE u32 wave_column() { return threadIdx.x / WAVE % WAVES_ACROSS * WAVE_COLUMNS; }

// A tile of the output. The longer axis varies slowest, so the tiles that read the same part of it run together.
struct OutTile {
    static constexpr bool TALL = max_length(ROW_AXIS) >= max_length(COLUMN_AXIS);
    static constexpr u32 SHORT = TALL ? COLUMN_TILES : ROW_TILES;
    View view;
    Count row, column;

    DEVICE OutTile(Sizes sizes, u32 index) : view(sizes, index / SHORT % GROUPS, index / (SHORT * GROUPS) % PHASES) {
        Count slow = index / (SHORT * GROUPS * PHASES), fast = index % SHORT;
        row = (TALL ? slow : fast) * TILE_ROWS, column = (TALL ? fast : slow) * TILE_COLUMNS;
    }

    DEVICE bool contains(u32 r, u32 c) const {
        return (max_length(ROW_AXIS) % TILE_ROWS == 0 || row + r < length(view.sizes, ROW_AXIS)) &&
               (max_length(COLUMN_AXIS) % TILE_COLUMNS == 0 || column + c < length(view.sizes, COLUMN_AXIS));
    }

    DEVICE Location locate(u32 r, u32 c) const {
        Location down = view.locate<ROW_AXIS, COLUMN_AXIS, TILE_ROWS>(row, r);
        Location across = view.locate<COLUMN_AXIS, ROW_AXIS, TILE_COLUMNS>(column, c);
        return {down.offset + across.offset, 0, contains(r, c) && down.valid && across.valid};
    }
};

DEVICE void multiply_stage(Sums& sums, const In* stage) {
    UNROLL for (int first = 0; first < TILE_DEPTH; first += Sums::DEPTH) {
        Sums::A a;
        Sums::B b;
        a.load_from([&](u32 line, u32 depth) { return stage + LoaderA::slot(wave_row() + line, first + depth); });
        b.load_from([&](u32 line, u32 depth) {
            return stage + LoaderA::SIZE + LoaderB::slot(wave_column() + line, first + depth);
        });
        sums.add(a, b);
    }
}

// One barrier a step is enough: the stage that a step refills is the one that the step before it read.
DEVICE void multiply_tiles(Sums& sums, const In* a, const In* b, const OutTile& tile, u32 split) {
    Count depth = DEPTH_AXIS == TAPS ? tile.view.taps
                  : DYNAMIC          ? length(tile.view.sizes, DEPTH_AXIS)
                                     : max_length(DEPTH_AXIS);
    Count steps = (depth + TILE_DEPTH - 1) / TILE_DEPTH;
    Count begin = u64(steps) * split / SPLITS * TILE_DEPTH;
    Count end = lesser<Count>(u64(steps) * (split + 1) / SPLITS * TILE_DEPTH, depth);
    if (begin >= end) return;
    In* stages = (In*)dynamic_shared();
    LoaderA loader_a(a, tile.view, tile.row);
    LoaderB loader_b(b, tile.view, tile.column);
    auto fetch = [&](In* stage, Count first) {
        loader_a.fetch(stage, tile.view, first, end), loader_b.fetch(stage + LoaderA::SIZE, tile.view, first, end);
        copy_commit();
    };
    auto store_shared = [&](In* stage) { loader_a.store_shared(stage), loader_b.store_shared(stage + LoaderA::SIZE); };

#if HAS_ASYNC_COPY
    _Pragma("unroll 1") for (int s = 0; s < STAGES - 1; s++) {
        fetch(stages + s * STAGE_SIZE, begin + s * TILE_DEPTH);
        if (s < STAGES - 2) store_shared(stages + s * STAGE_SIZE);
    }
    u32 reading = 0, filling = (STAGES - 2) * STAGE_SIZE;
    auto next = [](u32 stage) { return stage == (STAGES - 1) * STAGE_SIZE ? 0 : stage + STAGE_SIZE; };
    _Pragma("unroll 1") for (Count first = begin; first < end; first += TILE_DEPTH) {
        store_shared(stages + filling);  // as late as possible, because this waits for the loads
        copy_wait<STAGES - 2>();
        __syncthreads();
        filling = next(filling);
        fetch(stages + filling, first + (STAGES - 1) * TILE_DEPTH);
        multiply_stage(sums, stages + reading);
        reading = next(reading);
    }
    copy_wait<0>();
#else
    // Without __restrict__, the reads would wait for the loads to LDS.
    auto overlap = [&](const In* __restrict__ reading, In* __restrict__ filling, Count next) {
        if (next < end) fetch(filling, next);
        multiply_stage(sums, reading);
    };
    fetch(stages, begin);
    _Pragma("unroll 1") for (Count first = begin; first < end;)
        UNROLL for (int s = 0; s < STAGES && first < end; s++) {  // unrolled, the stages' addresses are constants
            if (STAGES == 1) __syncthreads();  // the one stage needs a second barrier, before it is overwritten
            store_shared(stages + s * STAGE_SIZE);
            if (A_COPY == TO_LDS || B_COPY == TO_LDS) await_loads_to_shared();
            __syncthreads();
            overlap(stages + s * STAGE_SIZE, stages + (1 - s) * STAGE_SIZE, first += TILE_DEPTH);
        }
#endif
}

// The sums pass through shared memory, so that the stores are whole vectors and whole cache lines. They are rounded
// on the way in, unless an epilogue still needs them.
using OutThreads = ThreadLayout<TILE_ROWS, TILE_COLUMNS, OUT_VECTOR>;
constexpr int OUT_VECTORS = OutThreads::INNERS * OutThreads::OUTERS;
#if FUSED
DEVICE float* staged(u32 r, u32 c) { return (float*)dynamic_shared() + swizzled<float, TILE_COLUMNS, 32>(r, c); }

DEVICE Epilogue::StagedVector staged_vector(const OutTile& tile, u32 index) {
    const u32 r = OutThreads::outer(index % OutThreads::OUTERS), c = OutThreads::inner(index / OutThreads::OUTERS);
    const Location location = tile.locate(r, c);
    return {staged(r, c), Y_OFFSET(location.offset), location.valid && OutThreads::active()};
}

DEVICE void store_tile(Out* out, const Sums& sums, const OutTile& tile, const Epilogue& epilogue) {
    __syncthreads();
    sums.each_run([&](u32 r, u32 c, const auto& values) { store(staged(wave_row() + r, wave_column() + c), values); });
    __syncthreads();
    epilogue.store_staged<OUT_VECTORS, OUT_VECTOR>(out, [&](u32 index) { return staged_vector(tile, index); });
}
#else
DEVICE Out* staged(u32 r, u32 c) { return (Out*)dynamic_shared() + swizzled<Out, TILE_COLUMNS>(r, c); }

DEVICE void store_tile(Out* out, const Sums& sums, const OutTile& tile, const Epilogue&) {
    __syncthreads();
    sums.each_run([&](u32 r, u32 c, const auto& values) {
        store(staged(wave_row() + r, wave_column() + c), finished<Out>(values));
    });
    __syncthreads();
    if (!OutThreads::active()) return;
    UNROLL for (int i = 0; i < OutThreads::INNERS; i++)
        _Pragma("unroll 8") for (int o = 0; o < OutThreads::OUTERS; o++) {
            const u32 r = OutThreads::outer(o), c = OutThreads::inner(i);
            const auto values = load<OUT_VECTOR>(staged(r, c));
            if (const Location location = tile.locate(r, c); location.valid) store(out + location.offset, values);
        }
}
#endif

DEVICE void store_total(Out* out, const OutTile& tile, u32 at, const Vec<Sum, 4>& total, const Epilogue& epilogue) {
    constexpr int COUNT = lesser(OUT_VECTOR, 4);
    UNROLL for (int first = 0; first < 4; first += COUNT) {
        Vec<Sum, COUNT> values;
        UNROLL for (int i = 0; i < COUNT; i++) values[i] = total[first + i];
        const Location location = tile.locate(at / TILE_COLUMNS, at % TILE_COLUMNS + first);
        const auto result = finished<Out>(epilogue.apply_at(values, location.valid ? location.offset : 0));
        if (location.valid) store(out + location.offset, result);
    }
}

KERNEL BOUNDS(THREADS, BLOCKS_PER_CU)
finfarm_conv_implicit_gemm(const In* a, const In* b, Out* out, Sum* partials EPILOGUE_PARAMETERS SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    await_earlier();
    const u32 block = block_in_cache_order();
    u32 index = block / SPLITS, split = block % SPLITS;
    OutTile tile(sizes, index);
#if FUSED
    epilogue.prefetch_bias();
    if (split == 0) epilogue.prefetch_residual<OUT_VECTORS>([&](u32 i) { return staged_vector(tile, i); });
#endif
    Sums sums;
    multiply_tiles(sums, a, b, tile, split);
    allow_next_launch();
#if SPLITS == 1
    store_tile(out, sums, tile, epilogue);
#else
    Sum* mine = partials + u64(block) * TILE_SIZE + wave_row() * TILE_COLUMNS + wave_column();
    sums.each_run([&](u32 r, u32 c, const Vec<Sum, Sums::RUN>& values) { store(mine + r * TILE_COLUMNS + c, values); });
#endif
#if CLUSTERED
    cluster_sync();
    _Pragma("unroll 2") for (u32 at = (split * THREADS + threadIdx.x) * 4; at < TILE_SIZE; at += SPLITS * THREADS * 4)
        store_total(out, tile, at, add_splits<TILE_SIZE, 1>(partials, index, at, 0), epilogue);
#endif
}

#if SPLITS > 1 && !CLUSTERED
KERNEL BOUNDS(REDUCE_THREADS, 1)
finfarm_conv_implicit_gemm_sum(Out* out, const Sum* partials EPILOGUE_PARAMETERS SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    await_earlier();
    add_partial_sums<TILE_SIZE>(partials, [&](u32 index, u32 at, const Vec<Sum, 4>& total) {
        store_total(out, OutTile(sizes, index), at, total, epilogue);
    });
}
#endif
