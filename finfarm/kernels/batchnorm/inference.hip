// Inference is the second pass alone. A thread has a few vectors, and asks for them all before the block works
// out its features' coefficients, so that the two waits overlap.
#include "batchnorm/passes.h"

KERNEL BOUNDS(THREADS, PER_CU) infer(OPERANDS) {
    __shared__ Slab state;
    const Operands o = GATHER_OPERANDS;
    const Index slab = blockIdx.x % SLABS, member = blockIdx.x / SLABS;

    Item items[STEPS];
    UNROLL for (int step = 0; step < STEPS; step++)
        if (Spot spot = locate(slab, member, step); spot.live) items[step] = read(o, spot);

    for_features(slab, [&](int local, Index feature) {
        state.affine[local] = conclude(o, feature, fetch(o, feature), nullptr, false);
    });
    __syncthreads();

    Writer writer(state);
    UNROLL for (int step = 0; step < STEPS; step++)
        if (Spot spot = locate(slab, member, step); spot.live) writer.write(o, spot, items[step]);
}
