"""The kernels that docs/dialect.md shows."""

import re
from pathlib import Path

import numpy as np
import pytest

from finfarm import backends
from finfarm.core import Target
from tests.kernels.running import COMPILED_FOR, compiled, run

PAGE = Path(__file__).parents[2] / "docs" / "dialect.md"
SOURCE = "".join(re.findall(r"```cpp\n(.+?)```", PAGE.read_text(), re.DOTALL))


def test_the_sum():
    x = np.random.default_rng(0).integers(-9, 9, 4096).astype(np.float16)
    _, total = run(SOURCE, "sum_all", x, np.zeros(1, np.float32), grid=(2, 1, 1), block=(256, 1, 1))
    assert total == x.astype(int).sum()


@pytest.mark.parametrize("imitate", ["cpu", "sm_90", "gfx942", "gfx1100"])
def test_the_matrix_product(imitate):
    here = backends.open_device().info.target
    wave = Target.parse(imitate).wave if here.platform == "cpu" else here.wave
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 32, 64)).astype(np.float16)
    *_, c = run(SOURCE, "product", a, b, np.zeros((32, 32), np.float32), block=(wave, 1, 1), imitate=imitate)
    assert (c == a.astype(int) @ b.astype(int).T).all()


@pytest.mark.parametrize("arch", COMPILED_FOR)
def test_both_compile_for_gpus(arch):
    assert len(compiled(SOURCE, Target.parse(arch)).kernels) == 2
