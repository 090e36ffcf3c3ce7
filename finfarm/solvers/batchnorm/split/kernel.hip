// A kernel for each pass. No block waits for another, so any number of them can share a slab.
// Neighbouring blocks take neighbouring slabs, and so read neighbouring memory.
#include "batchnorm/passes.h"

KERNEL BOUNDS(THREADS, PER_CU)
finfarm_batchnorm_split_sums(OPERANDS, float* shares) {
    __shared__ Slab state;
    const Operands o = GATHER_OPERANDS;
    const Index slab = blockIdx.x % SLABS, member = blockIdx.x / SLABS;
    await_earlier();
    Keeper(o, slab).post_center(state);
    Summer summer(state);
    stream<1>(o, slab, member, 0, summer);
    summer.reduce(state.totals);
    share_totals(state, shares, slab, member);
}

// This one goes backwards, to start on what `sum` left in the cache.
KERNEL BOUNDS(THREADS, PER_CU)
finfarm_batchnorm_split_apply(OPERANDS, const float* shares) {
    __shared__ Slab state;
    const Operands o = GATHER_OPERANDS;
    const Index block = gridDim.x - 1 - blockIdx.x, slab = block % SLABS, member = block / SLABS;
    await_earlier();
    Keeper keeper(o, slab);
    collect_totals(state, shares, slab);
    keeper.post_affine(state, o, member);
    Writer writer(state, out);
    stream<-1>(o, slab, member, 0, writer);
}
