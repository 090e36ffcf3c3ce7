// A kernel for each pass, and a small one between them. No block waits for another, so any number of them can
// share a slab. Neighbouring blocks take neighbouring slabs, and so read neighbouring memory.
//
// `partials` is [SLABS][TEAM · TILES][TOTALS], and `table` is [COEFFICIENTS][IMAGES][CHANNELS].
#include "norm/passes.h"

DEVICE i64 table_index(Sizes sizes, int coefficient, Index image, Index channel) {
    return (i64(coefficient) * IMAGES + image) * CHANNELS + channel;
}

KERNEL BOUNDS(THREADS, PER_CU) NAMED(split_sums)(OPERANDS, float* partials, float* terms SIZE_PARAMETERS) {
    __shared__ TileState state;
    const Sizes sizes{SIZE_ARGUMENTS};
    const Operands o = GATHER_OPERANDS;
    const Index slab = blockIdx.x % SLABS, member = blockIdx.x / SLABS;
    const Part<> part(sizes, slab, member);
    await_earlier();
    OwnChannel own(o, part);
    own.prepare_first_pass(state);
    FirstPass pass(o, state);
    stream<FIRST>(o, part, 0, pass);
    pass.reduce(state, part, own, terms);
    for_each<TOTALS>([&](int i) { partials[(i64(slab) * (TEAM * TILES) + member) * TOTALS + i] = state.totals[i]; });
}

// GROUP_LANES lanes add up a group's partial totals, and then share out its channels.
KERNEL BOUNDS(THREADS, 1) NAMED(split_coefficients)(OPERANDS, const float* partials, float* table SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    const Operands o = GATHER_OPERANDS;
    const i64 group = (i64(blockIdx.x) * THREADS + thread()) / GROUP_LANES;
    const bool live = group < i64(IMAGES) * GROUPS;
    const Index image = group / GROUPS, first = group % GROUPS * GROUP, slab = image * SLABS_PER_IMAGE + first / SLAB;
    const Index end = live ? first + GROUP : 0;
    Index index = first + thread() % GROUP_LANES;
    await_earlier();
    Channel channel = index < end ? Channel(o, image, index) : Channel{};
    float totals[SUMS];
    partials += i64(slab) * (TEAM * TILES) * TOTALS + first % SLAB / GROUP * SUMS;
    add_up_strided<GROUP_LANES>(totals, partials, TEAM * TILES, TOTALS, live);
    while (index < end) {
        Coefficients found = channel.finish(o, totals, true);
        UNROLL for (int k = 0; k < COEFFICIENTS; k++) table[table_index(sizes, k, image, index)] = found.of[k];
        if ((index += GROUP_LANES) < end) channel = Channel(o, image, index);
    }
}

// The blocks are short, and go backwards to start on what the first pass left in the cache.
KERNEL BOUNDS(THREADS, APPLY_PER_CU) NAMED(split_apply)(OPERANDS, const float* table SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    const Operands o = GATHER_OPERANDS;
    const Index block = gridDim.x - 1 - blockIdx.x;
    const Part<SHORT_STEPS> part(sizes, block % SLABS, block / SLABS);
    await_earlier();
    Coefficients own = {};
    if (thread() < part.channels)
        UNROLL for (int k = 0; k < COEFFICIENTS; k++)
            own.of[k] = table[table_index(sizes, k, part.image, part.first_channel + thread())];
    short_second_pass<SHORT_STEPS>(o, part, [&](TileState& state) {
        if (thread() < TILE) state.set(own);
        __syncthreads();
    });
}
