// Inference is the second pass alone, by many short blocks.
#include "norm/passes.h"

KERNEL BOUNDS(THREADS, PER_CU) finfarm_batchnorm_inference(OPERANDS SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    const Operands o = GATHER_OPERANDS;
    const Part<> part(sizes, blockIdx.x % SLABS, blockIdx.x / SLABS);
    await_earlier();
    OwnChannel own(o, part);
    short_second_pass<SHORT_STEPS>(o, part, [&](TileState& state) { own.prepare_second_pass(state, o, false); });
}
