import numpy as np
import pytest

from finfarm.core import Target
from tests.kernels.running import COMPILED_FOR, compiled, run

SOURCE = """
KERNEL blocks(V* sums, V* highs, V* lows) {
    int at = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    V value = sums[at];
    sums[at] = block_sum(value);
    sums[at] += block_sum(value);
    highs[at] = block_max(highs[at]), lows[at] = block_min(lows[at]);
}
KERNEL waves(V* sums, V* highs, V* lows, int* wave) {
    int at = threadIdx.y * blockDim.x + threadIdx.x;
    sums[at] = wave_sum(sums[at]), highs[at] = wave_max(highs[at]), lows[at] = wave_min<4>(lows[at]);
    *wave = WAVE;
}
"""
TYPES = {"float": np.float32, "double": np.float64, "int": np.int32}


@pytest.mark.parametrize("imitate", ["sm_90", "gfx90a"])
@pytest.mark.parametrize("ctype", TYPES)
def test_a_block_of_any_shape_is_reduced(imitate, ctype):
    for block in [(1, 1, 1), (20, 1, 1), (64, 1, 1), (100, 1, 1), (7, 5, 3), (32, 32, 1), (1000, 1, 1)]:
        x = np.random.default_rng(0).integers(-1000, 1000, np.prod(block)).astype(TYPES[ctype])
        sums, highs, lows = run(
            SOURCE, "blocks", x, x - 2000, x + 2000, block=block, imitate=imitate, V=ctype
        )
        assert ({*sums}, {*highs}, {*lows}) == ({2 * x.sum()}, {x.max() - 2000}, {x.min() + 2000}), block


@pytest.mark.parametrize("imitate", ["sm_90", "gfx90a"])
@pytest.mark.parametrize("ctype", ["float", "double"])
def test_waves_are_reduced_and_the_extremes_pass_over_nan(imitate, ctype):
    x = np.random.default_rng(0).integers(-1000, 1000, 128).astype(TYPES[ctype])
    holed = np.where(np.arange(128) % 5, x, np.nan).astype(x.dtype)
    *results, (wave,) = run(
        SOURCE, "waves", x, holed, holed, np.zeros(1, np.int32), block=(8, 16, 1), imitate=imitate, V=ctype
    )
    sums, highs, lows = (result.reshape(-1, wave // 4, 4) for result in results)
    assert (sums == x.reshape(sums.shape).sum((1, 2), keepdims=True)).all()
    assert (highs == np.nanmax(holed.reshape(sums.shape), (1, 2), keepdims=True)).all()
    assert (lows == np.nanmin(holed.reshape(sums.shape), 1, keepdims=True)).all()


@pytest.mark.parametrize("arch", COMPILED_FOR)
def test_reductions_compile_for_gpus(arch):
    assert len(compiled(SOURCE, Target.parse(arch), V="double").kernels) == 2
