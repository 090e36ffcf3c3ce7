// The window of x that a tile of y's pixels reads, kept in shared memory in the tensor's own layout.
//
// y is divided into bands of BAND columns, and a tile is TILE pixels of a band in row-major order. The term of a pixel's
// sum is at the pixel's offset plus the term's, so fragments are gathered from the window with no im2col copy.
// Terms come in units of PAIR neighbours. Padding terms read real elements, with a weight of zero.

#include "conv/stem/stem.h"

constexpr u32 BANDS = ceil_div(OUT_W, BAND), BAND_TILES = ceil_div(OUT_H * BAND, TILE), TILES = BATCH * BANDS * BAND_TILES;
constexpr u32 FEATURE_TILES = ceil_div(GROUP_K, FEATURES);

// The window is [row][plane][PITCH]. Its lines begin SKEW early to be copied in runs, and units EARLY to be words.
constexpr u32 WINDOW_SIZE = WINDOW_ROWS * PLANES * PITCH, EARLY = SKEW % PAIR;
constexpr u32 LINE_UNITS = ceil_div(EARLY + FILTER_W * PIXEL, PAIR), UNITS = FILTER_H * PLANES * LINE_UNITS;

DEVICE u32 unit_offset(u32 unit) {
    unit = lesser(unit, UNITS - 1);
    return unit / LINE_UNITS * PITCH + unit % LINE_UNITS * PAIR + SKEW - EARLY;
}
DEVICE u32 load_unit(const char* from) { return PAIR == 2 ? *(const u32*)from : *(const Bits*)from; }

DEVICE Location term_location(u32 k, u32 term) {
    u32 line = term / (LINE_UNITS * PAIR);
    return weight_location(k, line % PLANES, line / PLANES, term % (LINE_UNITS * PAIR) - EARLY);
}

using WindowCopy = Table<WINDOW_ROWS, PLANES * LINE_RUNS, X_RUN>;

struct Tile {
    int image, top, left, skipped;  // it begins `skipped` pixels into its first row

    DEVICE Tile(u32 index)
        : image(index / (BANDS * BAND_TILES)),
          top(index / BANDS % BAND_TILES * TILE / BAND),
          left(index % BANDS * BAND),
          skipped(TILE % BAND ? index / BANDS % BAND_TILES * TILE % BAND : 0) {}

    // A pixel's offset, in one of the tile's parts of SIZE pixels. If parts are whole rows, its term is a constant.
    template <u32 SIZE> DEVICE u32 window_offset(u32 part, u32 pixel) const {
        constexpr u32 ROW = STRIDE_H * PLANES * PITCH, ROWS = SIZE % BAND ? 0 : SIZE / BAND;
        if (!ROWS) pixel += skipped + part * SIZE;
        return part * (ROWS * ROW) + pixel / BAND * ROW + pixel % BAND * (STRIDE_W * PIXEL);
    }

    // The offset is from the start of the image.
    DEVICE Location y_location(int k, int pixel) const {
        bool whole = OUT_H * BAND % TILE == 0;
        int row = top + int(u32(skipped + pixel) / BAND), column = left + int(u32(skipped + pixel) % BAND);
        int offset = BAND == OUT_W ? y_offset(k, top, skipped + pixel) : y_offset(k, row, column);
        return {offset, (GROUP_K % FEATURES == 0 || k < GROUP_K) && (whole || row < OUT_H) && (OUT_W % BAND == 0 || column < OUT_W)};
    }

    DEVICE void fill(WindowCopy& table, Phase phase, In* window, const In* x) const {
        x += u64(image) * X_IMAGE;
        table.copy(phase, [&](int row, u32 run, auto copy) {
            int plane = run / LINE_RUNS, along = run % LINE_RUNS * X_RUN;
            int x_row = top * STRIDE_H - PAD_H + row, x_along = (left * STRIDE_W - PAD_W) * PIXEL - SKEW + along;
            copy(window + (row * PLANES + plane) * PITCH + along, x, (plane * IMAGE_H + x_row) * X_ROW + x_along,
                 u32(x_row) < IMAGE_H && u32(x_along) < X_ROW);
        });
    }
};

// A block takes FEATURES of y's channels, for every SPLITS-th tile.
DEVICE int first_feature() { return block_in_cache_order() % FEATURE_TILES * FEATURES; }
DEVICE u32 split() { return block_in_cache_order() / FEATURE_TILES; }
DEVICE int tile_count() { return (TILES - split() + SPLITS - 1) / SPLITS; }
DEVICE Tile nth_tile(u32 i) { return Tile(split() + i * SPLITS); }
