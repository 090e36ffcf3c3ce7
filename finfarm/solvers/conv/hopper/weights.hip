// Backward weights on Hopper: dw[k, (tap, c)] = Σ dy[pixel, k] · x[pixel + tap, c].
//
// One side of the product is dy's channels, and the other has a panel for every 64 channels of x at every tap.
// SWAPPED makes x the A side. The pixels are divided into SPLITS, whose sums go to the workspace as
// [split][k][tap][c], and a second kernel adds those in a fixed order. With one split, TMA may store dw directly.
//
// If whole splits would leave compute units idle, the last split is only TAIL_CHUNKS long, and each of those units
// takes several of its tiles.
//
// A tap's last panel of x starts X_OVERLAP channels early, so that it ends with the channels and TMA adds no zeros.
//
// With TF32, B must be channels-first. So x is always A, and dy is copied to that layout if it has another.
#include "hopper/pipeline.h"
#include "hopper/pixel_grid.h"

constexpr u32 TAPS = FILTER_D * FILTER_H * FILTER_W, PANELS_PER_TAP = ceil_div(CHANNELS, 64);
constexpr u32 X_PANELS = TAPS * PANELS_PER_TAP, DY_PANELS = ceil_div(FILTERS, 64), PITCH = X_PANELS * 64;
constexpr u32 ALL_A = SWAPPED ? X_PANELS : DY_PANELS, ALL_B = SWAPPED ? DY_PANELS : X_PANELS;
constexpr u32 TILES_M = ceil_div(ALL_A, TILE_M), TILES_N = ceil_div(ALL_B, TILE_N);

DEVICE int first_channel(u32 x_panel) {
    return x_panel % PANELS_PER_TAP * 64 - (x_panel % PANELS_PER_TAP == PANELS_PER_TAP - 1 ? X_OVERLAP : 0);
}

struct Job {
    EMPTY_IF_STATIC Sizes sizes;
    u32 split, first_a, first_b, first_chunk;
    int chunks;

    static constexpr int SHORT_STEPS = 4;
    static DEVICE bool is_short(int) { return false; }

    static DEVICE u32 step(Sizes sizes) {
        const u32 whole = (SPLITS - 1) * TILES_M * TILES_N;
        return !TAIL_CHUNKS ? gridDim.x : blockIdx.x < whole ? TILES : gridDim.x - whole;
    }

    DEVICE Job(Sizes sizes, u32 tile) : sizes(sizes) {
        split = tile / (TILES_M * TILES_N), first_a = tile / TILES_N % TILES_M * TILE_M, first_b = tile % TILES_N * TILE_N;
        first_chunk = split * SPLIT_CHUNKS + lesser<u32>(split, LONGER_SPLITS);
        chunks = TAIL_CHUNKS && split == SPLITS - 1 ? TAIL_CHUNKS : SPLIT_CHUNKS + (split < LONGER_SPLITS);
    }

    DEVICE bool has_strip(int) const { return true; }
    DEVICE bool has_a(int panel) const { return ALL_A % TILE_M == 0 || first_a + panel < ALL_A; }
    DEVICE bool has_b(int panel) const { return ALL_B % TILE_N == 0 || first_b + panel < ALL_B; }

    template <bool OF_X, bool CHANNELS_FIRST, class From>
    DEVICE void load(char* to, const From& from, Barrier& barrier, int chunk, u32 panel) const {
        u32 tap = panel / PANELS_PER_TAP % TAPS;
        Vec<short, 4> shift = {short(tap % FILTER_W * DILATION_W), short(tap / FILTER_W % FILTER_H * DILATION_H),
                               short(tap / (FILTER_W * FILTER_H) * DILATION_D)};
        if constexpr (OF_X) load_window<CHANNELS, CHANNELS_FIRST>(sizes, to, from, barrier, first_chunk + chunk, first_channel(panel), shift);
        else load_plain<FILTERS, CHANNELS_FIRST>(sizes, to, from, barrier, first_chunk + chunk, panel * 64);
    }
    DEVICE void load_a(char* to, const OperandA& from, Barrier& barrier, int chunk, int panel) const {
        load<SWAPPED, A_ALONG_K>(to, from, barrier, chunk, first_a + panel);
    }
    DEVICE void load_b(char* to, const OperandB& from, Barrier& barrier, int chunk, int panel) const {
        load<!SWAPPED, B_ALONG_K>(to, from, barrier, chunk, first_b + panel);
    }

    DEVICE void write(TileWriter& writer, const Operands& operands, const Strip& sums, int strip) const {
#if TMA_STORE
        UNROLL for (int which = 0; which < TILE_N; which++) {
            u32 x = SWAPPED ? first_a + strip : first_b + which, dy = SWAPPED ? first_b + which : first_a + strip;
            const char* panel = writer.fill<SWAPPED>(sums, which);
            writer.store_tma([&] { store_box(panel, operands.out, first_channel(x), x / PANELS_PER_TAP, dy * 64); });
        }
#else
        float* partial = (float*)operands.out + i64(split) * FILTERS * PITCH;
        const u32 top = (first_a + strip) * 64 + sum_row(0), left = first_b * 64 + sum_column(0);
        UNROLL for (int i = 0; i < 32 * TILE_N; i += 2) {
            u32 row = top + i / 2 % 2 * 8, column = left + i / 4 * 8;
            if (SWAPPED) {
                UNROLL for (int j = 0; j < 2; j++)
                    if (column + j < FILTERS && row < PITCH) partial[i64(column + j) * PITCH + row] = sums[i + j];
            } else if (row < FILTERS && column < PITCH) store(partial + i64(row) * PITCH + column, Vec<float, 2>{sums[i], sums[i + 1]});
        }
#endif
    }
};

KERNEL BOUNDS(THREADS, 1)
finfarm_conv_hopper_weights(OPERANDS SIZE_PARAMETERS) { run<Job>({a, b, out}, Sizes{SIZE_ARGUMENTS}); }

// THREADS_PER_SUM threads divide the splits of four channels between them, and the first adds the others' sums.
// For channels-first filters, the lanes move to the next tap after each sector, so that their stores are adjacent.
KERNEL BOUNDS(256, 4)
finfarm_conv_hopper_weights_sum(const float* partials, T* dw SIZE_PARAMETERS) {
    [[maybe_unused]] const Sizes sizes{SIZE_ARGUMENTS};
    constexpr u32 QUADS = 256 / THREADS_PER_SUM, PADDED = PANELS_PER_TAP * 64, RUN = RESULT_LAST ? PADDED : 8;
    constexpr i64 SIZE = i64(FILTERS) * PITCH;
    __shared__ Vec<float, 4> parts[256];
    const i64 index = (i64(blockIdx.x) * QUADS + threadIdx.x % QUADS) * 4, k = index / PITCH;
    const u32 along = index % PITCH, tap = along / RUN % TAPS, c = along / (RUN * TAPS) * RUN + along % RUN;
    const i64 first = k * PITCH + tap * PADDED + c + (c >= PADDED - 64 ? X_OVERLAP : 0);
    Vec<float, 4> sum = {};
    auto add = [&](Vec<float, 4> more) { UNROLL for (int i = 0; i < 4; i++) sum[i] += more[i]; };

    await_earlier();
    if (first < SIZE) _Pragma("unroll 8") for (int split = threadIdx.x / QUADS; split < SPLITS; split += THREADS_PER_SUM)
        add(load<4>(partials + split * SIZE + first));
    if (THREADS_PER_SUM > 1) {
        parts[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x >= QUADS) return;
        UNROLL for (int other = 1; other < THREADS_PER_SUM; other++) add(parts[threadIdx.x + other * QUADS]);
    }

    if (first >= SIZE || c >= CHANNELS) return;
    T* to = dw + k * TAPS * CHANNELS + (RESULT_LAST ? tap * CHANNELS + c : c * TAPS + tap);
    if (RESULT_LAST && CHANNELS % 4 == 0) store(to, narrow<T>(sum));
    else UNROLL for (int i = 0; i < 4; i++) if (c + i < CHANNELS) to[i * (RESULT_LAST ? 1 : TAPS)] = T(sum[i]);
}
