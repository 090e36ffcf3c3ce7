// Forward and backward-data convolution on Hopper: out[pixel, channel] = Σ source[pixel + tap, term] · w.
//
// A is the source's pixels, which TMA loads tap by tap, and B is the filters. Strided backward data is split into
// phases. The pixels of dx that are equal modulo the stride use the same taps, so they are a stride-1 convolution
// of dy with only those taps, and no zeros are multiplied.
#include "hopper/pipeline.h"
#include "hopper/pixel_grid.h"

struct Phase {
    int first_tap, taps, w, h, d;  // its taps in the table, and its first pixel in the output
};
__constant__ const Phase phases[] = {PHASE_TABLE};
__constant__ const Vec<short, 4> taps[] = {TAP_TABLE};  // (w, h, d) in the source, and the tap's number in the filter

constexpr u32 PHASES = sizeof(phases) / sizeof(Phase), CHUNKS_PER_TAP = ceil_div(TERMS, 64);
constexpr u32 TILES_N = ceil_div(CHANNELS, 64 * TILE_N);
constexpr i64 RESULT_PLANE = i64(RESULT_D) * RESULT_H * RESULT_W;

// With WRITE_ZEROS, only the first phase has taps, and it also writes the other phases' zeros, in whole vectors.
DEVICE void put(T* to, Vec<T, VECTOR> values) {
    if constexpr (WRITE_ZEROS) {
        Vec<T, WRITE_ZEROS ? VECTOR * SPACING_W : 1> zeros = {}, spaced = {};
        UNROLL for (int i = 0; i < VECTOR; i++) spaced[i * SPACING_W] = values[i];
        UNROLL for (int row = 0; row < SPACING_D * SPACING_H; row++)
            store(to + (row / SPACING_H * RESULT_H + row % SPACING_H) * RESULT_W, row ? zeros : spaced);
    } else store(to, values);
}

struct Job {
    static constexpr u32 TILES = ceil_div(PIXEL_PANELS, TILE_M) * PHASES * TILES_N;
    u32 first_panel;
    int first_channel, chunks;
    Phase phase;

    // Tiles of the same pixels run concurrently. Phases differ in length, so they rotate over the blocks to balance them.
    DEVICE Job(u32 tile) {
        u32 row = tile / (PHASES * TILES_N), round = row * (PHASES * TILES_N) / gridDim.x;
        phase = phases[(tile / TILES_N + round) % PHASES];
        first_panel = row * TILE_M, first_channel = tile % TILES_N * TILE_N * 64;
        chunks = phase.taps * CHUNKS_PER_TAP;
    }

    DEVICE Vec<short, 4> tap(u32 chunk) const { return taps[phase.first_tap + chunk / CHUNKS_PER_TAP]; }

    DEVICE void load_a(char* to, const OperandA& source, Barrier& barrier, u32 chunk, int panel) const {
        load_window<TERMS>(to, source, barrier, first_panel + panel, chunk % CHUNKS_PER_TAP * 64, tap(chunk));
    }

    // The filters are [k][tap][c]. Forward sums over c, and backward over k.
    DEVICE void load_b(char* to, const TensorMap& map, Barrier& barrier, u32 chunk, int panel) const {
        int term = chunk % CHUNKS_PER_TAP * 64, channel = first_channel + panel * 64;
        load_box(to, map, barrier, B_ALONG_K ? term : channel, tap(chunk)[3], B_ALONG_K ? channel : term);
    }

    // The offset of a grid pixel's channel 0 in the result, or -1 if the pixel lies outside the result.
    DEVICE i64 offset(u32 pixel) const {
        Vec<int, 4> at = coordinates(pixel);
        int w = at[0] * SPACING_W + phase.w, h = at[1] * SPACING_H + phase.h, d = at[2] * SPACING_D + phase.d;
        if (pixel >= PIXELS || w >= RESULT_W || h >= RESULT_H || d >= RESULT_D) return -1;
        return at[3] * RESULT_PLANE * CHANNELS + i64((d * RESULT_H + h) * RESULT_W + w) * (RESULT_LAST ? CHANNELS : 1);
    }

    DEVICE void write(TileWriter& writer, const Operands& operands, const Strip& sums, int strip) const {
        const u32 pixels = first_panel + strip;
        UNROLL for (int which = 0; which < TILE_N; which++) {
            const int channels = first_channel + which * 64;
            const char* panel = writer.fill<!RESULT_LAST>(sums, which);
#if TMA_STORE
            if (PLANAR) writer.store_tma(panel, operands.out, pixels % PANELS_PER_IMAGE * 64, channels, pixels / PANELS_PER_IMAGE);
            else writer.store_tma(panel, operands.out, channels, pixels * 64, 0);
#else
            writer.scatter<VECTOR>(panel, [&](int row, int column, Vec<T, VECTOR> values) {
                i64 at = offset(pixels * 64 + (RESULT_LAST ? row : column));
                int channel = channels + (RESULT_LAST ? column : row);
                if (at >= 0 && channel < CHANNELS) put(operands.out + at + channel * (RESULT_LAST ? 1 : RESULT_PLANE), values);
            });
#endif
        }
    }
};

KERNEL BOUNDS(THREADS, 1)
finfarm_conv_hopper_data(OPERANDS) { run<Job>({a, b, out}); }
