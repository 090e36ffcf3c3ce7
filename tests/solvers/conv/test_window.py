"""The solvers that share window.py, on what the random sweep does not reach."""

from dataclasses import replace

import pytest

from finfarm.formats import read_text
from finfarm.problems import TARGETS
from finfarm.solvers import registry
from finfarm.solvers.conv import window

DIRECTIONS = ["-F 1", "-F 2", "-F 4"]
LAST = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
# For each solver, a small problem and a layer of a real network.
USUAL = {
    "ConvDepthwise": (
        "convfp16 -n 3 -c 12 -H 9 -W 10 -k 12 -g 12 -p 1 -q 1",
        "convfp16 -n 64 -c 192 -H 28 -W 28 -k 192 -g 192 -y 5 -x 5 -p 2 -q 2",
    ),
    "ConvSmallGroups": (
        "convfp16 -n 3 -c 32 -H 9 -W 10 -k 32 -g 8 -p 1 -q 1",
        "convfp16 -n 64 -c 256 -H 28 -W 28 -k 256 -g 32 -p 1 -q 1",
    ),
    "ConvDepthwiseToeplitz": (
        "convfp16 -n 2 -c 8 -H 9 -W 10 -k 8 -g 8 -y 5 -x 5 -p 2 -q 2",
        "convbfp16 -n 64 -c 192 -H 28 -W 28 -k 192 -g 192 -y 7 -x 7 -p 3 -q 3",
    ),
    "ConvFewChannels": (
        "conv -n 3 -c 3 -H 9 -W 10 -k 8 -p 1 -q 1 -u 2 -v 2",
        "conv -n 64 -c 3 -H 224 -W 224 -k 32 -p 1 -q 1 -u 2 -v 2",
    ),
    "ConvRegisterTiled": (
        "conv -n 3 -c 16 -H 9 -W 10 -k 20 -p 1 -q 1 -u 2 -v 2",
        "conv -n 64 -c 128 -H 56 -W 56 -k 256 -p 1 -q 1",
    ),
}


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def parsed(command):
    (request,) = read_text(command, "test").requests
    return request.problem


@pytest.fixture
def verify(pool, evaluator):
    def run(name, command, arch="sm_90", **wanted):
        """The default, with the wanted parameters changed, must pass."""
        solver, problem, target = registry()[name], parsed(command), TARGETS[arch].imitated()
        assert solver.why_not(problem, target) is None
        plan = solver.plan(problem, target, solver.space(problem, target)[0] | wanted)
        assert evaluator.verify(problem, plan, pool.compile(plan, target)) is None
        return plan

    return run


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("staged", [1, 2])
def test_depthwise_stages_an_odd_plane_in_bands(verify, direction, staged):
    command = f"convfp16 -n 3 -c 3 -H 61 -W 75 -k 3 -g 3 -y 5 -x 5 -p 2 -q 2 -u 2 -v 2 {direction}"
    plan = verify("ConvDepthwise", command, strip=2, run=2, staged=staged, threads=64, ahead=1)
    assert dict(plan.builds[0].defines)["BANDS"] > 1


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", ["", *slow(LAST)])
def test_small_groups_cut_a_wide_row_into_patches(verify, direction, layout):
    command = f"convbfp16 -n 1 -c 16 -H 5 -W 140 -k 16 -g 2 -p 1 -q 1 -u 2 -v 2 {direction} {layout}"
    assert dict(verify("ConvSmallGroups", command, columns=32).builds[0].defines)["PATCHES_W"] == 3


@pytest.mark.parametrize("direction", ["-F 1", *slow("-F 2", "-F 4")])
@pytest.mark.parametrize("layout", ["", *slow(LAST)])
def test_toeplitz_cuts_a_wide_row_into_patches(verify, direction, layout):
    command = f"convfp16 -n 1 -c 8 -H 4 -W 72 -k 8 -g 8 -y 4 -x 7 -p 2 -q 3 {direction} {layout}"
    assert dict(verify("ConvDepthwiseToeplitz", command, columns=32).builds[0].defines)["PATCHES_W"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", ["", LAST])
@pytest.mark.parametrize("filters", ["-y 31 -x 31 -p 15 -q 15", "-p 24 -q 24 -l 24 -j 24"])
def test_few_channels_takes_the_widest_depthwise_filters(verify, direction, layout, filters):
    verify("ConvFewChannels", f"convfp16 -n 2 -c 6 -H 33 -W 36 -k 6 -g 6 {filters} {direction} {layout}")


@pytest.mark.slow
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", USUAL)
def test_wide_indices_compute_the_same(verify, monkeypatch, name, direction):
    monkeypatch.setattr(window, "NARROW_LIMIT", 0)
    plan = verify(name, f"{USUAL[name][0]} {direction}")
    assert any(("Index", "i64") in build.defines for build in plan.builds)


@pytest.mark.parametrize(
    "shape", ["-H 6 -W 8", "-H 7 -W 5", *slow(f"-H 7 -W 5 {LAST}", "-H 5 -W 8 -u 1 -v 4")]
)
def test_a_strided_pointwise_filter_writes_the_pixels_that_it_skips(verify, shape):
    stride = "" if "-u" in shape else "-u 2 -v 2"
    plan = verify("ConvRegisterTiled", f"conv -n 2 -c 12 -k 8 -y 1 -x 1 {stride} {shape} -F 2")
    assert dict(plan.builds[0].defines)["CELLS"] == 4


def test_indices_widen_before_an_offset_could_overflow():
    problem = parsed("convfp16 -n 4097 -c 2 -H 512 -W 512 -k 2 -y 8 -x 8 -u 8 -v 8 -F 1")
    assert window.index_type(problem) == "i64"
    assert window.index_type(replace(problem, n=1024)) == "int"
    assert window.index_type(replace(problem, n=1, pad=(2**23, 0))) == "i64"


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "gfx906", "gfx1100"])
@pytest.mark.parametrize("name", USUAL)
def test_defaults_do_not_spill(pool, name, arch):
    solver, target = registry()[name], TARGETS[arch]
    problems = [
        parsed(f"{USUAL[name][1]} {one} {layout}")
        for one, layout in zip(DIRECTIONS, ("", LAST, ""), strict=True)
    ]
    if reason := solver.why_not(problems[0], target):
        pytest.skip(reason)
    for problem in problems:
        objects = pool.compile(solver.plan(problem, target, solver.space(problem, target)[0]), target)
        assert [k for code in objects for k in code.kernels if k.spill_bytes] == [], problem.key
