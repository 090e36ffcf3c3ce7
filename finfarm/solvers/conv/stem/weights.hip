// A stem's backward weights on the matrix cores. The rows are dy's channels, the columns the terms, and the depth
// the pixels. A wave group is TERM_WAVES waves that divide the terms, and each group takes a share of a tile's pixels.
// The groups' sums are added in a fixed order, and a second kernel adds the blocks' sums.

#include "conv/stem/window.h"
#include "conv/partial_sums.h"

constexpr u32 WAVE_GROUPS = WAVES / TERM_WAVES, WAVE_TERMS = 16 * TERM_FRAGMENTS, TERMS = TERM_WAVES * WAVE_TERMS;
constexpr u32 LANE_UNITS = TERM_FRAGMENTS * LANE_LINES / PAIR, LINE_LANES = 16 / LANE_LINES;
using Sums = WaveTile<In, FEATURES / 16, TERM_FRAGMENTS, Y_LAST, false>;

// dy's tile has the tensor's order, with a chunk between lines to move each to other banks.
constexpr u32 DY_LINES = Y_LAST ? TILE : FEATURES, DY_LINE = Y_LAST ? FEATURES : TILE, DY_PITCH = DY_LINE + 8;
constexpr u32 STAGE_SIZE = WINDOW_SIZE + DY_LINES * DY_PITCH;

DEVICE u32 wave_group() { return wave() / TERM_WAVES; }

// The term that a fragment has in a line. The terms of a unit go to lines of the same lane.
DEVICE u32 term_at(u32 f, u32 line) {
    u32 nth = f * LANE_LINES + line / LINE_LANES;
    return wave() % TERM_WAVES * WAVE_TERMS + (nth / PAIR * LINE_LANES + line % LINE_LANES) * PAIR + nth % PAIR;
}

using DyCopy = Table<DY_LINES, DY_LINE / Y_RUN, Y_RUN>;

DEVICE void fill_dy(DyCopy& table, Phase phase, In* to, const In* dy, Tile tile) {
    dy += u64(tile.image) * Y_IMAGE;
    table.copy(phase, [&](int line, int run, auto copy) {
        Location location = tile.y_location(first_feature() + (Y_LAST ? run * Y_RUN : line), Y_LAST ? line : run * Y_RUN);
        copy(to + line * DY_PITCH + run * Y_RUN, dy, location.offset, location.valid);
    });
}

// The bytes from a pixel of the window to each of this lane's units.
DEVICE void find_units(u32* bytes) {
    UNROLL for (u32 nth = 0; nth < LANE_UNITS * PAIR; nth += PAIR)
        bytes[nth / PAIR] = unit_offset(term_at(nth / LANE_LINES, lane_line(nth % LANE_LINES)) / PAIR) * sizeof(In);
}

DEVICE void multiply(Sums& sums, Tile tile, const In* window, const In* dy, const u32* unit_bytes) {
    constexpr u32 SHARE = TILE / WAVE_GROUPS, UNROLLED = SHARE / DEPTH * FEATURES / 16 * TERM_FRAGMENTS <= 200 ? SHARE / DEPTH : 2;
    _Pragma("unroll UNROLLED") for (u32 pixels = 0; pixels < SHARE; pixels += DEPTH) {
        u32 first = wave_group() * SHARE + pixels;
        Sums::A a;
        Sums::B b;
        a.load_from([&](u32 line, u32 depth) { return dy + (Y_LAST ? (first + depth) * DY_PITCH + line : line * DY_PITCH + first + depth); });
        UNROLL for (u32 j = 0; j < LINE_WORDS; j++) {
            // A word is two pixels. Bands are a multiple of 8 wide, so four words lie in one row.
            u32 word = depth_word(j);
            const char* pixel = (const char*)(window + tile.window_offset<SHARE>(wave_group(), pixels + word / 4 * 8) + word % 4 * (2 * STRIDE_W * PIXEL));
            UNROLL for (u32 unit = 0; unit < LANE_UNITS; unit++) {
                u32 nth = unit * PAIR;
                const char* at = pixel + unit_bytes[unit];
                u32 left = load_unit(at), right = load_unit(at + STRIDE_W * PIXEL * sizeof(In));
                UNROLL for (u32 i = nth; i < nth + PAIR; i++)
                    b.of[i / LANE_LINES][word_index(true, i % LANE_LINES, j)] = join_halves(left, right, i > nth);
            }
        }
        sums.add(a, b);
    }
}

// The sums of all wave groups, as [feature][term]. The pitch spreads neighbouring rows over the banks.
DEVICE void store_sums(float* partial, const Sums& sums) {
    constexpr u32 SUMS_PITCH = TERMS + 4;
    float* totals = (float*)dynamic_shared();
    _Pragma("unroll 1") for (u32 group = 0; group < WAVE_GROUPS; group++) {
        __syncthreads();
        if (group == wave_group())
            sums.each_run([&](u32 row, u32 column, const Vec<float, Sums::RUN>& values) {
                UNROLL for (u32 i = 0; i < Sums::RUN; i++) {
                    float& total = totals[row * SUMS_PITCH + term_at(column / 16, column % 16 + i)];
                    total = group ? total + values[i] : values[i];
                }
            });
    }
    __syncthreads();
    for (u32 i = 4 * threadIdx.x; i < FEATURES * TERMS; i += 4 * THREADS) store(partial + i, load<4>(totals + i / TERMS * SUMS_PITCH + i % TERMS));
}

KERNEL BOUNDS(THREADS, BLOCKS_PER_CU)
finfarm_conv_stem_weights(const In* x, const In* dy, float* partials) {
    await_earlier();
    In* stages = (In*)dynamic_shared();
    Sums sums;
    u32 unit_bytes[LANE_UNITS];
    find_units(unit_bytes);
    WindowCopy window_copy;
    DyCopy dy_copy;
    pipeline(
        tile_count(),
        [&](Phase phase, u32 i, u32 stage) {
            nth_tile(i).fill(window_copy, phase, stages + stage * STAGE_SIZE, x);
            fill_dy(dy_copy, phase, stages + stage * STAGE_SIZE + WINDOW_SIZE, dy, nth_tile(i));
        },
        [&](u32 i, u32 stage) {
            const In* window = stages + stage * STAGE_SIZE;
            multiply(sums, nth_tile(i), window, window + WINDOW_SIZE, unit_bytes);
        });
    store_sums(partials + (u64(first_feature() / FEATURES) * SPLITS + split()) * (FEATURES * TERMS), sums);
}

KERNEL BOUNDS(REDUCE_THREADS, 1)
finfarm_conv_stem_weights_sum(In* dw, const float* partials) {
    await_earlier();
    add_partial_sums<FEATURES * TERMS>(partials, [&](u32 piece, u32 at, const Vec<float, 4>& total) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            Location location = term_location(piece * FEATURES + at / TERMS, at % TERMS + i);
            if (location.valid) dw[location.offset] = In(total[i]);
        }
    });
}
