// Sums over a block's threads, each in a fixed order.

// The sum over each WIDTH neighbouring lanes, in all of them.
template <int WIDTH> DEVICE float neighbours_sum(float value) {
    UNROLL for (int mask = WIDTH / 2; mask; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

// totals[i] = Σ term(i, j) for i < COUNT and j < TERMS. As many lanes share each total as the block can spare.
template <int COUNT, int TERMS, class Term> DEVICE void add_up(float* totals, Term term) {
    constexpr int LANES = power_of_two_within(lesser(lesser(THREADS / COUNT, TERMS), 32));
    for (int first = 0; first < COUNT; first += THREADS / LANES) {
        int i = first + thread() / LANES;
        float sum = 0;
        if (i < COUNT) _Pragma("unroll 16") for (int j = thread() % LANES; j < TERMS; j += LANES) sum += term(i, j);
        sum = neighbours_sum<LANES>(sum);
        if (i < COUNT && thread() % LANES == 0) totals[i] = sum;
    }
    __syncthreads();
}

// From every thread's sums to each channel's, as [TILE][SUMS]: by shuffles where possible, then in shared memory.
#if COLUMNS
// A vector that is shorter than a plane has two channels at most, so a thread first folds its sets into two.
DEVICE void sum_by_channel(float* channel_sums, const float (&sums)[SETS][SUMS]) {
    constexpr bool SHUFFLED = WAVE % COLUMNS == 0, FOLDED = PLANE > SETS && SETS > 2;
    constexpr int SHARERS = SHUFFLED ? WAVE : COLUMNS, PARTS = THREADS / SHARERS;
    constexpr int STORED = FOLDED ? 2 : SETS, SPAN = FOLDED ? PLANE / SETS + 2 : PLANE;
    __shared__ float parts[SUMS][PARTS][COLUMNS * STORED + 1];
    int part = thread() / SHARERS, column = thread() % SHARERS;
    UNROLL for (int s = 0; s < SUMS; s++)
        UNROLL for (int i = 0; i < STORED; i++) {
            float sum = FOLDED ? 0 : sums[i][s];
            if (FOLDED) UNROLL for (int set = 0; set < SETS; set++)
                if (channel_of(set) - channel_of(0) == i) sum += sums[set][s];
            if constexpr (SHUFFLED) sum = wave_sum<COLUMNS>(sum);
            if (part < PARTS && column < COLUMNS) parts[s][part][column * STORED + i] = sum;
        }
    __syncthreads();
    add_up<TILE * SUMS, PARTS * SPAN>(channel_sums, [&](u32 i, u32 j) {
        const float* row = parts[i % SUMS][j / SPAN];
        u32 start = i / SUMS * PLANE, column = start / SETS + j % SPAN;
        if (!FOLDED) return row[start + j % SPAN];
        return column * SETS < start + PLANE ? row[2 * column + (column * SETS < start)] : 0;
    });
}
#else
DEVICE void sum_by_channel(float* channel_sums, const float (&sums)[SETS][SUMS]) {
    constexpr int SHARERS = lesser(PER_CHANNEL, WAVE), PARTS = PER_CHANNEL / SHARERS;
    __shared__ float parts[SUMS][THREADS / SHARERS];
    UNROLL for (int s = 0; s < SUMS; s++) {
        float sum = neighbours_sum<SHARERS>(sums[0][s]);
        if (thread() % SHARERS == 0) parts[s][thread() / SHARERS] = sum;
    }
    __syncthreads();
    add_up<TILE * SUMS, PARTS>(channel_sums, [&](u32 i, u32 j) { return parts[i % SUMS][i / SUMS * PARTS + j]; });
}
#endif

// totals[s] = Σ terms[j · stride + s] for j < TERMS, in each of LANES neighbouring lanes. Zeros unless `live`.
template <int LANES, i64 TERMS> DEVICE void add_up_strided(float (&totals)[SUMS], const float* terms, i64 stride, bool live) {
    UNROLL for (float& total : totals) total = 0;
    if (live) _Pragma("unroll 16") for (i64 j = thread() % LANES; j < TERMS; j += LANES) {
        auto term = load<SUMS>(terms + j * stride);
        UNROLL for (int s = 0; s < SUMS; s++) totals[s] += term[s];
    }
    UNROLL for (float& total : totals) total = neighbours_sum<LANES>(total);
}
