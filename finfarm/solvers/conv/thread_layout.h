// A block of LANES threads along the channels times PARTS along the pixels. Consecutive threads run along
// whichever of the two is contiguous in memory.

#include "sizes.h"

DEVICE int channel_index(Sizes sizes = {}) { return CHANNELS_LAST ? threadIdx.x % LANES : threadIdx.x / PARTS; }
DEVICE int pixel_index(Sizes sizes = {}) { return CHANNELS_LAST ? threadIdx.x / LANES : threadIdx.x % PARTS; }

// How many threads can share each of `count` sums, as a power of two up to the wave size.
DEVICE constexpr int threads_per_sum(int count) {
    int threads = 1;
    while (threads < WAVE && 2 * threads * count <= THREADS) threads *= 2;
    return threads;
}

// Adds each lane's sums over the parts, and calls write(lane, row, column, total). It needs (THREADS + 1)
// floats of shared memory for each sum.
template <int ROWS, int COLUMNS, class Write>
DEVICE void reduce_parts(const float (&sums)[ROWS][COLUMNS], Write write, Sizes sizes = {}) {
    constexpr int PITCH = THREADS + 1;
    SIZED int TOTALS = LANES * ROWS * COLUMNS, THREADS_PER_SUM = threads_per_sum(TOTALS);
    float* shared = (float*)dynamic_shared();
    __syncthreads();
    UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) shared[i * PITCH + threadIdx.x] = sums[i / COLUMNS][i % COLUMNS];
    __syncthreads();
    _Pragma("unroll 1") for (int first = 0; first < TOTALS; first += THREADS / THREADS_PER_SUM) {
        const u32 index = first + threadIdx.x / THREADS_PER_SUM, rank = threadIdx.x % THREADS_PER_SUM;
        const int row = index % ROWS, column = index / ROWS % COLUMNS, lane = index / ROWS / COLUMNS;
        const float* parts = shared + (row * COLUMNS + column) * PITCH + lane * (CHANNELS_LAST ? 1 : int(PARTS));
        float total = 0;
        if (lane < LANES)
            for (int part = rank; part < PARTS; part += THREADS_PER_SUM) total += parts[part * (CHANNELS_LAST ? LANES : 1)];
        UNROLL for (int mask = WAVE / 2; mask; mask /= 2)
            if (mask < THREADS_PER_SUM) total += shuffle_xor(total, mask);
        if (lane < LANES && rank == 0) write(lane, row, column, total);
    }
}
