// Convolution with 2 to 16 channels in a group, on the matrix cores, in all three directions.
//
// Sixteen neighbouring channels form a slab, and for each tap the filters of a slab are one block-diagonal
// matrix. A block owns SLABS slabs and takes every SPLITSth job. A job is a patch of RUNS runs of rows in each
// of IMAGES images; the next one is loaded while this one is multiplied. A wave owns a slab and a fragment's
// worth of units (image, run, column). It slides down the run, so each source fragment serves every filter row.

#include "conv/axis.h"
#include "conv/words.h"
#include "matrix/tile.h"

using Down = Axis<AXIS_H>;
using Across = Axis<AXIS_W>;
using Tile = WaveTile<T, 1, 1, WEIGHT_GRADIENT, WEIGHT_GRADIENT>;
constexpr int TAPS = Down::taps * Across::taps, CHANNELS = 16 * SLABS, OCTETS = CHANNELS / 8;
constexpr int PIXEL = CHANNELS + 8;  // an odd number of 16-byte words: neighbouring pixels are in different banks
constexpr int UNITS = IMAGES * RUNS * COLUMNS, TEAM = THREADS / WAVE / SLABS;
constexpr int SLAB_WEIGHTS = 16 * GROUP * TAPS;

struct Corner {
    int n, row, column;
};

// A window of ROWS × WIDE pixels on a tensor, in shared memory with the channels last. Each row has one more
// pixel, which stays zero. A thread moves eight channels of GRAIN pixels, and turns them if the tensor's
// channels come first.
template <int HEIGHT, int WIDTH, int ROWS, int WIDE, int GRAIN> struct Patch {
    static constexpr int ROW = (WIDE + 1) * PIXEL, SIZE = IMAGES * ROWS * ROW;
    static constexpr int ITEMS = IMAGES * ROWS * (WIDE / GRAIN) * OCTETS, OWN = (ITEMS + THREADS - 1) / THREADS;
    static constexpr int NEIGHBOURS = CHANNELS_LAST ? OCTETS : common_divisor(GRAIN, OCTETS);  // octets that lanes spread over
    static constexpr Index PLANE = Index(HEIGHT) * WIDTH;

    T* tensor;  // at the block's first channel
    T* shared;
    Words<T, CHANNELS_LAST ? 8 : GRAIN> loaded[OWN][CHANNELS_LAST ? 1 : 8];

    DEVICE T* at(int image, int row, u32 column) const {
        return shared + (image * ROWS + row) * ROW + lesser<u32>(column, WIDE) * PIXEL;
    }

    // Calls visit(index, in shared memory, in the tensor, whether inside it) for this thread's items.
    template <class Visit> DEVICE void for_each_item(Corner corner, Visit visit) const {
        UNROLL for (int i = 0; i < OWN; i++) {
            u32 item = threadIdx.x + i * THREADS;
            const bool exists = (i + 1) * THREADS <= ITEMS || item < ITEMS;
            const int near = take(item, NEIGHBOURS), column = take(item, WIDE / GRAIN) * GRAIN, row = take(item, ROWS);
            const int channel = (near + take(item, OCTETS / NEIGHBOURS) * NEIGHBOURS) * 8, image = take(item, IMAGES);
            auto offset = [](Index n, Index c, Index h, Index w) {
                return n * C * PLANE + (CHANNELS_LAST ? (h * WIDTH + w) * C + c : c * PLANE + h * WIDTH + w);
            };
            const bool inside = (N % IMAGES == 0 || corner.n + image < N) & (u32(corner.row + row) < HEIGHT) &
                                (u32(corner.column + column) < WIDTH);
            visit(i, exists, at(image, row, column) + channel,
                  tensor + (offset(corner.n, 0, corner.row, corner.column) + offset(image, channel, row, column)),
                  exists & inside);
        }
    }

    DEVICE void request(Corner corner, bool wanted) {
        for_each_item(corner, [&](int i, bool, T*, const T* from, bool inside) {
            UNROLL for (int c = 0; c < (CHANNELS_LAST ? 1 : 8); c++) loaded[i][c].read(from + c * i64(PLANE), wanted & inside);
        });
    }

    DEVICE void deliver() const {
        for_each_item({}, [&](int i, bool exists, T* to, T*, bool) {
            UNROLL for (int p = 0; p < GRAIN; p++) {
                Vec<u32, 4> octet;
                UNROLL for (int w = 0; w < 4; w++) {
                    if constexpr (CHANNELS_LAST) octet[w] = loaded[i][0].words[w];
                    else octet[w] = pair(loaded[i][2 * w].words[p / 2], loaded[i][2 * w + 1].words[p / 2], p % 2);
                }
                if (exists) store((u32*)(to + p * PIXEL), octet);
            }
        });
    }

    DEVICE void write_back(Corner corner) const {
        for_each_item(corner, [&](int, bool, const T* from, T* to, bool inside) {
            if (!inside) return;
            Vec<u32, 4> octets[GRAIN];
            UNROLL for (int p = 0; p < GRAIN; p++) octets[p] = load<4>((const u32*)(from + p * PIXEL));
            if constexpr (CHANNELS_LAST) {
                store((u32*)to, octets[0]);
            } else if constexpr (GRAIN == 1) {
                UNROLL for (int c = 0; c < 8; c++) to[c * i64(PLANE)].bits = octets[0][c / 2] >> 16 * (c % 2);
            } else {
                UNROLL for (int c = 0; c < 8; c++) {
                    Vec<u32, GRAIN / 2> words;
                    UNROLL for (int w = 0; w < GRAIN / 2; w++)
                        words[w] = pair(octets[2 * w][c / 2], octets[2 * w + 1][c / 2], c % 2);
                    store((u32*)(to + c * i64(PLANE)), words);
                }
            }
        });
    }

    // The low halves of two words, or their high halves.
    static DEVICE u32 pair(u32 first, u32 second, bool high) {
        return high ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
    }
};

using Source = Patch<SOURCE_PATCH>;
using Target = Patch<TARGET_PATCH>;

// Where a unit's run begins. Units past the last have the zero column of the target.
struct Unit {
    int image, run, column;

    DEVICE Unit(u32 index) {
        const bool exists = index < UNITS;
        column = take(index, COLUMNS), run = take(index, RUNS), image = take(index, IMAGES);
        if (!exists) column = COLUMNS;
    }
    DEVICE T* in(const Target& target, int row) const { return target.at(image, run * RUN_HEIGHT + row, column); }
    DEVICE T* in(const Source& source, int row, int tap) const {
        return source.at(image, run * (RUN_HEIGHT / Down::up * Down::down) + row, Across::source(column, tap));
    }
};

// A weight's place among its slab's, given the slab's channels that it joins.
DEVICE int weight_at(u32 k, u32 c, int tap) {
    return k * GROUP * TAPS + (FILTERS_LAST ? tap * GROUP + c % GROUP : c % GROUP * TAPS + tap);
}

// Spreads the block's filters into zeroed shared memory as [slab][tap][target channel][source channel], and
// reads a slab's. A fragment that is deeper than a slab gets zeros for the rest.
DEVICE void read_filters(const T* filters, T* shared, int slab, Tile::B (&fragments)[TAPS]) {
    constexpr int LINE = 16 + 8, MATRIX = 16 * LINE;
    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < CHANNELS * GROUP; i += THREADS) {
        const u32 owner = i / GROUP / 16, k = i / GROUP % 16, c = k / GROUP * GROUP + i % GROUP;
        UNROLL for (int tap = 0; tap < TAPS; tap++)
            shared[(owner * TAPS + tap) * MATRIX + (FLIPPED ? c * LINE + k : k * LINE + c)] =
                filters[owner * SLAB_WEIGHTS + weight_at(k, c, tap)];
    }
    __syncthreads();
    UNROLL for (int tap = 0; tap < TAPS; tap++)
        fragments[tap].load_from([&](u32 line, u32 depth) {
            return shared + (slab * TAPS + tap) * MATRIX + line * LINE + lesser(depth, 16u);
        });
}

// Calls product(target row, filter row) for the rows of a run that a source row meets.
template <class Product> DEVICE void for_each_meeting(int source_row, Product product) {
    UNROLL for (int row = 0; row < RUN_HEIGHT; row++)
        UNROLL for (int r = 0; r < Down::taps; r++)
            if (Down::source(row, r) == source_row) product(row, Down::stored(r));
}

DEVICE void convolve(const Source& source, const Target& target, int slab, int member, const Tile::B (&filters)[TAPS]) {
    Tile sums[RUN_HEIGHT];
    UNROLL for (int i = 0; i < RUN_ROWS; i++)
        UNROLL for (int s = 0; s < Across::taps; s++) {
            Tile::A pixels;
            pixels.load_from([&](u32 line, u32 depth) { return Unit(member * 16 + line).in(source, i, s) + slab * 16 + depth % 16; });
            for_each_meeting(i, [&](int row, int r) { sums[row].add(pixels, filters[r * Across::taps + Across::stored(s)]); });
        }
    UNROLL for (int row = 0; row < RUN_HEIGHT; row++)
        sums[row].each_run([&](u32 line, u32 channel, const auto& values) {
            store(Unit(member * 16 + line).in(target, row) + slab * 16 + channel, narrow<T>(values));
        });
}

DEVICE void correlate(const Source& source, const Target& target, int slab, int member, Tile (&sums)[TAPS]) {
    Tile::A dy[RUN_HEIGHT];
    UNROLL for (int i = 0; i < RUN_ROWS; i++) {
        for_each_meeting(i, [&](int row, int r) {
            if (r == 0) dy[row].load_from([&](u32 line, u32 depth) { return Unit(member * Tile::DEPTH + depth).in(target, row) + slab * 16 + line; });
        });
        UNROLL for (int s = 0; s < Across::taps; s++) {
            Tile::B x;
            x.load_from([&](u32 line, u32 depth) { return Unit(member * Tile::DEPTH + depth).in(source, i, s) + slab * 16 + line; });
            for_each_meeting(i, [&](int row, int r) { sums[r * Across::taps + s].add(dy[row], x); });
        }
    }
}

// Adds the diagonal blocks over the waves that share a slab.
DEVICE void write_filters(const Tile (&sums)[TAPS], int slab, int member, Weight* filters) {
    float* shared = (float*)dynamic_shared();
    UNROLL for (int tap = 0; tap < TAPS; tap++)
        sums[tap].each_run([&](u32 k, u32 c, const auto& values) {
            UNROLL for (int e = 0; e < Tile::RUN; e++)
                if (k / GROUP == (c + e) / GROUP) shared[(member * SLABS + slab) * SLAB_WEIGHTS + weight_at(k, c + e, tap)] = values[e];
        });
    __syncthreads();
    for (int i = threadIdx.x; i < SLABS * SLAB_WEIGHTS; i += THREADS) {
        float total = 0;
        UNROLL for (int other = 0; other < TEAM; other++) total += shared[other * SLABS * SLAB_WEIGHTS + i];
        filters[i] = total;
    }
}

KERNEL BOUNDS(THREADS, RESIDENT) small_groups(T* __restrict__ sources, Weight* __restrict__ filters, T* __restrict__ targets) {
    u32 wave = threadIdx.x / WAVE, split = blockIdx.x;
    const int slab = take(wave, SLABS), member = wave, channel = take(split, C / CHANNELS) * CHANNELS;
    T* shared = (T*)dynamic_shared();
    Source source{sources + channel * (CHANNELS_LAST ? 1 : Source::PLANE), shared};
    Target target{targets + channel * (CHANNELS_LAST ? 1 : Target::PLANE), shared + Source::SIZE};
    filters += (Index(WEIGHT_GRADIENT ? split : 0) * C + channel) * GROUP * TAPS;

    auto target_corner = [](u32 job) {
        const int column = take(job, PATCHES_W) * COLUMNS, row = take(job, PATCHES_H) * RUNS * RUN_HEIGHT;
        return Corner{int(job) * IMAGES, row, column};
    };
    auto request = [&](u32 job) {
        const Corner corner = target_corner(job);
        source.request({corner.n, corner.row / Down::up * Down::down + CORNER_H, corner.column / Across::up * Across::down + CORNER_W}, job < JOBS);
        if (WEIGHT_GRADIENT) target.request(corner, job < JOBS);
    };
    request(split);
    for (int i = threadIdx.x * 4; i < SHARED_BYTES / 4; i += THREADS * 4) store((u32*)shared + i, Vec<u32, 4>{});
    __syncthreads();

#if WEIGHT_GRADIENT
    Tile sums[TAPS];
#else
    Tile::B fragments[TAPS];
    read_filters(filters, target.shared, slab, fragments);
#endif
    _Pragma("unroll 1") for (u32 job = split; job < JOBS; job += SPLITS) {
        source.deliver();
        if (WEIGHT_GRADIENT) target.deliver();
        request(job + SPLITS);
        __syncthreads();
#if WEIGHT_GRADIENT
        correlate(source, target, slab, member, sums);
        __syncthreads();
#else
        convolve(source, target, slab, member, fragments);
        __syncthreads();
        target.write_back(target_corner(job));
#endif
    }
#if WEIGHT_GRADIENT
    write_filters(sums, slab, member, filters);
#endif
}
