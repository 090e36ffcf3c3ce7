// Copy one or two tensors into channels-last order, with the channels padded by zeros to whole 16-byte vectors or more.
//
// A thread loads a run of pixels from each of a vector's channels, and stores the run pixel by pixel: the
// transposition happens in its registers. LANES adjacent lanes take adjacent channel vectors, and the other lanes
// take adjacent runs, so that loads and stores both cover whole sectors.
//
// If the planes are not whole runs, a run may start at any address. The thread then loads the two aligned vectors that
// it lies in. It never loads a vector that has no element of the tensor.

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

// The COUNT elements that start `by` elements into two adjacent vectors, where by < COUNT. Two aligned loads and this
// replace a vector load that would be misaligned. Registers cannot be indexed, so it shifts by each bit of `by` in turn.
template <class V, int COUNT> DEVICE Vec<V, COUNT> shifted(const Vec<V, COUNT>& low, const Vec<V, COUNT>& high, u32 by) {
    constexpr int WORDS = sizeof(low) / 4;
    const u32 bytes = by * sizeof(V);
    const auto first = bit_cast<Vec<u32, WORDS>>(low), second = bit_cast<Vec<u32, WORDS>>(high);
    u32 words[2 * WORDS];
    UNROLL for (int i = 0; i < WORDS; i++) words[i] = first[i], words[WORDS + i] = second[i];
    UNROLL for (int step = WORDS / 2; step; step /= 2)
        UNROLL for (int i = 0; i < WORDS + step; i++) {
            const u32 kept = words[i], moved = words[i + step];  // as values, or clang selects between their addresses
            words[i] = bytes / 4 & step ? moved : kept;
        }
    Vec<u32, WORDS> result;
    UNROLL for (int i = 0; i < WORDS; i++) result[i] = (u64(words[i + 1]) << 32 | words[i]) >> bytes % 4 * 8;
    return bit_cast<Vec<V, COUNT>>(result);
}

// What a load takes: a run of pixels that is aligned, one that may not be, or a vector of one pixel's channels.
enum Reading { ALIGNED_RUNS, UNALIGNED_RUNS, WHOLE_VECTORS };

// The copy is [pixel][PADDED].
template <bool IS_FIRST, int RUN, Reading READING, int LANES, int CHANNELS, int PADDED> struct Copy {
    static constexpr bool ALIGNED = READING != UNALIGNED_RUNS;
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
        if constexpr (READING == WHOLE_VECTORS) {
            return store(to + i64(pixel) * PADDED + channel, channel < CHANNELS ? load<PACK>(from) : Vec<T, PACK>{});
        } else if constexpr (ALIGNED) {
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
