"""The paths through the norm kernels that random shapes seldom take, and their loads on AMD."""

import re

import pytest

from finfarm import kernels
from finfarm.backends.amd.compiler import FLAGS
from finfarm.backends.clang import Clang
from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.solvers import registry

BACKWARD = "-m 1 --forw 0 -b 1"
PATHS = {
    "a group wider than a block, channels last": (
        "GroupNormSplit",
        "groupnormfp16 -n 2 -c 2062 -H 2 -W 3 -g 2 -m 1 -F 2 --layout NHWC --epilogue add,gelu",
        {},
    ),
    "a group wider than a block, with ragged planes": (
        "GroupNormSplit",
        "groupnormbfp16 -n 2 -c 134 -H 5 -W 6 -g 2 -m 1 -F 2",
        {"planes": 8, "vector": 8},
    ),
    "three passes": ("BatchNormSplit", f"bnorm -n 8 -c 12 -H 5 -W 5 {BACKWARD} --epilogue add,relu6", {}),
    "slabs in turn, with dz kept in place of dy and read again": (
        "BatchNormBlock",
        f"bnormfp16 -n 12 -c 320 -H 9 -W 9 {BACKWARD} -s 1 --layout NHWC --epilogue add,relu",
        {"columns": 4, "vector": 8, "threads": 256, "per_cu": 2},
    ),
    "atomic totals, added up one sum at a time": (
        "BatchNormTeam",
        f"bnormbfp16 -n 8 -c 384 -H 3 -W 5 {BACKWARD} --layout NHWC",
        {"columns": 24, "threads": 256, "per_cu": 1, "team": 4, "atomic": 1},
    ),
    "instance norm with a last slab that is not full": (
        "GroupNormTeam",
        "groupnormfp16 -n 3 -c 20 -H 40 -W 40 -g 20 -m 1 -F 2 --epilogue silu",
        {"planes": 8, "threads": 256, "per_cu": 2, "team": 4},
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS)
def test_a_rare_path(path, pool, evaluator):
    name, command, chosen = PATHS[path]
    solver, problem = registry()[name], parse_problem(command)[0].problem
    target = TARGETS["gfx942"].imitated(num_cu=4)
    plan = solver.plan(problem, target, solver.space(problem, target)[0] | chosen)
    assert evaluator.verify(problem, plan, pool.compile(plan, target), full=False) is None


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("BatchNormTeam", "bnormfp16 -n 256 -c 256 -H 56 -W 56 -m 1 --forw 1 -s 1 --layout NHWC"),
        ("BatchNormSplit", f"bnormfp16 -n 256 -c 256 -H 56 -W 56 {BACKWARD} -s 1 --epilogue add,relu"),
    ],
)
def test_a_wave_has_several_loads_in_flight_on_amd(name, command):
    solver, problem, target = registry()[name], parse_problem(command)[0].problem, TARGETS["gfx942"]
    (build,) = solver.plan(problem, target, solver.space(problem, target)[0]).builds
    text = Clang.bundled().assembly(kernels.source(build, target), (*FLAGS, "--offload-arch=gfx942"))
    # Each run of 16-byte loads that no wait for all of them interrupts
    runs = [part.count("_load_dwordx4 v") for part in re.split(r"vmcnt\(0\)", text)]
    assert min(filter(None, runs)) >= 4, runs


@pytest.mark.slow
def test_every_vector_width_compiles_for_amd(pool):
    solver, target, widths = registry()["BatchNormSplit"], TARGETS["gfx942"], set()
    for channels in (1, 2, 4, 8):
        [request] = parse_problem(f"bnormfp16 -n 2 -c {channels} -H 3 -W 3 -m 1 --forw 1 --layout NHWC")
        plan = solver.plan(request.problem, target, solver.space(request.problem, target)[0])
        assert all(code.kernels for code in pool.compile(plan, target))
        widths |= {dict(build.defines)["VECTOR"] for build in plan.builds}
    assert widths == {1, 2, 4, 8}
