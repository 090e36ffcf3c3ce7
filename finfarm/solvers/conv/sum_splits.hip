// out[i] = Σ partials[split][i], always in the same order.
//
// A block is LANES threads along i, VEC elements each, times TEAM along the splits.

KERNEL BOUNDS(LANES * TEAM, 1)
finfarm_conv_split_k_sum(const Sum* partials, Out* out) {
    __shared__ Vec<Sum, VEC> totals[TEAM][LANES];
    const int lane = threadIdx.x % LANES, member = threadIdx.x / LANES;
    const i64 i = (i64(blockIdx.x) * LANES + lane) * VEC;
    Vec<Sum, VEC> total{};
    auto add = [&](const Vec<Sum, VEC>& more) { UNROLL for (int v = 0; v < VEC; v++) total[v] += more[v]; };

    await_earlier();
    if (i < SIZE) _Pragma("unroll 8") for (int split = member; split < SPLITS; split += TEAM)
        add(load<VEC>(partials + split * i64(SIZE) + i));
    if constexpr (TEAM > 1) {
        totals[member][lane] = total;
        __syncthreads();
        if (member) return;
        for (int other = 1; other < TEAM; other++) add(totals[other][lane]);
    }
    Vec<Out, VEC> rounded;
    UNROLL for (int v = 0; v < VEC; v++) rounded[v] = Out(total[v]);
    if (i < SIZE) store(out + i, rounded);
}
