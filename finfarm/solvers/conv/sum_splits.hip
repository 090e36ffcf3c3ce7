// out[i] = epilogue(Σ partials[split][i]), always added in the same order.
//
// It finishes any kernel that leaves unrounded sums in the result's layout. A block is LANES threads along i, with
// VEC elements each, times THREADS_PER_SUM along the splits.

#include "sizes.h"
#include "conv/epilogue.h"

KERNEL BOUNDS(LANES * THREADS_PER_SUM, 1)
finfarm_conv_split_k_sum(const Sum* partials, Out* out EPILOGUE_PARAMETERS SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    __shared__ Vec<Sum, VEC> totals[THREADS_PER_SUM][LANES];
    const int lane = threadIdx.x % LANES, rank = threadIdx.x / LANES;
    const i64 i = (i64(blockIdx.x) * LANES + lane) * VEC;
    Vec<Sum, VEC> total{};
    auto add = [&](const Vec<Sum, VEC>& more) { UNROLL for (int v = 0; v < VEC; v++) total[v] += more[v]; };

    await_earlier();
    const auto inputs = epilogue.load_inputs<VEC>(i < SIZE ? i : 0);
    if (i < SIZE) _Pragma("unroll 8") for (int split = rank; split < SPLITS; split += THREADS_PER_SUM)
        add(load<VEC>(partials + split * i64(SIZE) + i));
    if constexpr (THREADS_PER_SUM > 1) {
        totals[rank][lane] = total;
        __syncthreads();
        if (rank) return;
        for (int other = 1; other < THREADS_PER_SUM; other++) add(totals[other][lane]);
    }
    total = epilogue.apply(total, inputs);
    Vec<Out, VEC> rounded;
    UNROLL for (int v = 0; v < VEC; v++) rounded[v] = Out(total[v]);
    if (i < SIZE) store(out + i, rounded);
}
