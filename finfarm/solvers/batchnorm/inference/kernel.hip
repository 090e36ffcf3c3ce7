// Inference is the second pass alone. A thread has a few vectors, and asks for them all before the block works
// out its features' coefficients, so that the two waits overlap.
#include "batchnorm/passes.h"

KERNEL BOUNDS(THREADS, PER_CU)
finfarm_batchnorm_inference(OPERANDS) {
    __shared__ Slab state;
    const Operands o = GATHER_OPERANDS;
    const Index slab = blockIdx.x % SLABS, member = blockIdx.x / SLABS;

    await_earlier();
    Keeper keeper(o, slab);
    Item items[STEPS];
    UNROLL for (int step = 0; step < STEPS; step++)
        if (Spot spot = locate(slab, member, step); spot.live) items[step] = read(o, spot);
    keeper.post_affine(state, o, member);

    Writer writer(state, out);
    UNROLL for (int step = 0; step < STEPS; step++)
        if (Spot spot = locate(slab, member, step); spot.live) writer(spot, items[step]);
}
