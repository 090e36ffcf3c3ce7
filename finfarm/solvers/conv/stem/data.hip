// A stem's backward data on the matrix cores, reading each pixel of dy once.
//
// dx is divided into cells of stride × stride pixels, and a cell sums TAPS_H × TAPS_W pixels of dy. The images are
// treated as one wide image, PERIOD_W apart with zeros between them, and divided into strips of STRIP cells. The strips
// are numbered as one tall image, PERIOD_H apart. A block moves down its range of rows, one row of dy at each step.
//
// The sums' rows are cells, and the depth is dy's channels and the horizontal taps. The columns are the vertical taps
// and a cell's values, which gives enough columns to fill a matrix tile. A lane holds the same values for every tap.
// After a step it stores those of the first tap, which are complete, and shifts the others up by one tap.

#include "conv/stem/stem.h"

// Cell i reads dy at i + AHEAD - tap, with the weight at tap · stride + its pixel's place in the cell - SHIFT.
constexpr int AHEAD_H = ceil_div(PAD_H, STRIDE_H), SHIFT_H = AHEAD_H * STRIDE_H - PAD_H;
constexpr int AHEAD_W = ceil_div(PAD_W, STRIDE_W), SHIFT_W = AHEAD_W * STRIDE_W - PAD_W;

// A cell has CELL_LINES lines of CELL_RUN values that are contiguous in dx.
constexpr u32 CELL_RUN = STRIDE_W * PIXEL, CELL_LINES = PLANES * STRIDE_H, VALUES = CELL_LINES * CELL_RUN;
constexpr u32 OWNED = ceil_div(VALUES, OWNERS), ACROSS = ceil_div(TAPS_H * OWNED, LANE_COLUMNS);
constexpr u32 WAVE_CELLS = 16 * SPAN, STRIP = WAVES * WAVE_CELLS, STEPS = ceil_div(GROUP_K, DEPTH), CHANNELS = STEPS * DEPTH;
using Sums = WaveTile<In, SPAN, ACROSS, false, false>;

// Fragment f has the pixels line · SPAN + f, so the next horizontal tap needs only one more fragment.
// With channels last, pixels are stored by fragment, which puts a fragment's lines in different banks.
constexpr u32 LOADED = SPAN + TAPS_W - 1, SLOTS = STRIP + ceil_div(TAPS_W - 1, 8) * 8;
constexpr u32 PITCH = Y_LAST ? CHANNELS + 8 : SLOTS | 8, STAGE_SIZE = (Y_LAST ? SLOTS : CHANNELS) * PITCH;
DEVICE u32 stored_at(u32 line, u32 f) { return (f % SPAN * (SLOTS / SPAN) + line + f / SPAN) * PITCH; }

using StageCopy = Table<Y_LAST ? SLOTS : CHANNELS, (Y_LAST ? CHANNELS : SLOTS) / Y_RUN, Y_RUN>;

DEVICE void fill(StageCopy& table, Phase phase, In* stage, const In* dy, u32 strip, u32 row) {
    table.copy(phase, [&](int line, int run, auto copy) {
        int slot = Y_LAST ? line : run * Y_RUN, k = Y_LAST ? run * Y_RUN : line;
        u32 position = strip * STRIP + ORIGIN + slot, image = position / PERIOD_W, column = position % PERIOD_W;
        In* to = stage + (Y_LAST ? stored_at(u32(slot) / SPAN, u32(slot) % SPAN) + k : k * PITCH + slot);
        bool valid = image < BATCH && column < OUT_W && (GROUP_K == CHANNELS || k < GROUP_K);
        copy(to, dy, i64(image) * Y_IMAGE + y_offset(k, row, column), valid);
    });
}

DEVICE void load_pixels(Fragment (&pixels)[LOADED], const In* stage, u32 first_k) {
    if constexpr (Y_LAST) {
        Fragments<In, LOADED, false, false> loaded;
        loaded.load_from([&](u32 line, u32 depth) { return stage + stored_at(wave() * 16 + line % 16, line / 16) + first_k + depth; });
        UNROLL for (u32 f = 0; f < LOADED; f++) pixels[f] = loaded.of[f];
    } else {
        const In* mine = stage + (first_k + 2 * depth_word(0)) * PITCH + (wave() * 16 + lane_line(0)) * SPAN;
        UNROLL for (u32 h = 0; h < LANE_LINES; h++)
            UNROLL for (u32 j = 0; j < LINE_WORDS; j++)
                UNROLL for (u32 first = 0; first < LOADED; first += SPAN) {
                    const In* from = mine + 2 * j * WORD_STEP * PITCH + 8 * h * SPAN + first;
                    Words<In, SPAN> low, high;
                    low.read(from), high.read(from + PITCH);
                    UNROLL for (u32 i = 0; i < lesser<u32>(SPAN, LOADED - first); i++)
                        pixels[first + i][word_index(false, h, j)] = join_halves(low.words[i / 2], high.words[i / 2], i % 2);
                }
    }
}

DEVICE void multiply(Sums& sums, const In* stage, const Fragment* weights) {
    constexpr u32 UNROLLED = STEPS * TAPS_W * SPAN * ACROSS <= 200 ? STEPS : 1;
    _Pragma("unroll UNROLLED") for (u32 step = 0; step < STEPS; step++) {
        Fragment pixels[LOADED];
        load_pixels(pixels, stage, step * DEPTH);
        UNROLL for (u32 tap = 0; tap < TAPS_W; tap++)
            UNROLL for (u32 j = 0; j < ACROSS; j++) {
                Fragment b = load<FRAGMENT_WORDS>(weights[((step * TAPS_W + tap) * ACROSS + j) * WAVE + lane()].at);
                UNROLL for (u32 f = 0; f < SPAN; f++) accumulate(In(), sums.sums[f][j], pixels[f + TAPS_W - 1 - tap], b);
            }
    }
}

// Moves the complete sums to the wave's [line][cell][value], and the others up by a tap.
DEVICE void advance(Sums& sums, In* complete) {
    UNROLL for (u32 f = 0; f < SPAN; f++)
        UNROLL for (u32 h = 0; h < LANE_LINES; h++) {
            auto owned = [&](u32 nth) -> float& { return sums.sums[f][nth / LANE_COLUMNS][sum_index(h, nth % LANE_COLUMNS)]; };
            UNROLL for (u32 nth = 0; nth < OWNED; nth++) {
                u32 value = nth * OWNERS + owner(), cell = lane_line(h) * SPAN + f;
                if (value < VALUES) complete[(value / CELL_RUN * WAVE_CELLS + cell) * CELL_RUN + value % CELL_RUN] = In(owned(nth));
            }
            UNROLL for (u32 nth = 0; nth < TAPS_H * OWNED; nth++) owned(nth) = nth < (TAPS_H - 1) * OWNED ? owned(nth + OWNED) : 0;
        }
}

DEVICE void store_cells(In* dx, const In* complete, u32 strip, u32 cell_row) {
    _Pragma("unroll 4") for (u32 first = 0; first < WAVE_CELLS * CELL_RUN; first += WAVE * X_RUN) {
        u32 i = first + lane() * X_RUN, position = strip * STRIP + ORIGIN + TAPS_W - 1 - AHEAD_W + wave() * WAVE_CELLS + i / CELL_RUN;
        u32 image = position / PERIOD_W, along = position % PERIOD_W * CELL_RUN + i % CELL_RUN;
        if (i >= WAVE_CELLS * CELL_RUN || image >= BATCH || along >= X_ROW) continue;
        In* to = dx + (u64(image) * X_IMAGE + cell_row * (STRIDE_H * X_ROW) + along);
        UNROLL for (u32 line = 0; line < CELL_LINES; line++)
            if (IMAGE_H % STRIDE_H == 0 || cell_row * STRIDE_H + line % STRIDE_H < IMAGE_H)
                store(to + (line / STRIDE_H * IMAGE_H + line % STRIDE_H) * X_ROW, load<X_RUN>(complete + line * WAVE_CELLS * CELL_RUN + i));
    }
}

KERNEL BOUNDS(THREADS, BLOCKS_PER_CU)
finfarm_conv_stem_data(const In* dy, const In* w, In* dx) {
    await_earlier();
    Fragment* weights = (Fragment*)dynamic_shared();
    In* stages = (In*)(weights + STEPS * TAPS_W * ACROSS * WAVE);
    In* complete = stages + SHARED_STAGES * STAGE_SIZE + wave() * (WAVE_CELLS * VALUES);
    stage_weights<STEPS * TAPS_W * ACROSS, true>(weights, w, [](u32 f, u32 column, u32 depth) {
        u32 nth = f % ACROSS * LANE_COLUMNS + rank_of(column), value = nth % OWNED * OWNERS + owner_of(column), line = value / CELL_RUN;
        u32 row = nth / OWNED * STRIDE_H + line % STRIDE_H - SHIFT_H;
        u32 along = f / ACROSS % TAPS_W * CELL_RUN + value % CELL_RUN - SHIFT_W * PIXEL;
        Location location = weight_location(f / (ACROSS * TAPS_W) * DEPTH + depth, line / STRIDE_H, row, along);
        return Location{location.offset, location.valid && value < VALUES};
    });
    // Start a few rows early, because those rows contribute to the block's first cells.
    u32 begin = blockIdx.x * BLOCK_ROWS, start = begin - lesser<u32>(begin, TAPS_H - 1);
    u32 end = lesser<u32>(begin + BLOCK_ROWS, STRIPS * PERIOD_H);
    Sums sums;
    StageCopy stage_copy;
    pipeline(
        end - start,
        [&](Phase phase, u32 i, u32 stage) {
            u32 strip = (start + i) / PERIOD_H, row = (start + i) % PERIOD_H;
            if (row < OUT_H) fill(stage_copy, phase, stages + stage * STAGE_SIZE, dy, strip, row);
        },
        [&](u32 i, u32 stage) {
            u32 strip = (start + i) / PERIOD_H, row = (start + i) % PERIOD_H, cell_row = row - AHEAD_H;
            if (row < OUT_H) multiply(sums, stages + stage * STAGE_SIZE, weights);
            advance(sums, complete);
            wave_sync();
            if (start + i >= begin && cell_row < u32(ceil_div(IMAGE_H, STRIDE_H))) store_cells(dx, complete, strip, cell_row);
        });
}
