"""On layers of real networks, every solver's default keeps its data in registers on AMD.

Types, layouts and directions are dealt out over one chip of each family.
"""

from dataclasses import replace
from itertools import cycle, product

import pytest

from finfarm.formats import parse_problem
from finfarm.problems import TARGETS, Conv
from finfarm.solvers import registry

FAMILIES = ("gfx906", "gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201")
LAYERS = [
    "-n 32 -c 128 -H 28 -W 28 -k 128 -y 3 -x 3 -p 1 -q 1",
    "-n 32 -c 96 -H 56 -W 56 -k 96 -y 3 -x 3 -p 1 -q 1 -g 96",
    "-n 32 -c 96 -H 56 -W 56 -k 96 -y 7 -x 7 -p 3 -q 3 -g 96",
    "-n 32 -c 128 -H 56 -W 56 -k 128 -y 3 -x 3 -p 1 -q 1 -g 32",
    "-n 32 -c 3 -H 224 -W 224 -k 64 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2",
    "-n 32 -c 24 -H 56 -W 56 -k 144 -y 1 -x 1",
    "-n 2 -c 32 --spatial_dim 3 --in_d 32 -H 32 -W 32 -k 32 --pad_d 1 -p 1 -q 1",
]
PHASES = ["--forw 1 -s 1 -r 1", "--forw 2 -r 1", "--forw 0 -b 1 -s 1"]


def variants(solver):
    """For each type, direction and layout, some problems of real networks."""
    if solver.kind is Conv:
        passes = [*product(("", "fp16", "bfp16"), (1, 2, 4)), ("int8", 1)]
        groups = [[f"conv{dtype} {layer} -F {way}" for layer in LAYERS] for dtype, way in passes]
        layouts = ("x_last", "w_last", "y_last")
    else:
        passes = product(("", "fp16", "bfp16"), PHASES)
        groups = [[f"bnorm{dtype} -n 32 -c 256 -H 14 -W 14 -m 1 {phase}"] for dtype, phase in passes]
        layouts = ("channels_last",)
    for commands, last in product(groups, (False, True)):
        yield [replace(parse_problem(text)[0].problem, **dict.fromkeys(layouts, last)) for text in commands]


def dealt(solver):
    """(problem, target) pairs that the solver accepts."""
    for choices, arch in zip(variants(solver), cycle(FAMILIES)):
        if problem := next((p for p in choices if solver.why_not(p, TARGETS[arch]) is None), None):
            yield problem, TARGETS[arch]


@pytest.mark.slow
@pytest.mark.parametrize("name", registry())
def test_defaults_do_not_spill(name, pool):
    solver = registry()[name]
    jobs = [
        (problem, target, pool.submit(build, target))
        for problem, target in dealt(solver)
        for build in solver.plan(problem, target, solver.space(problem, target)[0]).builds
    ]
    spills = [
        f"{target.arch} {problem.key}: {kernel}"
        for problem, target, job in jobs
        for kernel in job.result().kernels
        if kernel.spill_bytes
    ]
    if not jobs:
        pytest.skip(f"{name} is not for AMD")
    assert not spills, "\n".join(spills)
