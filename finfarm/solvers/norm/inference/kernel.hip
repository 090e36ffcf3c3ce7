// Inference is the second pass alone, by many short blocks.
#include "norm/passes.h"

KERNEL BOUNDS(THREADS, PER_CU) finfarm_batchnorm_inference(OPERANDS) {
    const Operands o = GATHER_OPERANDS;
    const Part<TEAM> part(blockIdx.x % SLABS, blockIdx.x / SLABS);
    await_earlier();
    OwnChannel own(o, part);
    short_second_pass(o, part, [&](TileState& state) { own.prepare_second_pass(state, o, false); });
}
