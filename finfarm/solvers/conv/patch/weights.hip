// Backward weights on the matrix cores, from a patch of x in shared memory.
//
// A block sums FEATURES of dy's channels against CHUNKS chunks of x's at every tap, over every SPLITS-th tile of
// pixels. The rows are dy's channels, the columns are taps and then x's channels, and the depth is the pixels.
// A second kernel then adds the blocks' sums in a fixed order, and unfolds them.
//
// A fragment's word has two pixels of one channel. Where no read of shared memory transposes, a block takes two tiles
// at once, as LAYERS: the word is then one pixel of both, and is joined once as it is stored, not again for every tap.

#include "conv/patch/patch.h"
#include "conv/partial_sums.h"

constexpr u32 CHANNELS = CHUNKS * CHUNK, COLUMNS = TAPS * CHANNELS;
constexpr u32 WAVE_FEATURES = FEATURES / WAVES_DOWN, WAVE_COLUMNS = ceil_div(COLUMNS, 16 * WAVES_ACROSS) * 16;
constexpr u32 FEATURE_TILES = ceil_div(GROUP_K, FEATURES), CHANNEL_TILES = ceil_div(Side<true>::CHANNELS, CHANNELS);
constexpr u32 PIECES = GROUPS * FEATURE_TILES * CHANNEL_TILES, PIECE_SIZE = FEATURES * COLUMNS;
using Sums = WaveTile<In, WAVE_FEATURES / 16, WAVE_COLUMNS / 16, LAYERS == 1, LAYERS == 1>;

constexpr u32 STEP_PIXELS = Sums::DEPTH / LAYERS, SLOTS = ceil_div(TILE_PIXELS, STEP_PIXELS) * STEP_PIXELS;
using Patch = Box<Side<true>, true, CHUNKS, PATCH_PIXELS>;
using Tile = Box<Side<false>, false, FEATURES / CHUNK, SLOTS>;

struct Piece {
    u32 group, feature, channel;
    DEVICE Piece(u32 index)
        : group(index / (FEATURE_TILES * CHANNEL_TILES)),
          feature(index / CHANNEL_TILES % FEATURE_TILES * FEATURES),
          channel(index % CHANNEL_TILES * CHANNELS) {}
};

// A lane reads at several depths, unless ldmatrix transposes for it. Those in one row of the tile share an address.
#if HAS_MMA
constexpr u32 ROW_RUN = 1, UNROLLED = 2;
#else
constexpr u32 ROW_RUN = lesser(span(3).tile & -span(3).tile, 8), UNROLLED = SLOTS / STEP_PIXELS;
#endif

template <bool IS_B, class Operand, class At> DEVICE void read_operand(Operand& operand, At at) {
    if constexpr (LAYERS == 1) operand.load_from(at);
    else UNROLL for (u32 f = 0; f < sizeof(operand) / sizeof(Fragment); f++)
        operand.of[f] = gather_fragment<IS_B>([&](u32 h, u32 j) { return *(const u32*)at(16 * f + lane_line(h), depth_word(j)); });
}

DEVICE void multiply_patch(Sums& sums, const Tile& tile, const Patch& patch) {
    _Pragma("unroll UNROLLED") for (u32 first = 0; first < SLOTS; first += STEP_PIXELS) {
        Sums::A a;
        Sums::B b;
        read_operand<false>(a, [&](u32 line, u32 depth) {
            return tile.at(depth, wave_down() * WAVE_FEATURES + line) + first * (Tile::PIXEL_STEP * CHUNK);
        });
        read_operand<true>(b, [&](u32 line, u32 depth) {
            u32 column = wave_across() * WAVE_COLUMNS + line, tap = lesser(column / CHANNELS, TAPS - 1);
            return patch.at(tap_distance(tap), column % CHANNELS) + (patch_pixel(first + depth / ROW_RUN * ROW_RUN) + depth % ROW_RUN) * (Patch::PIXEL_STEP * CHUNK);
        });
        sums.add(a, b);
    }
}

KERNEL BOUNDS(THREADS, BLOCKS_PER_CU)
finfarm_conv_patch_weights(const In* x, const In* dy, float* partials) {
    await_earlier();
    const u32 block = block_in_cache_order(), index = block % PIECES, split = block / PIECES;
    Piece piece(index);
    Tile tile = {(Chunk*)dynamic_shared()};
    Patch patch = {tile.chunks + Tile::SIZE};
    Sums sums;
    for_each_round(
        split * LAYERS, TILES, SPLITS * LAYERS,
        [&](u32 t) { tile.load_global(dy, piece.group, t, piece.feature), patch.load_global(x, piece.group, t, piece.channel); },
        [&] { tile.store_shared(), patch.store_shared(); }, [&] { multiply_patch(sums, tile, patch); });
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
