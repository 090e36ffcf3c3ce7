// A block of LANES threads along the channels times PARTS along the pixels. Neighbouring threads follow
// whichever of the two is contiguous in memory.

DEVICE int own_lane() { return CHANNELS_LAST ? threadIdx.x % LANES : threadIdx.x / PARTS; }
DEVICE int own_part() { return CHANNELS_LAST ? threadIdx.x / LANES : threadIdx.x % PARTS; }

// The most threads, a power of two within a wave, that each of `jobs` can have at once.
DEVICE constexpr int team_for(int jobs) {
    int team = 1;
    while (team < WAVE && 2 * team * jobs <= THREADS) team *= 2;
    return team;
}

// Adds each lane's sums over the parts, and calls write(lane, row, column, total). It needs (THREADS + 1)
// floats of shared memory for each sum.
template <int ROWS, int COLUMNS, class Write> DEVICE void add_parts(const float (&sums)[ROWS][COLUMNS], Write write) {
    constexpr int PITCH = THREADS + 1, TOTALS = LANES * ROWS * COLUMNS, TEAM = team_for(TOTALS);
    float* shared = (float*)dynamic_shared();
    __syncthreads();
    UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) shared[i * PITCH + threadIdx.x] = sums[i / COLUMNS][i % COLUMNS];
    __syncthreads();
    _Pragma("unroll 1") for (int first = 0; first < TOTALS; first += THREADS / TEAM) {
        const u32 index = first + threadIdx.x / TEAM, member = threadIdx.x % TEAM;
        const int row = index % ROWS, column = index / ROWS % COLUMNS, lane = index / ROWS / COLUMNS;
        const float* parts = shared + (row * COLUMNS + column) * PITCH + lane * (CHANNELS_LAST ? 1 : PARTS);
        float total = 0;
        if (lane < LANES)
            for (int part = member; part < PARTS; part += TEAM) total += parts[part * (CHANNELS_LAST ? LANES : 1)];
        UNROLL for (int mask = TEAM / 2; mask; mask /= 2) total += shuffle_xor(total, mask);
        if (lane < LANES && member == 0) write(lane, row, column, total);
    }
}
