// Copy one or two tensors into channels-last order, with the channels padded by zeros to whole 16-byte vectors.
//
// A thread loads a run of pixels from each of a vector's channels, and stores the run pixel by pixel: the
// transposition happens in its registers. LANES adjacent lanes take adjacent channel vectors, and the other lanes
// take adjacent runs, so that loads and stores both cover whole sectors.
//
// If the planes are not whole runs, a run may start at any address. The thread then loads the two aligned vectors that
// it lies in. It never loads a vector that has no element of the tensor.

#include "shifted.h"
#include "sizes.h"

#ifndef SECOND
#define SECOND_SOURCE
#endif

using T = ELEMENT;
constexpr int PACK = 16 / sizeof(T);

// The pixels to copy, (n, d, h, w), and the source's strides in elements. `pixels` and `padded_plane` count as if each
// image were whole runs.
struct Source {
    i64 pixels;
    Divisor padded_plane;
    int d, h;
    Divisor w;
    i64 n_stride, c_stride, d_stride, h_stride, w_stride;
};

// The copy is [pixel][PADDED].
template <bool IS_FIRST, int RUN, bool ALIGNED, int LANES, int CHANNELS, int PADDED> struct Copy {
    static constexpr int CHANNEL_VECTORS = lesser(PADDED / PACK, 8);  // channel vectors per block; LANES divides it
    static constexpr int RUNS = THREADS / CHANNEL_VECTORS, COLUMNS = ceil_div(PADDED, CHANNEL_VECTORS * PACK);

    static DEVICE void run(Sizes sizes, u32 block, const T* from, T* to) {
        SIZED Source s = IS_FIRST ? Source{FIRST_SOURCE} : Source{SECOND_SOURCE};
        int vector = threadIdx.x / (LANES * RUNS) * LANES + threadIdx.x % LANES;
        int channel = (block % COLUMNS * CHANNEL_VECTORS + vector) * PACK;
        u32 pixel = (block / COLUMNS * RUNS + threadIdx.x / LANES % RUNS) * RUN;
        if (vector >= CHANNEL_VECTORS || channel >= PADDED || pixel >= s.pixels) return;

        // Without ALIGNED, `w` is the only axis.
        const u32 image = pixel / s.padded_plane, along = pixel % s.padded_plane;
        const int count = ALIGNED ? RUN : lesser<int>(RUN, s.w - along);
        from += image * s.n_stride + channel * s.c_stride;
        if constexpr (ALIGNED) from += pixel / (s.h * s.w) % s.d * s.d_stride + pixel / s.w % s.h * s.h_stride + pixel % s.w * s.w_stride;
        else from += along, pixel = image * s.w + along;

        Vec<T, RUN> runs[PACK] = {};
        if constexpr (ALIGNED) {
            UNROLL for (int c = 0; c < PACK; c++)
                if (CHANNELS == PADDED || channel + c < CHANNELS) runs[c] = load<RUN>(from + c * s.c_stride);
        } else {
            Vec<T, RUN> next[PACK] = {};
            auto misalignment = [&](int c) { return (u32(u64(from)) / sizeof(T) + c * u32(s.c_stride)) % RUN; };
            UNROLL for (int c = 0; c < PACK; c++) {
                const T* aligned = from + c * s.c_stride - misalignment(c);
                const bool valid = CHANNELS == PADDED || channel + c < CHANNELS;
                if (valid) runs[c] = load<RUN>(aligned);
                if (valid && misalignment(c) + count > RUN) next[c] = load<RUN>(aligned + RUN);
            }
            UNROLL for (int c = 0; c < PACK; c++) runs[c] = shifted(runs[c], next[c], misalignment(c));
        }
        UNROLL for (int i = 0; i < RUN; i++) {
            Vec<T, PACK> channels;
            UNROLL for (int c = 0; c < PACK; c++) channels[c] = runs[c][i];
            if (i < count) store(to + i64(pixel + i) * PADDED + channel, channels);
        }
    }
};

// Blocks run in reverse order, so the start of the first tensor's copy is still cached when the next kernel reads it.
KERNEL BOUNDS(THREADS, 4)
finfarm_conv_to_channels_last(const T* first, T* first_copy, const T* second, T* second_copy SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    await_earlier();
    u32 block = gridDim.x - 1 - blockIdx.x;
    if (block < FIRST_BLOCKS) Copy<true, FIRST>::run(sizes, block, first, first_copy);
#ifdef SECOND
    else Copy<false, SECOND>::run(sizes, block - FIRST_BLOCKS, second, second_copy);
#endif
}
