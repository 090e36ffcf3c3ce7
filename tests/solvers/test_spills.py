"""On layers of real networks, every solver's default keeps its data in registers."""

from dataclasses import replace
from itertools import cycle, product

import pytest

from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.operations.batchnorm.problem import BatchNorm
from finfarm.operations.conv.problem import Conv
from finfarm.solvers import registry, why_not
from tests.solvers.spelling import LAST

FAMILIES = {
    "amd": ("gfx906", "gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"),
    "nvidia": ("sm_90", "sm_90", "sm_90", "sm_80"),
}
LAYERS = [
    "-n 32 -c 128 -H 28 -W 28 -k 128 -y 3 -x 3 -p 1 -q 1",
    "-n 32 -c 96 -H 56 -W 56 -k 96 -y 3 -x 3 -p 1 -q 1 -g 96",
    "-n 32 -c 96 -H 56 -W 56 -k 96 -y 7 -x 7 -p 3 -q 3 -g 96",
    "-n 32 -c 128 -H 56 -W 56 -k 128 -y 3 -x 3 -p 1 -q 1 -g 32",
    "-n 32 -c 3 -H 224 -W 224 -k 64 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2",
    "-n 32 -c 24 -H 56 -W 56 -k 144 -y 1 -x 1",
    "-n 2 -c 32 --spatial_dim 3 --in_d 32 -H 32 -W 32 -k 32 --pad_d 1 -p 1 -q 1",
    "-n 1 -c 512 -H 7 -W 7 -k 512 -y 3 -x 3 -p 1 -q 1",
]
PHASES = ["--forw 1 -s 1 -r 1", "--forw 2 -r 1", "--forw 0 -b 1 -s 1"]
GROUP_NORM_PHASES = ["-g 32 -F 1 --epilogue silu", "-g 32 -F 2 --epilogue silu"]
TIGHT = [
    # Blocks take several slabs in turn.
    ("BatchNormTeam", "gfx900", "bnormfp16 -n 256 -c 512 -H 28 -W 28 -m 1 --forw 0 -b 1 -s 1"),
    ("BatchNormTeam", "gfx906", "bnorm -n 16 -c 80 -H 73 -W 73 -m 1 --forw 1 -s 1 -r 1"),
    ("BatchNormBlock", "gfx900", "bnormfp16 -n 256 -c 2048 -H 7 -W 7 -m 1 --forw 0 -b 1 -s 1"),
    ("BatchNormTeam", "sm_90", "bnormfp16 -n 32 -c 256 -H 14 -W 14 -m 1 --forw 0 -b 1 -s 1"),
    # LLVM would read a whole step's fragments before it multiplies any.
    ("ConvRegisterTiled", "gfx1010", "convint8 -n 128 -c 64 -H 56 -W 56 -k 256 -y 1 -x 1 -F 1"),
    ("ConvRegisterTiled", "gfx1100", "conv -n 128 -c 64 -H 56 -W 56 -k 256 -y 1 -x 1 -F 4"),
    # Rows of odd width move element by element.
    (
        "ConvDepthwiseToeplitz",
        "sm_90",
        "convbfp16 -n 64 -c 240 -k 240 -g 240 -H 35 -W 35 -y 5 -x 5 -p 2 -q 2 -F 1",
    ),
    (
        "ConvDepthwiseToeplitz",
        "sm_90",
        "convfp16 -n 8 -c 96 -k 96 -g 96 -H 33 -W 33 -y 5 -x 5 -p 2 -q 2 -F 2",
    ),
    # A thread moves many items.
    (
        "ConvDepthwiseToeplitz",
        "sm_90",
        "convfp16 -n 64 -c 144 -k 144 -g 144 -H 38 -W 38 -y 7 -x 7 -p 3 -q 3 -F 1",
    ),
    # A configuration's estimate is just what its launch bound would allow.
    (
        "ConvDepthwiseToeplitz",
        "sm_90",
        f"convfp16 -n 8 -c 72 -k 72 -g 72 -H 17 -W 17 -y 7 -x 7 -p 3 -q 3 -F 2 {LAST}",
    ),
    (
        "ConvDepthwiseToeplitz",
        "sm_90",
        f"convbfp16 -n 24 -c 24 -k 24 -g 24 -H 28 -W 28 -y 7 -x 7 -p 3 -q 3 -F 4 {LAST}",
    ),
    # A wave has all rows of the tile, and the chunks go round their buffers.
    ("ConvFewPixels", "gfx1100", f"convfp16 -n 1 -c 256 -H 14 -W 14 -k 256 -p 1 -q 1 -F 1 {LAST}"),
    # Many rows are requested ahead.
    (
        "ConvDepthwise",
        "gfx1030",
        f"convbfp16 -n 8 -c 672 -k 672 -g 672 -H 38 -W 38 -p 1 -q 1 -u 2 -v 2 -F 4 {LAST}",
    ),
]


def variants(solver):
    """For each type, direction and layout, some problems of real networks."""
    if solver.kind is Conv:
        passes = [*product(("", "fp16", "bfp16"), (1, 2, 4)), ("int8", 1)]
        groups = [[f"conv{dtype} {layer} -F {way}" for layer in LAYERS] for dtype, way in passes]
        layouts = ("x_last", "w_last", "y_last")
    else:
        name, phases = ("bnorm", PHASES) if solver.kind is BatchNorm else ("groupnorm", GROUP_NORM_PHASES)
        passes = product(("", "fp16", "bfp16"), phases)
        groups = [[f"{name}{dtype} -n 32 -c 256 -H 14 -W 14 -m 1 {phase}"] for dtype, phase in passes]
        layouts = ("channels_last",)
    for commands, last in product(groups, (False, True)):
        yield [replace(parse_problem(text)[0].problem, **dict.fromkeys(layouts, last)) for text in commands]


def dealt(solver, platform):
    """(problem, target) pairs that the solver accepts: its variants, dealt out over a platform's families."""
    for choices, arch in zip(variants(solver), cycle(FAMILIES[platform])):
        if problem := next((p for p in choices if why_not(solver, p, TARGETS[arch]) is None), None):
            yield problem, TARGETS[arch]


def spills(solver, pairs, pool):
    jobs = [
        (problem, target, pool.submit(build, target))
        for problem, target in pairs
        for build in solver.plan(problem, target, solver.space(problem, target)[0]).builds
    ]
    return [
        f"{target.arch} {problem.key}: {kernel}"
        for problem, target, job in jobs
        for kernel in job.result().kernels
        if kernel.spill_bytes
    ]


@pytest.mark.full
@pytest.mark.parametrize(("platform", "step"), [("amd", 1), ("nvidia", 3)])  # NVRTC is the slower compiler
@pytest.mark.parametrize("name", registry())
def test_defaults_do_not_spill(name, platform, step, pool):
    if not (pairs := list(dealt(registry()[name], platform))[::step]):
        pytest.skip(f"{name} is not for {platform}")
    assert not spills(registry()[name], pairs, pool)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arch", "command"), TIGHT)
def test_defaults_do_not_spill_where_registers_are_tight(name, arch, command, pool):
    assert not spills(registry()[name], [(parse_problem(command)[0].problem, TARGETS[arch])], pool)
