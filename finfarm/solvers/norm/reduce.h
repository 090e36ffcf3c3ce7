// Sums over a block's threads, each in a fixed order.

// Share out the indices below COUNT among the block's threads.
template <int COUNT, class Work> DEVICE void for_each(Work work) {
    UNROLL for (int first = 0; first < COUNT; first += THREADS)
        if (int i = first + thread(); i < COUNT) work(i);
}

// The sum over each WIDTH neighbouring lanes, in all of them.
template <int WIDTH> DEVICE float neighbours_sum(float value) {
    UNROLL for (int mask = WIDTH / 2; mask; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

// totals[i · STRIDE] = the sum of TERMS terms, for i < COUNT. As many lanes share a total as the block can spare:
// part(i, first, step) is the sum of every `step`th term from `first` on.
template <int COUNT, int TERMS, int STRIDE = 1, class Part> DEVICE void add_up_parts(float* totals, Part part) {
    constexpr int LANES = power_of_two_within(lesser(lesser(THREADS / COUNT, TERMS), 32));
    UNROLL for (int first = 0; first < COUNT; first += THREADS / LANES) {
        int i = first + thread() / LANES;
        float sum = neighbours_sum<LANES>(i < COUNT ? part(i, thread() % LANES, LANES) : 0);
        if (i < COUNT && thread() % LANES == 0) totals[i * STRIDE] = sum;
    }
    __syncthreads();
}

// totals[i · STRIDE] = Σ term(i, j) for i < COUNT and j < TERMS.
template <int COUNT, int TERMS, int STRIDE = 1, class Term> DEVICE void add_up(float* totals, Term term) {
    add_up_parts<COUNT, TERMS, STRIDE>(totals, [&](int i, int first, int step) {
        float sum = 0;
        _Pragma("unroll 16") for (int j = 0; j < TERMS; j += step)
            if (TERMS % step == 0 || first + j < TERMS) sum += term(i, first + j);
        return sum;
    });
}

// From every thread's sums to each channel's, as [TILE][SUMS]: by shuffles where possible, then in shared memory.
#if COLUMNS
// A vector that is shorter than a plane has two channels at most, so a thread first folds its sets into two.
// Where all the sums would take too much shared memory, SUMS_AT_ONCE go through it at a time.
DEVICE void sum_by_channel(float* channel_sums, const float (&sums)[SETS][SUMS]) {
    constexpr bool SHUFFLED = WAVE % COLUMNS == 0, FOLDED = PLANE > SETS && SETS > 2;
    constexpr int SHARERS = SHUFFLED ? WAVE : COLUMNS, PARTS = THREADS / SHARERS;
    constexpr int STORED = FOLDED ? 2 : SETS, SPAN = FOLDED ? PLANE / SETS + 2 : PLANE;
    constexpr int PITCH = ceil_div(PARTS * COLUMNS, 32) * 32 + 2;  // avoids bank conflicts
    __shared__ float parts[SUMS_AT_ONCE][STORED][PITCH];
    const int part = thread() / SHARERS, column = thread() % SHARERS;
    UNROLL for (int first = 0; first < SUMS; first += SUMS_AT_ONCE) {
        UNROLL for (int s = 0; s < SUMS_AT_ONCE; s++)
            UNROLL for (int i = 0; i < STORED; i++) {
                float sum = FOLDED ? 0 : sums[i][first + s];
                if (FOLDED) UNROLL for (int set = 0; set < SETS; set++)
                    if (channel_of(set) - channel_of(0) == i) sum += sums[set][first + s];
                if constexpr (SHUFFLED) sum = wave_sum<COLUMNS>(sum);
                if (part < PARTS && column < COLUMNS) parts[s][i][part * COLUMNS + column] = sum;
            }
        __syncthreads();
        add_up<TILE * SUMS_AT_ONCE, PARTS * SPAN, SUMS / SUMS_AT_ONCE>(channel_sums + first, [&](u32 i, u32 j) {
            u32 s = i % SUMS_AT_ONCE, start = i / SUMS_AT_ONCE * PLANE, row = j / SPAN * COLUMNS, along = j % SPAN;
            if (!FOLDED) return parts[s][(start + along) % SETS][row + (start + along) / SETS];
            u32 column = start / SETS + along;
            return column * SETS < start + PLANE ? parts[s][column * SETS < start][row + column] : 0;
        });
    }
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

// A loop of unknown length would wait for each of its last loads in turn. So it goes by whole batches, and masks them.
constexpr int TERM_BATCH = DYNAMIC ? 8 : 1, UNROLLED_BATCHES = DYNAMIC ? 1 : 16;

// totals[s] = Σ terms[j · stride + s] for j < count, in each of LANES neighbouring lanes. Zeros unless `live`.
template <int LANES> DEVICE void add_up_strided(float (&totals)[SUMS], const float* terms, i64 count, i64 stride, bool live) {
    UNROLL for (float& total : totals) total = 0;
    if (live) _Pragma("unroll UNROLLED_BATCHES") for (i64 first = thread() % LANES; first < count; first += TERM_BATCH * LANES)
        UNROLL for (int i = 0; i < TERM_BATCH; i++) {
            const i64 j = first + i * LANES;
            const auto term = load<SUMS>(terms + (j < count ? j : first) * stride);
            UNROLL for (int s = 0; s < SUMS; s++) totals[s] += j < count ? term[s] : 0;
        }
    UNROLL for (float& total : totals) total = neighbours_sum<LANES>(total);
}
