// A kernel for each pass, and a small one between them. No block waits for another, so any number of them can
// share a slab. Neighbouring blocks take neighbouring slabs, and so read neighbouring memory.
//
// `partials` is [SLABS][MEMBERS][TOTALS], and `table` is [COEFFICIENTS][IMAGES][CHANNELS].
#include "norm/passes.h"

constexpr int MEMBERS = TEAM * TILES;

DEVICE i64 table_index(int coefficient, Index image, Index channel) {
    return (i64(coefficient) * IMAGES + image) * CHANNELS + channel;
}

KERNEL BOUNDS(THREADS, PER_CU) NAMED(split_sums)(OPERANDS, float* partials, float* terms) {
    __shared__ TileState state;
    const Operands o = GATHER_OPERANDS;
    const Index slab = blockIdx.x % SLABS, member = blockIdx.x / SLABS;
    const Part<TEAM> part(slab, member);
    await_earlier();
    OwnChannel own(o, part);
    own.prepare_first_pass(state);
    FirstPass pass(o, state);
    stream<FIRST>(o, part, 0, pass);
    pass.reduce(state, part, own, terms);
    for_each<TOTALS>([&](int i) { partials[(i64(slab) * MEMBERS + member) * TOTALS + i] = state.totals[i]; });
}

// GROUP_LANES lanes add up a group's partial totals, and then share out its channels.
KERNEL BOUNDS(THREADS, 1) NAMED(split_coefficients)(OPERANDS, const float* partials, float* table) {
    const Operands o = GATHER_OPERANDS;
    const i64 group = (i64(blockIdx.x) * THREADS + thread()) / GROUP_LANES;
    const bool live = group < i64(IMAGES) * GROUPS;
    const Index image = group / GROUPS, first = group % GROUPS * GROUP, slab = image * SLABS_PER_IMAGE + first / SLAB;
    const Index end = live ? first + GROUP : 0;
    Index index = first + thread() % GROUP_LANES;
    await_earlier();
    Channel channel = index < end ? Channel(o, image, index) : Channel{};
    float totals[SUMS];
    partials += i64(slab) * MEMBERS * TOTALS + first % SLAB / GROUP * SUMS;
    add_up_strided<GROUP_LANES, MEMBERS>(totals, partials, TOTALS, live);
    while (index < end) {
        Coefficients found = channel.finish(o, totals, true);
        UNROLL for (int k = 0; k < COEFFICIENTS; k++) table[table_index(k, image, index)] = found.of[k];
        if ((index += GROUP_LANES) < end) channel = Channel(o, image, index);
    }
}

// The blocks are short, and go backwards to start on what the first pass left in the cache.
KERNEL BOUNDS(THREADS, APPLY_PER_CU) NAMED(split_apply)(OPERANDS, const float* table) {
    const Operands o = GATHER_OPERANDS;
    const Index block = gridDim.x - 1 - blockIdx.x;
    const Part<APPLY_TEAM, true> part(block % SLABS, block / SLABS);
    await_earlier();
    Coefficients own = {};
    if (thread() < part.channels)
        UNROLL for (int k = 0; k < COEFFICIENTS; k++)
            own.of[k] = table[table_index(k, part.image, part.first_channel + thread())];
    short_second_pass(o, part, [&](TileState& state) {
        if (thread() < TILE) state.set(own);
        __syncthreads();
    });
}
