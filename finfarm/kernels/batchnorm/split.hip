// A kernel for each pass. No block waits for another, so any number of them can share a slab.
// Neighbouring blocks take neighbouring slabs, and so read neighbouring memory.
#include "batchnorm/passes.h"

KERNEL BOUNDS(THREADS, PER_CU) sum(OPERANDS, float* shares) {
    __shared__ Slab state;
    const Operands o = GATHER_OPERANDS;
    const Index slab = blockIdx.x % SLABS, member = blockIdx.x / SLABS;
    fetch_slab(state, o, slab);
    Summer summer(state);
    stream<0, false>(o, slab, member, [&](Spot spot, const Item& item) { summer.add(spot, item); });
    summer.reduce(state.totals);
    share_totals(state, shares, slab, member);
}

// This one goes backwards, to start on what `sum` left in the cache.
KERNEL BOUNDS(THREADS, PER_CU) apply(OPERANDS, const float* shares) {
    __shared__ Slab state;
    const Operands o = GATHER_OPERANDS;
    const Index block = gridDim.x - 1 - blockIdx.x, slab = block % SLABS, member = block / SLABS;
    fetch_slab(state, o, slab);
    collect_totals(state, shares, slab);
    conclude_slab(state, o, slab, member);
    Writer writer(state);
    stream<0, true>(o, slab, member, [&](Spot spot, const Item& item) { writer.write(o, spot, item); });
}
