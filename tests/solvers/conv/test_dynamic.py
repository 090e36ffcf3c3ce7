"""The dynamic forms: one set of code objects serves every batch and image."""

import os
from itertools import islice, product
from random import Random

import numpy as np
import pytest

from finfarm.backends import open_device
from finfarm.core import TARGETS
from finfarm.core.plan import WORKSPACE
from finfarm.formats import parse_problem
from finfarm.operations.conv.edges import edge_sizes, resized
from finfarm.operations.conv.sweep import random_conv
from finfarm.runtime.program import Program
from finfarm.solvers import configurations, registry, why_not
from finfarm.tuning.sweep import cases, problems_for
from tests.solvers.resized import wrong_sizes

NAMES = ["ConvDirectDynamic", "ConvRegisterTiledDynamic", "ConvImplicitGemmDynamic"]
HOPPER = ["ConvHopperDataDynamic", "ConvHopperWeightsDynamic"]
LAST = "-I NHWC -f NHWC -O NHWC"
DEPTHWISE, STAGED = "ConvDepthwiseDynamic", {"staged": 2, "strip": 6, "run": 3, "threads": 64, "ahead": 1}
TALL = {"groups": 2, "strips": 2}


@pytest.mark.parametrize(
    ("name", "arch"), [*product(NAMES, ["sm_90", "gfx908"]), *product(HOPPER, ["sm_90"])]
)
def test_builds_do_not_depend_on_the_batch_or_the_image(name, arch):
    solver, target, random = registry()[name], TARGETS[arch], Random(name + arch)
    for problem in islice(problems_for(solver, target, random), 40):
        params = random.choice(configurations(solver, problem, target))
        larger = resized(problem, problem.n + 1, tuple(size + random.randrange(4) for size in problem.image))
        for other in (larger, *edge_sizes(problem)):
            assert edge_sizes(other) == edge_sizes(problem)
            if not why_not(solver, other, target):
                builds = [solver.plan(each, target, params).builds for each in (problem, other)]
                assert builds[0] == builds[1], (problem.key, other.key, params)


@pytest.mark.parametrize("arch", ["sm_90", "gfx906", "gfx1100", "cpu"])
def test_a_gemm_takes_every_ordinary_problem(arch):
    random = Random(arch)
    for problem in (random_conv(random, 1) for _ in range(200)):
        assert not all(why_not(registry()[name], problem, TARGETS[arch]) for name in NAMES[1:])


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "command", "wanted"),
    [
        ("ConvDirectDynamic", "conv -c 3 -k 4 -p 1 -q 1 -F 1 --epilogue bias,relu", {"wide": 1}),
        ("ConvRegisterTiledDynamic", "conv -c 8 -k 8 -p 1 -q 1 -F 1 --epilogue bias,relu", {"splits": 2}),
        ("ConvRegisterTiledDynamic", f"conv -c 8 -k 8 -u 2 -v 3 -F 2 {LAST}", {}),
        ("ConvImplicitGemmDynamic", "convfp16 -c 8 -k 8 -p 1 -q 1 -F 1 --epilogue bias,add", {"staged": 1}),
        ("ConvImplicitGemmDynamic", f"convfp16 -c 8 -k 8 -p 1 -u 2 -F 4 {LAST}", {"splits": 3}),
        (
            "ConvHopperDataDynamic",
            "convfp16 -c 12 -k 72 -p 1 -q 2 -j 2 -F 1 --epilogue bias",
            TALL | {"row_taps": 3},
        ),
        ("ConvHopperDataDynamic", "convbfp16 -c 8 -k 72 -F 1 --epilogue bias,add,relu", TALL | {"width": 2}),
        ("ConvHopperDataDynamic", f"convfp16 -c 8 -k 8 -p 1 -u 2 -v 3 -F 2 {LAST}", {"groups": 3}),
        ("ConvHopperDataDynamic", "conv --tf32 1 -c 40 -k 8 -y 1 -x 1 -F 2", {}),
        ("ConvHopperWeightsDynamic", "convfp16 -c 8 -k 8 -p 1 -u 2 -F 4", {"splits": 3}),
        (DEPTHWISE, "convfp16 -c 5 -k 5 -g 5 -p 1 -q 1 -F 1 --epilogue bias,add,relu", STAGED),
        (DEPTHWISE, "convbfp16 -c 5 -k 5 -g 5 -p 1 -u 2 -v 2 -F 4", STAGED | {"splits": 2}),
        (DEPTHWISE, f"conv -c 12 -k 12 -g 12 -q 1 -u 2 -F 2 {LAST}", {"run": 8}),
    ],
)
def test_one_compile_is_right_on_the_edges(name, command, wanted, pool, evaluator):
    solver, target = registry()[name], TARGETS["sm_90"].imitated(2)
    problem = parse_problem(f"{command} -n 2 -H 8 -W 8")[0].problem
    params = solver.space(problem, target)[0] | wanted
    assert not wrong_sizes(solver, problem, params, target, pool, evaluator)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "arch"), [*product([*NAMES, DEPTHWISE], ["sm_90", "gfx942"]), *product(HOPPER, ["sm_90"])]
)
def test_random_problems_are_right_on_the_edges(name, arch, pool, evaluator):
    solver, target = registry()[name], TARGETS[arch].imitated(4)
    for case in cases(solver, target, 1, int(os.environ.get("SWEEP_COUNT", 3))):
        assert not wrong_sizes(solver, case.problem, case.candidate.params, target, pool, evaluator)


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_the_last_pixels_below_the_32_bit_limit(name, pool):
    """Memory that is never touched costs nothing, and the stride leaves only nine pixels of each image."""
    solver, target = registry()[name], TARGETS["sm_90" if "Gemm" in name else "gfx906"].imitated(2)
    small = parse_problem(f"convfp16 -n 1 -c 8 -H 1 -W 1 -k 8 -y 1 -x 1 -u 1300 -v 1300 -F 1 {LAST}")[
        0
    ].problem
    large, too_large = resized(small, 18, (2601, 2601)), resized(small, 20, (2601, 2601))
    params = solver.space(small, target)[0]
    plan = solver.plan(large, target, params)
    assert large.x.size > 0.9 * 2**30 and not why_not(solver, large, target)
    assert why_not(solver, too_large, target) or solver.plan(too_large, target, params).builds != plan.builds

    random = np.random.default_rng(0)
    x, y = np.zeros((18, 2601, 2601, 8), np.float16), np.zeros((18, 3, 3, 8), np.float16)
    x[:, ::1300, ::1300] = pixels = random.integers(-4, 5, y.shape)
    w = random.integers(-4, 5, (8, 8)).astype(np.float16)
    arrays = {"x": x, "w": w, "y": y, WORKSPACE: np.zeros(plan.workspace + 1, np.uint8)}
    binaries = [code.binary for code in pool.compile(solver.plan(small, target, params), target)]
    Program(open_device("cpu"), plan, binaries)({name: array.ctypes.data for name, array in arrays.items()})
    assert np.array_equal(y, pixels @ w.T)
