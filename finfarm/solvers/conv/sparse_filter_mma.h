// Convolutions that mix few channels, as products with sparse filter matrices on the matrix cores.
//
// A slab is the channels that such a matrix spans. A block owns SLABS slabs, and takes every SPLITSth job. A
// job is a patch of RUNS runs of rows in each of IMAGES images; the next is loaded while this one is multiplied.
// A unit is a run with 16 values in each row. A wave owns a slab and a fragment's worth of units, and slides
// down them, so that each source fragment serves every filter row. A filter row is ROW_MATRICES matrices.
//
// The kernel's file says how things lie in shared memory, with these:
//   Source, Target: patches, with request, deliver and write_back
//   Unit: in(target, slab, row) and in(source, slab, row, piece) give 16 values
//   Filters: read and write

#include "conv/axis.h"
#include "conv/words.h"
#include "matrix/tile.h"

using Down = Axis<AXIS_H>;
using Across = Axis<AXIS_W>;
using Tile = WaveTile<T, 1, 1, WEIGHT_GRADIENT, WEIGHT_GRADIENT>;
using Matrices = Tile::B[Down::taps][ROW_MATRICES];
using Sums = Tile[Down::taps][ROW_MATRICES];
constexpr int TAPS = Down::taps * Across::taps, TEAM = THREADS / WAVE / SLABS;

struct Corner {
    int n, row, column;
};

// The elements from a tensor's start to a place in it.
template <int HEIGHT, int WIDTH> DEVICE Index offset_of(Index n, Index c, Index h, Index w) {
    return CHANNELS_LAST ? ((n * HEIGHT + h) * WIDTH + w) * C + c : ((n * C + c) * HEIGHT + h) * WIDTH + w;
}

template <int HEIGHT, int WIDTH> DEVICE bool is_inside(Corner corner, int image, int row, int column) {
    return (N % IMAGES == 0 || corner.n + image < N) & (u32(corner.row + row) < HEIGHT) &
           (u32(corner.column + column) < WIDTH);
}

// A filter matrix in shared memory: a line for each target. A fragment that is deeper than 16 finds zeros.
constexpr int LINE = 16 + 8, MATRIX = 16 * LINE;
DEVICE void read_matrix(Tile::B& fragment, const T* matrix) {
    fragment.load_from([&](u32 line, u32 depth) { return matrix + line * LINE + lesser(depth, 16u); });
}

// Calls product(target row, filter row) for the rows of a run that a source row meets.
template <class Product> DEVICE void for_each_meeting(int source_row, Product product) {
    UNROLL for (int row = 0; row < RUN_HEIGHT; row++)
        UNROLL for (int r = 0; r < Down::taps; r++)
            if (Down::source(row, r) == source_row) product(row, Down::stored(r));
}

// The source row after which a target row is complete.
DEVICE constexpr int last_source(int row) {
    return greater(0, row * Down::down + Down::offset + (Down::taps - 1) * Down::dilation) / Down::up;
}

template <class Unit, class Source, class Target>
DEVICE void convolve(const Source& source, const Target& target, int slab, int first, const Matrices& filters) {
    Tile sums[RUN_HEIGHT];
    UNROLL for (int i = 0; i < RUN_ROWS; i++) {
        UNROLL for (int piece = 0; piece < ROW_MATRICES; piece++) {
            Tile::A pixels;
            pixels.load_from([&](u32 line, u32 depth) {
                return Unit(first + line).in(source, slab, i, piece) + depth % 16;
            });
            for_each_meeting(i, [&](int row, int r) { sums[row].add(pixels, filters[r][piece]); });
        }
        UNROLL for (int row = 0; row < RUN_HEIGHT; row++)
            if (last_source(row) == i)
                sums[row].each_run([&](u32 line, u32 at, const auto& values) {
                    store(Unit(first + line).in(target, slab, row) + at, narrow<T>(values));
                });
    }
}

template <class Unit, class Source, class Target>
DEVICE void correlate(const Source& source, const Target& target, int slab, int first, Sums& sums) {
    Tile::A dy[RUN_HEIGHT];
    UNROLL for (int i = 0; i < RUN_ROWS; i++) {
        for_each_meeting(i, [&](int row, int r) {
            if (r > 0) return;
            dy[row].load_from([&](u32 line, u32 depth) { return Unit(first + depth).in(target, slab, row) + line; });
        });
        UNROLL for (int piece = 0; piece < ROW_MATRICES; piece++) {
            Tile::B x;
            x.load_from([&](u32 line, u32 depth) { return Unit(first + depth).in(source, slab, i, piece) + line; });
            for_each_meeting(i, [&](int row, int r) { sums[r][piece].add(dy[row], x); });
        }
    }
}

template <class Source, class Target, class Unit, class Filters>
DEVICE void run_jobs(T* sources, Weight* filters, T* targets) {
    u32 member = threadIdx.x / WAVE, split = blockIdx.x;
    const int slab = take(member, SLABS), channel = take(split, C / CHANNELS) * CHANNELS;
    T* shared = (T*)dynamic_shared();
    Source source{sources, channel, shared};
    Target target{targets, channel, shared + Source::SIZE};
    filters += (Index(WEIGHT_GRADIENT ? split : 0) * C + channel) * GROUP * TAPS;

    auto target_corner = [](u32 job) {
        const int column = take(job, PATCHES_W) * COLUMNS, row = take(job, PATCHES_H) * RUNS * RUN_HEIGHT;
        return Corner{int(job) * IMAGES, row, column};
    };
    auto request = [&](u32 job) {
        const Corner corner = target_corner(job);
        const int row = corner.row / Down::up * Down::down, column = corner.column / Across::up * Across::down;
        source.request({corner.n, row + CORNER_H, column + CORNER_W}, job < JOBS);
        if (WEIGHT_GRADIENT) target.request(corner, job < JOBS);
    };
    await_earlier();
    request(split);
    for (int i = threadIdx.x * 4; i < SHARED_BYTES / 4; i += THREADS * 4) store((u32*)shared + i, Vec<u32, 4>{});
    __syncthreads();

#if WEIGHT_GRADIENT
    Sums sums;
#else
    Matrices matrices;
    Filters::read(filters, target.shared, slab, matrices);
#endif
    _Pragma("unroll 1") for (u32 job = split; job < JOBS; job += SPLITS) {
        source.deliver();
        if (WEIGHT_GRADIENT) target.deliver();
        request(job + SPLITS);
        __syncthreads();
#if WEIGHT_GRADIENT
        correlate<Unit>(source, target, slab, member * Tile::DEPTH, sums);
        __syncthreads();
#else
        convolve<Unit>(source, target, slab, member * 16, matrices);
        __syncthreads();
        target.write_back(target_corner(job));
#endif
    }
#if WEIGHT_GRADIENT
    Filters::write(sums, slab, member, filters);
#endif
}
