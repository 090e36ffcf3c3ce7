// A stem's forward pass on the matrix cores. A block keeps its weights in shared memory and loops over tiles.
//
// The sums' columns are y's contiguous axis: features if it is channels-last, else pixels. They are permuted so that
// a lane holds runs of Y_RUN adjacent elements, which it stores directly from its registers.

#include "conv/epilogue.h"
#include "conv/stem/window.h"

constexpr u32 STEPS = ceil_div(UNITS * PAIR, DEPTH), WAVE_PIXELS = TILE / WAVES, WORD_UNITS = 2 / PAIR;
constexpr u32 PIXEL_FRAGMENTS = WAVE_PIXELS / 16, FEATURE_FRAGMENTS = FEATURES / 16;
constexpr u32 DOWN = Y_LAST ? PIXEL_FRAGMENTS : FEATURE_FRAGMENTS, ACROSS = Y_LAST ? FEATURE_FRAGMENTS : PIXEL_FRAGMENTS;
using Sums = WaveTile<In, DOWN, ACROSS, false, false>;

// The column that is an owner's `nth`, and the pixel or feature that a fragment has in a line.
DEVICE u32 permuted_column(u32 owner, u32 nth) { return (nth / Y_RUN * OWNERS + owner) * Y_RUN + nth % Y_RUN; }
DEVICE u32 line_at(bool is_b, u32 f, u32 line) {
    return is_b ? permuted_column(owner_of(line), f * LANE_COLUMNS + rank_of(line)) : 16 * f + line;
}

DEVICE void multiply(Sums& sums, Tile tile, const In* window, const Fragment* weights, const u32* unit_bytes) {
    const char* pixels[PIXEL_FRAGMENTS][LANE_LINES];
    UNROLL for (u32 f = 0; f < PIXEL_FRAGMENTS; f++)
        UNROLL for (u32 h = 0; h < LANE_LINES; h++)
            pixels[f][h] = (const char*)(window + tile.window_offset<WAVE_PIXELS>(wave(), line_at(!Y_LAST, f, lane_line(h))));
    constexpr u32 UNROLLED = STEPS <= 12 && (LANE_LINES > 1 || WAVE == 64) ? STEPS : LANE_LINES;  // RDNA would spill
    _Pragma("unroll UNROLLED") for (u32 step = 0; step < STEPS; step++) {
        Sums::A a;
        Sums::B b;
        UNROLL for (u32 f = 0; f < PIXEL_FRAGMENTS; f++)
            (Y_LAST ? a.of : b.of)[f] = gather_fragment<!Y_LAST>([&](u32 h, u32 j) {
                auto bytes = load<WORD_UNITS>(unit_bytes + (step * DEPTH / 2 + depth_word(j)) * WORD_UNITS);
                u32 first = load_unit(pixels[f][h] + bytes[0]);
                return PAIR == 2 ? first : join_halves(first, load_unit(pixels[f][h] + bytes[WORD_UNITS - 1]), false);
            });
        UNROLL for (u32 f = 0; f < FEATURE_FRAGMENTS; f++)
            (Y_LAST ? b.of : a.of)[f] = load<FRAGMENT_WORDS>(weights[(step * FEATURE_FRAGMENTS + f) * WAVE + lane()].at);
        sums.add(a, b);
#if !HAS_ASYNC_COPY
        copy_commit();  // LLVM would read the operands of every step first, and spill
#endif
    }
}

// A lane stores RUNS runs in each of its ROWS rows.
constexpr u32 ROWS = DOWN * LANE_LINES, RUNS = ACROSS * LANE_COLUMNS / Y_RUN;

struct Run {
    int feature, pixel;

    DEVICE Run(u32 i, u32 j) {
        int row = line_at(false, i / LANE_LINES, lane_line(i % LANE_LINES)), column = permuted_column(owner(), j * Y_RUN);
        feature = first_feature() + (Y_LAST ? column : row), pixel = int(wave() * WAVE_PIXELS) + (Y_LAST ? row : column);
    }
};

DEVICE void store_tile(In* y, Tile tile, const Sums& sums, const Epilogue& epilogue) {
    using Inputs = Epilogue::Inputs<Y_RUN>;
    const u64 image = u64(tile.image) * Y_IMAGE;
    Inputs inputs[ROWS][RUNS];  // all loaded first, because a load cannot move above a store to y
    UNROLL for (u32 i = 0; i < ROWS; i++)
        UNROLL for (u32 j = 0; j < RUNS; j++) {
            const Run run(i, j);
            const Location location = tile.y_location(run.feature, run.pixel);
            inputs[i][j] = {epilogue.load_bias<Inputs::BIASES>(run.feature),
                            epilogue.load_residual<Y_RUN>(location.valid ? image + location.offset : 0)};
        }
    y += image;
    UNROLL for (u32 i = 0; i < ROWS; i++)
        UNROLL for (u32 j = 0; j < RUNS; j++) {
            Vec<float, Y_RUN> values;
            UNROLL for (u32 nth = j * Y_RUN; nth < (j + 1) * Y_RUN; nth++)
                values[nth % Y_RUN] = sums.sums[i / LANE_LINES][nth / LANE_COLUMNS][sum_index(i % LANE_LINES, nth % LANE_COLUMNS)];
            const Run run(i, j);
            const Location location = tile.y_location(run.feature, run.pixel);
            if (location.valid) store(y + location.offset, narrow<In>(epilogue.apply(values, inputs[i][j])));
        }
}

KERNEL BOUNDS(THREADS, BLOCKS_PER_CU)
finfarm_conv_stem_forward(const In* x, const In* w, In* y EPILOGUE_PARAMETERS) {
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    await_earlier();
    epilogue.prefetch_bias();
    Fragment* weights = (Fragment*)dynamic_shared();
    u32* unit_bytes = (u32*)(weights + STEPS * FEATURE_FRAGMENTS * WAVE);
    In* windows = (In*)(unit_bytes + STEPS * DEPTH / PAIR);
    stage_weights<STEPS * FEATURE_FRAGMENTS, Y_LAST>(weights, w, [](u32 f, u32 line, u32 depth) {
        return term_location(first_feature() + line_at(Y_LAST, f % FEATURE_FRAGMENTS, line), f / FEATURE_FRAGMENTS * DEPTH + depth);
    });
    _Pragma("unroll 1") for (u32 unit = threadIdx.x; unit < STEPS * DEPTH / PAIR; unit += THREADS) unit_bytes[unit] = unit_offset(unit) * sizeof(In);
    WindowCopy window_copy;
    pipeline(
        tile_count(), [&](Phase phase, u32 i, u32 stage) { nth_tile(i).fill(window_copy, phase, windows + stage * WINDOW_SIZE, x); },
        [&](u32 i, u32 stage) {
            Sums sums;
            multiply(sums, nth_tile(i), windows + stage * WINDOW_SIZE, weights, unit_bytes);
            store_tile(y, nth_tile(i), sums, epilogue);
        });
}
