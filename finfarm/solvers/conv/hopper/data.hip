// Forward and backward-data convolution on Hopper: out[pixel, channel] = Σ source[pixel + tap, term] · w.
//
// A is the source's pixels, which TMA loads tap by tap, and B is the filters. Strided backward data is split into
// phases. The pixels of dx that are equal modulo the stride use the same taps, so they are a stride-1 convolution
// of dy with only those taps, and no zeros are multiplied.
//
// With ROW_TAPS > 1, the taps of a filter's row share one load of the source. The grid's rows then include the
// padding, so that the next tap is always TAP_SHIFT grid pixels on. The sums of those extra pixels are not stored.
//
// With FULL_ROWS > 0, the rows of tiles after those have only LAST_HEIGHT panels, so more blocks share the last round.
//
// With SPLITS > 1, that many tiles divide the terms, and write unrounded sums to the workspace as [split][result].
#include "hopper/pipeline.h"
#include "conv/epilogue.h"
#include "hopper/pixel_grid.h"

struct Phase {
    int first_tap, taps, w, h, d;  // its taps in the table, and its first pixel in the output
};
__constant__ const Phase phases[] = {PHASE_TABLE};
__constant__ const Vec<short, 4> taps[] = {TAP_TABLE};  // (w, h, d) in the source, and the tap's number in the filter

constexpr u32 PHASES = sizeof(phases) / sizeof(Phase), CHUNKS_PER_TAP = ceil_div(TERMS, LINE);
constexpr u32 TILES_N = ceil_div(CHANNELS, 64 * TILE_N);
#define CHANNEL_STRIDE i64(RESULT_LAST ? 1 : RESULT_PLANE)

// With WRITE_ZEROS, only the first phase has taps, and it also writes the other phases' zeros, in whole vectors.
template <int COUNT> DEVICE void put(Sizes sizes, T* to, Vec<T, COUNT> values) {
    if constexpr (WRITE_ZEROS) {
        Vec<T, COUNT * SPACING_W> zeros = {}, spaced = {};
        UNROLL for (int i = 0; i < COUNT; i++) spaced[i * SPACING_W] = values[i];
        UNROLL for (int row = 0; row < SPACING_D * SPACING_H; row++)
            store(to + (row / SPACING_H * RESULT_H + row % SPACING_H) * RESULT_W, row ? zeros : spaced);
    } else store(to, values);
}

template <class V> DEVICE Vec<V, 2> shuffle_pair(const Vec<V, 2>& pair, int lane) {
    if constexpr (sizeof(V) == 2) return shuffle(pair, lane);
    else return {shuffle(pair[0], lane), shuffle(pair[1], lane)};
}

struct Job {
    static constexpr int SHORT_STEPS = ceil_div((TERMS - 1) % LINE + 1, LINE / 4);
    EMPTY_IF_STATIC Sizes sizes;
    const Epilogue& epilogue;
    const TensorMap* residual_map;
    u32 first_panel, split = 0, first_chunk = 0;
    int first_channel, chunks;
    bool is_low;
    Phase phase;
    Vec<Epilogue::Element, 2> bias[TILE_N];  // loaded before the products start: lane l has channels 2l and 2l + 1 of each 64
    Vec<float, 2> scale[TILE_N];             // likewise

    static DEVICE u32 step(Sizes) { return gridDim.x; }

    // Tiles of the same pixels run concurrently. Phases differ in length, so they rotate over the blocks to balance them.
    DEVICE Job(Sizes sizes, u32 tile, const Epilogue& epilogue, const TensorMap* residual_map)
        : sizes(sizes), epilogue(epilogue), residual_map(residual_map) {
        if (SPLITS > 1) split = tile / SPLIT_TILES, tile = tile % SPLIT_TILES;
        u32 row = tile / (PHASES * TILES_N), round = row * (PHASES * TILES_N) / gridDim.x;
        phase = phases[(tile / TILES_N + round) % PHASES];
        is_low = FULL_ROWS && row >= FULL_ROWS;
        first_panel = is_low ? FULL_ROWS * HEIGHT + (row - FULL_ROWS) * LAST_HEIGHT : row * HEIGHT;
        first_channel = tile % TILES_N * TILE_N * 64;
        chunks = phase.taps * CHUNKS_PER_TAP;
        if (SPLITS > 1) first_chunk = split * chunks / SPLITS, chunks = (split + 1) * chunks / SPLITS - first_chunk;
        UNROLL for (int i = 0; i < 2 * TILE_N; i++) {
            const auto loaded = epilogue.load_bias<1>(first_channel + i / 2 * 64 + threadIdx.x % 32 * 2 + i % 2);
            scale[i / 2][i % 2] = loaded.scale[0], bias[i / 2][i % 2] = loaded.bias[0];
        }
    }

    // The chunks are in the order [tap / ROW_TAPS][term / LINE][tap % ROW_TAPS].
    DEVICE Vec<short, 4> tap(u32 chunk) const {
        return taps[phase.first_tap + (first_chunk + chunk) / (CHUNKS_PER_TAP * ROW_TAPS) * ROW_TAPS + chunk % ROW_TAPS];
    }
    DEVICE int first_term(u32 chunk) const { return (first_chunk + chunk) / ROW_TAPS % CHUNKS_PER_TAP * LINE; }
    DEVICE bool is_short(u32 chunk) const { return SHORT_STEPS < 4 && first_term(chunk) + LINE > TERMS; }

    DEVICE bool has_strip(int strip) const { return !is_low || strip < LAST_HEIGHT; }

    // With ROW_TAPS, the last row's padding may lie in the panel behind the last.
    DEVICE bool has_a(int panel) const {
        if (!has_strip(panel - (ROW_TAPS > 1))) return false;
        const bool whole_tiles = !DYNAMIC && !FULL_ROWS && PIXEL_PANELS % TILE_M == 0;
        return whole_tiles || !panel || first_panel + panel < PIXEL_PANELS + (ROW_TAPS > 1);
    }
    DEVICE bool has_b(int panel) const { return CHANNELS % (64 * TILE_N) == 0 || first_channel + panel * B_ROWS < CHANNELS; }

    DEVICE void load_a(char* to, const OperandA& source, Barrier& barrier, u32 chunk, int panel) const {
        load_window<TERMS, !A_ALONG_K>(sizes, to, source, barrier, first_panel + panel, first_term(chunk), tap(chunk));
    }

    // The filters are [channel][tap][term] if B_ALONG_K, else [term][tap][channel].
    DEVICE void load_b(char* to, const TensorMap& map, Barrier& barrier, u32 chunk, int panel) const {
        int term = first_term(chunk), channel = first_channel + panel * B_ROWS;
        load_box(to, map, barrier, B_ALONG_K ? term : channel, tap(chunk)[3], B_ALONG_K ? channel : term);
    }

#if EPILOGUE_ADD
    DEVICE void load_residual(char* to, Barrier& barrier, int strip, int which) const {
        load_plain<CHANNELS, RESIDUAL_TRANSPOSED>(sizes, to, *residual_map, barrier, first_panel + strip, first_channel + which * LINE);
    }
#endif

    // The offset of a grid pixel's channel 0 in the result, or -1 if the pixel lies outside the result.
    DEVICE i64 offset(u32 pixel) const {
        Vec<int, 4> at = coordinates(sizes, pixel);
        int w = at[0] * SPACING_W + phase.w, h = at[1] * SPACING_H + phase.h, d = at[2] * SPACING_D + phase.d;
        if (pixel >= PIXELS || w >= RESULT_W || h >= RESULT_H || d >= RESULT_D) return -1;
        return at[3] * i64(RESULT_PLANE) * CHANNELS + i64((d * RESULT_H + h) * RESULT_W + w) * (RESULT_LAST ? CHANNELS : 1);
    }

    template <int COUNT> DEVICE void apply_scale(Strip (&sums)[COUNT]) const {
        UNROLL for (int first = 0; first < TILE_COLUMNS / 2; first += 4) {
            const auto pair = shuffle_pair(scale[first / 32], sum_column(first % 32) / 2);
            UNROLL for (auto& strip : sums) UNROLL for (int i = first; i < first + 4; i++) strip[i] *= pair[i % 2];
        }
    }

    // The bias and the activation, for one panel of a strip. The pipeline has already applied the scale and added the residual.
    DEVICE void finish(Strip& sums, int which) const {
        UNROLL for (int first = which * PANEL_SUMS; first < (which + 1) * PANEL_SUMS; first += 4) {
            const auto pair = EPILOGUE_BIAS ? shuffle_pair(bias[first / 32], sum_column(first % 32) / 2) : bias[0];
            UNROLL for (int i = first; i < first + 4; i++)
                sums[i] = activate(EPILOGUE_BIAS ? sums[i] + pair[i % 2] : sums[i], epilogue.negative_slope);
        }
    }

#if SPLITS > 1
    DEVICE void write(TileWriter&, const Operands& operands, const Strip& sums, int strip) const {
        constexpr int RUN = RESULT_LAST && CHANNELS % 2 == 0 ? 2 : 1;
        float* partial = (float*)operands.out + split * i64(RESULT_SIZE);
        auto row = [&](int i) { return offset(pixel_at(sizes, first_panel + strip, sum_row(i))); };
        const i64 rows[2] = {row(0), row(2)};
        UNROLL for (int i = 0; i < TILE_COLUMNS / 2; i += RUN) {
            const int channel = first_channel + sum_column(i);
            Vec<float, RUN> values;
            UNROLL for (int j = 0; j < RUN; j++) values[j] = sums[i + j];
            if (rows[i / 2 % 2] >= 0 && channel < CHANNELS) store(partial + rows[i / 2 % 2] + channel * CHANNEL_STRIDE, values);
        }
    }
#else
    DEVICE void write(TileWriter& writer, const Operands& operands, Strip& sums, int strip) const {
        const u32 pixels = first_panel + strip;
        UNROLL for (int which = 0; which < STRIP_PANELS; which++) {
            const int channels = first_channel + which * LINE;
            if (FUSED) finish(sums, which);
            const char* panel = writer.fill<!RESULT_LAST>(sums, which);
#if TMA_STORE
            writer.store_tma([&] {
                for_each_box<!RESULT_LAST>(sizes, pixels, channels, [&](int at, int x, int y, int z) {
                    store_box(panel + at, operands.out, x, y, z);
                });
            });
#else
            auto store_at = [&](int row, int column, auto values) {
                i64 at = offset(pixel_at(sizes, pixels, row));
                int channel = channels + column;
                if (at >= 0 && channel < CHANNELS) put(sizes, operands.out + at + channel * CHANNEL_STRIDE, values);
            };
            if (DYNAMIC && !MISALIGNMENT) writer.scatter<DYNAMIC ? VECTOR_ELEMENTS : VECTOR, !RESULT_LAST>(panel, store_at);
            else writer.scatter<VECTOR, !RESULT_LAST>(panel, store_at);
#endif
        }
    }
#endif
};

#if EPILOGUE_ADD
#define RESIDUAL_PARAMETER , const __grid_constant__ TensorMap residual_map
#define RESIDUAL_ARGUMENT &residual_map
#else
#define RESIDUAL_PARAMETER
#define RESIDUAL_ARGUMENT nullptr
#endif

KERNEL BOUNDS(THREADS, 1)
finfarm_conv_hopper_data(OPERANDS EPILOGUE_PARAMETERS RESIDUAL_PARAMETER SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    run<Job>({a, b, out}, sizes, Epilogue{EPILOGUE_ARGUMENTS}, RESIDUAL_ARGUMENT);
}
