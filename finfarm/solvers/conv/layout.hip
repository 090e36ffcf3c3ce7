// Copy one or two tensors into channels-last order, with the channels padded by zeros to whole 16-byte vectors.
//
// A thread loads a run of pixels from each of a vector's channels, and stores the run pixel by pixel: the
// transposition happens in its registers. LANES adjacent lanes take adjacent channel vectors, and the other lanes
// take adjacent runs, so that loads and stores both cover whole sectors.

using T = ELEMENT;
constexpr int PACK = 16 / sizeof(T);

// The source has these strides, in elements. The copy is [pixel of (n, D, H, W)][PADDED].
template <int RUN, int LANES, i64 PIXELS, int CHANNELS, int PADDED, int D, int H, int W, i64 N_STRIDE, i64 C_STRIDE,
          i64 D_STRIDE, i64 H_STRIDE, i64 W_STRIDE>
struct Copy {
    static constexpr int CHANNEL_VECTORS = lesser(PADDED / PACK, 8);  // channel vectors per block; LANES divides it
    static constexpr int RUNS = THREADS / CHANNEL_VECTORS, COLUMNS = ceil_div(PADDED, CHANNEL_VECTORS * PACK);
    static constexpr u32 BLOCKS = ceil_div(PIXELS, RUNS * RUN) * COLUMNS;

    static DEVICE void run(u32 block, const T* from, T* to) {
        int vector = threadIdx.x / (LANES * RUNS) * LANES + threadIdx.x % LANES;
        int channel = (block % COLUMNS * CHANNEL_VECTORS + vector) * PACK;
        u32 pixel = (block / COLUMNS * RUNS + threadIdx.x / LANES % RUNS) * RUN;
        if (vector >= CHANNEL_VECTORS || channel >= PADDED || pixel >= PIXELS) return;

        from += pixel / (D * H * W) * N_STRIDE + pixel / (H * W) % D * D_STRIDE + pixel / W % H * H_STRIDE +
                pixel % W * W_STRIDE + channel * C_STRIDE;
        Vec<T, RUN> runs[PACK] = {};
        UNROLL for (int c = 0; c < PACK; c++)
            if (CHANNELS == PADDED || channel + c < CHANNELS) runs[c] = load<RUN>(from + c * C_STRIDE);
        UNROLL for (int i = 0; i < RUN; i++) {
            Vec<T, PACK> channels;
            UNROLL for (int c = 0; c < PACK; c++) channels[c] = runs[c][i];
            store(to + i64(pixel + i) * PADDED + channel, channels);
        }
    }
};

// Blocks run in reverse order, so the start of the first tensor's copy is still cached when the next kernel reads it.
KERNEL BOUNDS(THREADS, 4)
finfarm_conv_to_channels_last(const T* first, T* first_copy, const T* second, T* second_copy) {
    await_earlier();
    u32 block = gridDim.x - 1 - blockIdx.x;
    if (block < Copy<FIRST>::BLOCKS) Copy<FIRST>::run(block, first, first_copy);
#ifdef SECOND
    else Copy<SECOND>::run(block - Copy<FIRST>::BLOCKS, second, second_copy);
#endif
}
