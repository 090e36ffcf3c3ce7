// The split-K reduction: adds partial sums, stored as [piece][split][SIZE], in a fixed order.

constexpr u32 REDUCE_THREADS = 256;

// Four adjacent elements, added over every STEP-th split from `first` on.
template <u32 SIZE, u32 STEP, class Sum>
DEVICE Vec<Sum, 4> add_splits(const Sum* partials, u32 piece, u32 at, u32 first) {
    Vec<Sum, 4> total = {};
    _Pragma("unroll 8") for (u32 split = first; split < SPLITS; split += STEP) {
        Vec<Sum, 4> part = load<4>(partials + (u64(piece) * SPLITS + split) * SIZE + at);
        UNROLL for (int i = 0; i < 4; i++) total[i] += part[i];
    }
    return total;
}

// The body of a reduction kernel. It calls put(piece, at, total) for each four sums. THREADS_PER_SUM threads divide
// the splits between them, which fills the chip when there are few sums.
template <u32 SIZE, class Sum, class Put> DEVICE void add_partial_sums(const Sum* partials, Put put) {
    constexpr u32 LANES = REDUCE_THREADS / THREADS_PER_SUM, BLOCKS = ceil_div(SIZE, 4 * LANES);
    u32 piece = blockIdx.x / BLOCKS, at = (blockIdx.x % BLOCKS * LANES + threadIdx.x % LANES) * 4;
    Vec<Sum, 4> total = add_splits<SIZE, THREADS_PER_SUM>(partials, piece, lesser(at, SIZE - 4), threadIdx.x / LANES);
    if constexpr (THREADS_PER_SUM > 1) {
        __shared__ Vec<Sum, 4> slices[REDUCE_THREADS];
        store(slices[threadIdx.x].at, total);
        __syncthreads();
        if (threadIdx.x >= LANES) return;
        UNROLL for (int slice = 1; slice < THREADS_PER_SUM; slice++)
            UNROLL for (int i = 0; i < 4; i++) total[i] += slices[slice * LANES + threadIdx.x][i];
    }
    if (at < SIZE) put(piece, at, total);
}
