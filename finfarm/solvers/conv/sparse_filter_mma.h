// Convolutions that mix few channels, as products with sparse filter matrices on the matrix cores.
//
// A channel tile is the channels that one such matrix covers. A thread block has CHANNEL_TILES of them, and processes
// every SPLITS-th job. A job is a patch of RUNS runs of rows in each of IMAGES images; the next job loads while the
// current one is multiplied. A unit is one run of rows with 16 values in each row. A wave takes one channel tile and
// one fragment of units and moves down their rows, so each source fragment is used for every filter row. A filter row
// is ROW_MATRICES matrices.
//
// The including kernel defines the layout in shared memory, through these types:
//   Source, Target: patches, with load_global, store_shared and write_back
//   Unit: in(target, channel_tile, row) and in(source, channel_tile, row, piece) give the address of 16 values
//   Filters: read and write

#include "block_order.h"
#include "conv/axis.h"
#include "conv/epilogue.h"
#include "matrix/tile.h"

using AxisH = Axis<AXIS_H>;
using AxisW = Axis<AXIS_W>;
using Tile = WaveTile<T, 1, 1, WEIGHT_GRADIENT, WEIGHT_GRADIENT>;
using Matrices = Tile::B[AxisH::taps][ROW_MATRICES];
using Sums = Tile[AxisH::taps][ROW_MATRICES];
constexpr int TAPS = AxisH::taps * AxisW::taps, WAVES_PER_TILE = THREADS / WAVE / CHANNEL_TILES;

struct Corner {
    int n, row, column;
};

// An element's offset in a tensor.
template <int HEIGHT, int WIDTH> DEVICE Index offset_of(Index n, Index c, Index h, Index w) {
    return CHANNELS_LAST ? ((n * HEIGHT + h) * WIDTH + w) * C + c : ((n * C + c) * HEIGHT + h) * WIDTH + w;
}

// An element of a patch in its tensor: the offset of the patch's corner, and the element's from there.
struct Place {
    Index corner, within;

    DEVICE T* in(T* tensor) const { return tensor + corner + within; }

    template <class Words> DEVICE void read(Words& words, T* tensor, bool valid, i64 ahead = 0) const {
        if (BUFFER_LOADS) words.read(tensor, corner + within, valid, ahead);
        else words.read(in(tensor) + ahead, valid);
    }
};

template <int HEIGHT, int WIDTH> DEVICE bool is_inside(Corner corner, int image, int row, int column) {
    return (N % IMAGES == 0 || corner.n + image < N) & (u32(corner.row + row) < HEIGHT) &
           (u32(corner.column + column) < WIDTH);
}

// A filter matrix in shared memory: a line for each target. Fragments deeper than 16 read zero padding.
constexpr int LINE = 16 + 8, MATRIX = 16 * LINE;
DEVICE void read_matrix(Tile::B& fragment, const T* matrix) {
    fragment.load_from([&](u32 line, u32 depth) { return matrix + line * LINE + lesser(depth, 16u); });
}

// Calls product(target row, filter row) for each row of a run that reads this source row.
template <class Product> DEVICE void for_each_target_row(int source_row, Product product) {
    UNROLL for (int row = 0; row < RUN_HEIGHT; row++)
        UNROLL for (int r = 0; r < AxisH::taps; r++)
            if (AxisH::source(row, r) == source_row) product(row, AxisH::stored(r));
}

// The source row after which a target row is complete.
DEVICE constexpr int last_source(int row) {
    return greater(0, row * AxisH::down + AxisH::offset + (AxisH::taps - 1) * AxisH::dilation) / AxisH::up;
}

// The epilogue for one wave. The residual is read from the target's patch, where the result then replaces it.
struct TileEpilogue {
    const Epilogue& epilogue;
    float scale[SUMS], bias[SUMS];

    DEVICE TileEpilogue(const Epilogue& epilogue, int first_channel, int channel_tile) : epilogue(epilogue) {
        constexpr u32 WIDTH = CHANNELS / CHANNEL_TILES;
        UNROLL for (int i = 0; i < SUMS; i++) {
            const auto loaded = epilogue.load_bias<1>(first_channel + channel_tile * WIDTH + sum_column(i) % WIDTH);
            scale[i] = loaded.scale[0], bias[i] = loaded.bias[0];
        }
    }

    // line_at(line) is the address of a line's 16 values.
    template <class LineAt> DEVICE void apply(Vec<float, SUMS>& sums, LineAt line_at) const {
        UNROLL for (int i = 0; i < SUMS; i++)
            sums[i] = epilogue.apply(sums[i], scale[i], bias[i], EPILOGUE_ADD ? float(line_at(sum_row(i))[sum_column(i)]) : 0);
    }
};

template <class Unit, class Source, class Target>
DEVICE void convolve(const Source& source, const Target& target, int channel_tile, int first, const Matrices& filters,
                     const TileEpilogue& epilogue) {
    Tile sums[RUN_HEIGHT];
    UNROLL for (int i = 0; i < RUN_ROWS; i++) {
        UNROLL for (int piece = 0; piece < ROW_MATRICES; piece++) {
            Tile::A pixels;
            pixels.load_from([&](u32 line, u32 depth) {
                return Unit(first + line).in(source, channel_tile, i, piece) + depth % 16;
            });
            for_each_target_row(i, [&](int row, int r) { sums[row].add(pixels, filters[r][piece]); });
        }
        UNROLL for (int row = 0; row < RUN_HEIGHT; row++)
            if (last_source(row) == i) {
                auto line_at = [&](u32 line) { return Unit(first + line).in(target, channel_tile, row); };
                epilogue.apply(sums[row].sums[0][0], line_at);
                sums[row].each_run([&](u32 line, u32 at, const auto& values) { store(line_at(line) + at, narrow<T>(values)); });
            }
    }
}

template <class Unit, class Source, class Target>
DEVICE void correlate(const Source& source, const Target& target, int channel_tile, int first, Sums& sums) {
    Tile::A dy[RUN_HEIGHT];
    UNROLL for (int i = 0; i < RUN_ROWS; i++) {
        for_each_target_row(i, [&](int row, int r) {
            if (r > 0) return;
            dy[row].load_from([&](u32 line, u32 depth) { return Unit(first + depth).in(target, channel_tile, row) + line; });
        });
        UNROLL for (int piece = 0; piece < ROW_MATRICES; piece++) {
            Tile::B x;
            x.load_from([&](u32 line, u32 depth) { return Unit(first + depth).in(source, channel_tile, i, piece) + line; });
            for_each_target_row(i, [&](int row, int r) { sums[r][piece].add(dy[row], x); });
        }
    }
}

template <class Source, class Target, class Unit, class Filters>
DEVICE void run_jobs(T* sources, Weight* filters, T* targets, const Epilogue& epilogue) {
    u32 member = threadIdx.x / WAVE, split = block_in_cache_order();
    const int channel_tile = pop_digit(member, CHANNEL_TILES), channel = pop_digit(split, C / CHANNELS) * CHANNELS;
    T* shared = (T*)dynamic_shared();
    Source source{sources, channel, shared};
    Target target{targets, channel, shared + Source::SIZE};
    Target residual{(T*)epilogue.residual, channel, target.shared};
    filters += (Index(WEIGHT_GRADIENT ? split : 0) * C + channel) * GROUP * TAPS;

    auto target_corner = [](u32 job) {
        const int column = pop_digit(job, PATCHES_W) * COLUMNS, row = pop_digit(job, PATCHES_H) * RUNS * RUN_HEIGHT;
        return Corner{int(job) * IMAGES, row, column};
    };
    auto load_global = [&](u32 job) {
        const Corner corner = target_corner(job);
        const int row = corner.row / AxisH::up * AxisH::down, column = corner.column / AxisW::up * AxisW::down;
        source.load_global({corner.n, row + CORNER_H, column + CORNER_W}, job < JOBS);
        if (WEIGHT_GRADIENT) target.load_global(corner, job < JOBS);
        if (EPILOGUE_ADD) residual.load_global(corner, job < JOBS);
    };
    await_earlier();
    load_global(split);
    for (int i = threadIdx.x * 4; i < SHARED_BYTES / 4; i += THREADS * 4) store((u32*)shared + i, Vec<u32, 4>{});
    __syncthreads();

#if WEIGHT_GRADIENT
    Sums sums;
#else
    const TileEpilogue tile_epilogue(epilogue, channel, channel_tile);
    Matrices matrices;
    Filters::read(filters, target.shared, channel_tile, matrices);
    if (EPILOGUE_ADD) __syncthreads();  // the residual overwrites the filters
#endif
    _Pragma("unroll 1") for (u32 job = split; job < JOBS; job += SPLITS) {
        source.store_shared();
        if (WEIGHT_GRADIENT) target.store_shared();
        if (EPILOGUE_ADD) residual.store_shared();
#if HAS_MMA
        load_global(job + SPLITS);
        __syncthreads();
#else
        __syncthreads();  // on RDNA it would wait for the loads
        load_global(job + SPLITS), copy_commit();
#endif
#if WEIGHT_GRADIENT
        correlate<Unit>(source, target, channel_tile, member * Tile::DEPTH, sums);
        __syncthreads();
#else
        convolve<Unit>(source, target, channel_tile, member * 16, matrices, tile_epilogue);
        __syncthreads();
        target.write_back(target_corner(job));
#endif
    }
#if WEIGHT_GRADIENT
    Filters::write(sums, channel_tile, member, filters);
#endif
}
