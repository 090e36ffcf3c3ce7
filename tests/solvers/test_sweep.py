"""Every solver on seeded random shapes, on the CPU with each family's wave size and matrix layout.

SWEEP_SEED and SWEEP_COUNT widen the full sweep.
"""

import os
from itertools import cycle

import pytest

from finfarm.core import TARGETS
from finfarm.solvers import registry
from finfarm.tuning.sweep import cases, sweep
from tests.solvers.drawn import takes_any

SEED, COUNT = int(os.environ.get("SWEEP_SEED", 1)), int(os.environ.get("SWEEP_COUNT", 3))
STATIC = [name for name, solver in registry().items() if not solver.dynamic]
DYNAMIC = [name for name in registry() if name not in STATIC]  # they share their source with static ones


def failures(name, arch, seed, count, pool, evaluator):
    target = TARGETS[arch].imitated(num_cu=4)
    if not takes_any(registry()[name], target):
        assert any(takes_any(registry()[name], TARGETS[each]) for each in ("sm_90", "gfx942"))
        pytest.skip(f"{name} is not for {arch}")
    todo = list(cases(registry()[name], target, seed, count))
    assert todo
    return [
        f"{case.problem.key} {case.candidate.params}: {failure.verdict} {failure.evidence}"
        for case, failure in sweep(todo, target, pool, evaluator)
        if failure
    ]


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("gfx90a", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", [*STATIC, *(pytest.param(name, marks=pytest.mark.slow) for name in DYNAMIC)])
def test_one_shape(name, arch, pool, evaluator):
    assert not (found := failures(name, arch, 0, 1, pool, evaluator)), "\n".join(found)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arch"), list(zip(STATIC, cycle(["gfx942", "gfx1100", "gfx1201"]))))
def test_a_shape_on_a_newer_amd_family(name, arch, pool, evaluator):
    assert not (found := failures(name, arch, SEED, 1, pool, evaluator)), "\n".join(found)


@pytest.mark.full
@pytest.mark.parametrize("arch", ["sm_90", "gfx906", "gfx908", "gfx942", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("name", registry())
def test_many_shapes(name, arch, pool, evaluator):
    assert not (found := failures(name, arch, SEED, COUNT, pool, evaluator)), "\n".join(found)
