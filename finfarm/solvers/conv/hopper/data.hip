// Forward and backward-data convolution on Hopper: out[pixel, channel] = Σ source[pixel + tap, term] · w.
//
// A is pixels of the source, gathered tap by tap by TMA, and B is the filters. Backward data with a stride falls
// into phases: the pixels of dx that are equal modulo the stride are reached by the same taps, and form a plain
// convolution of dy with just those, so no work is spent on zeros.
#include "hopper/pipeline.h"
#include "hopper/lattice.h"

struct Phase {
    int first_tap, taps, w, h, d;  // its taps in the table, and its first pixel in the output
};
__constant__ const Phase phases[] = {PHASE_TABLE};
__constant__ const Vec<short, 4> taps[] = {TAP_TABLE};  // (w, h, d) in the source, and the tap's number in the filter

constexpr u32 PHASES = sizeof(phases) / sizeof(Phase), CHUNKS_PER_TAP = ceil_div(TERMS, 64);
constexpr u32 TILES_N = ceil_div(CHANNELS, 64 * TILE_N);
constexpr i64 RESULT_PLANE = i64(RESULT_D) * RESULT_H * RESULT_W;

// With SPREAD, only the first phase has any taps, and it writes the others' zeros too, in whole vectors.
DEVICE void put(T* to, Vec<T, VECTOR> values) {
    if constexpr (SPREAD) {
        Vec<T, SPREAD ? VECTOR * SPACING_W : 1> zeros = {}, spaced = {};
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

    // Tiles of the same pixels run side by side. Phases differ in length, so they rotate from round to round.
    DEVICE Job(u32 tile) {
        u32 row = tile / (PHASES * TILES_N), round = row * (PHASES * TILES_N) / gridDim.x;
        phase = phases[(tile / TILES_N + round) % PHASES];
        first_panel = row * TILE_M, first_channel = tile % TILES_N * TILE_N * 64;
        chunks = phase.taps * CHUNKS_PER_TAP;
    }

    DEVICE Vec<short, 4> tap(u32 chunk) const { return taps[phase.first_tap + chunk / CHUNKS_PER_TAP]; }

    DEVICE void load_a(char* to, const PlaceA& source, Barrier& landed, u32 chunk, int panel) const {
        load_window<TERMS>(to, source, landed, first_panel + panel, chunk % CHUNKS_PER_TAP * 64, tap(chunk));
    }

    // The filters are [k][tap][c]. Forward sums over c, and backward over k.
    DEVICE void load_b(char* to, const TensorMap& map, Barrier& landed, u32 chunk, int panel) const {
        int term = chunk % CHUNKS_PER_TAP * 64, channel = first_channel + panel * 64;
        load_box(to, map, landed, B_ALONG_K ? term : channel, tap(chunk)[3], B_ALONG_K ? channel : term);
    }

    // Where a pixel of the lattice has its channel 0 in the result, or -1 if it has no place there.
    DEVICE i64 offset(u32 pixel) const {
        Vec<int, 4> at = coordinates(pixel);
        int w = at[0] * SPACING_W + phase.w, h = at[1] * SPACING_H + phase.h, d = at[2] * SPACING_D + phase.d;
        if (pixel >= PIXELS || w >= RESULT_W || h >= RESULT_H || d >= RESULT_D) return -1;
        return at[3] * RESULT_PLANE * CHANNELS + i64((d * RESULT_H + h) * RESULT_W + w) * (RESULT_LAST ? CHANNELS : 1);
    }

    DEVICE void write(Outbox& outbox, const Places& places, const Strip& sums, int strip) const {
        const u32 pixels = first_panel + strip;
        UNROLL for (int which = 0; which < TILE_N; which++) {
            const int channels = first_channel + which * 64;
            const char* panel = outbox.fill<!RESULT_LAST>(sums, which);
#if SENT
            if (PLANAR) outbox.send(panel, places.out, pixels % PANELS_PER_IMAGE * 64, channels, pixels / PANELS_PER_IMAGE);
            else outbox.send(panel, places.out, channels, pixels * 64, 0);
#else
            outbox.scatter<VECTOR>(panel, [&](int row, int column, Vec<T, VECTOR> values) {
                i64 at = offset(pixels * 64 + (RESULT_LAST ? row : column));
                int channel = channels + (RESULT_LAST ? column : row);
                if (at >= 0 && channel < CHANNELS) put(places.out + at + channel * (RESULT_LAST ? 1 : RESULT_PLANE), values);
            });
#endif
        }
    }
};

KERNEL BOUNDS(THREADS, 1)
finfarm_conv_hopper_data(PLACES) { run<Job>({a, b, out}); }
