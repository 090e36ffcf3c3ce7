// Backward weights on the matrix cores, from a patch of x in shared memory.
//
// A block sums FEATURES of dy's channels against CHUNKS chunks of x's at every tap, over every SPLITS-th tile of
// pixels. The rows are dy's channels, the columns are taps and then x's channels, and the depth is the pixels.
// A second kernel then adds the blocks' sums in a fixed order, and unfolds them.

#include "conv/patch/patch.h"
#include "conv/partial_sums.h"

constexpr u32 CHANNELS = CHUNKS * CHUNK, COLUMNS = TAPS * CHANNELS;
constexpr u32 WAVE_FEATURES = FEATURES / WAVES_DOWN, WAVE_COLUMNS = ceil_div(COLUMNS, 16 * WAVES_ACROSS) * 16;
constexpr u32 FEATURE_TILES = ceil_div(GROUP_K, FEATURES), CHANNEL_TILES = ceil_div(Side<true>::CHANNELS, CHANNELS);
constexpr u32 PIECES = GROUPS * FEATURE_TILES * CHANNEL_TILES, PIECE_SIZE = FEATURES * COLUMNS;
using Sums = WaveTile<In, WAVE_FEATURES / 16, WAVE_COLUMNS / 16, true, true>;

constexpr u32 SLOTS = ceil_div(TILE_PIXELS, Sums::DEPTH) * Sums::DEPTH;
using Patch = Box<Side<true>, true, CHUNKS, PATCH_PIXELS>;
using Tile = Box<Side<false>, false, FEATURES / CHUNK, SLOTS>;

struct Piece {
    u32 group, feature, channel;
    DEVICE Piece(u32 index)
        : group(index / (FEATURE_TILES * CHANNEL_TILES)),
          feature(index / CHANNEL_TILES % FEATURE_TILES * FEATURES),
          channel(index % CHANNEL_TILES * CHANNELS) {}
};

#if HAS_MMA
constexpr int UNROLLED = 2;
#else
constexpr int UNROLLED = 1;  // a fragment needs an address for each of its pixels, so more would spill
#endif

DEVICE void multiply_patch(Sums& sums, Tile tile, Patch patch) {
    _Pragma("unroll UNROLLED") for (u32 first = 0; first < SLOTS; first += Sums::DEPTH) {
        Sums::A a;
        Sums::B b;
        a.load_from([&](u32 line, u32 depth) {
            return tile.at(depth, wave_down() * WAVE_FEATURES + line) + first * CHUNK;
        });
        b.load_from([&](u32 line, u32 depth) {
            u32 column = wave_across() * WAVE_COLUMNS + line, tap = lesser(column / CHANNELS, TAPS - 1);
            return patch.at(tap_distance(tap), column % CHANNELS) + patch_pixel(first + depth) * CHUNK;
        });
        sums.add(a, b);
    }
}

KERNEL BOUNDS(THREADS, BLOCKS_PER_CU)
finfarm_conv_patch_weights(const In* x, const In* dy, float* partials) {
    await_earlier();
    u32 index = blockIdx.x % PIECES, split = blockIdx.x / PIECES;
    Piece piece(index);
    Tile tile = {(Chunk*)dynamic_shared()};
    Patch patch = {tile.chunks + Tile::SIZE};
    Sums sums;
    Tile::Held held_tile;
    Patch::Held held_patch;
    auto fetch = [&](u32 t) {
        if (t < TILES) {
            tile.fetch(held_tile, dy, piece.group, t, piece.feature);
            patch.fetch(held_patch, x, piece.group, t, piece.channel);
        }
        copy_commit();
    };
    constexpr bool PREFETCH = Tile::WHOLE_CHUNKS && Patch::WHOLE_CHUNKS && prefetches<Sums>(sizeof(held_tile) + sizeof(held_patch));
    if constexpr (PREFETCH) fetch(split);
    _Pragma("unroll 1") for (u32 t = split; t < TILES; t += SPLITS) {
        if constexpr (PREFETCH) {
            tile.store_shared(held_tile), patch.store_shared(held_patch);
            __syncthreads();
            fetch(t + SPLITS);
        } else {
            tile.fill(dy, piece.group, t, piece.feature);
            patch.fill(x, piece.group, t, piece.channel);
            copy_commit();
            copy_wait<0>();
            __syncthreads();
        }
        multiply_patch(sums, tile, patch);
        __syncthreads();
    }
    float* mine = partials + (u64(index) * SPLITS + split) * PIECE_SIZE + wave_down() * WAVE_FEATURES * COLUMNS;
    sums.each_run([&](u32 r, u32 c, const Vec<float, Sums::RUN>& values) {
        u32 column = wave_across() * WAVE_COLUMNS + c;
        if (column < COLUMNS) store(mine + r * COLUMNS + column, values);
    });
}

KERNEL BOUNDS(REDUCE_THREADS, 1)
finfarm_conv_patch_weights_sum(Out* dw, const float* partials) {
    await_earlier();
    add_partial_sums<PIECE_SIZE>(partials, [&](u32 index, u32 at, const Vec<float, 4>& total) {
        Piece piece(index);
        UNROLL for (u32 i = 0; i < 4; i++) {
            u32 k = piece.feature + at / COLUMNS, channel = piece.channel + at % CHANNELS + i;
            Location location = filter_location(piece.group, k, at % COLUMNS / CHANNELS, channel);
            if (location.valid) dw[location.offset] = Out(total[i]);
        }
    });
}
