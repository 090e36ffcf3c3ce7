from dataclasses import replace
from itertools import islice
from random import Random

import numpy as np
import pytest

from finfarm.core import TARGETS, DType
from finfarm.core.plan import MAX_ERROR_GAIN
from finfarm.formats import parse_problem
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.conv.winograd.solver import POINTS, SIZES, ConvWinograd, transforms
from finfarm.tuning.records import Verdict
from finfarm.tuning.sweep import problems_for
from tests.solvers.spelling import LAST

TARGET = TARGETS["sm_90"].imitated()
FIVE = "-n 3 -c 32 -H 11 -W 12 -k 36 -y 5 -x 5 -p 2 -q 2"
ROW = "-n 3 -c 64 -H 7 -W 15 -k 68 -y 1 -x 7 -p 0 -q 3"
COLUMN = "-n 4 -c 160 -H 8 -W 11 -k 160 -y 3 -x 1 -p 1 -q 0"
UNEVEN = "-n 3 -c 64 -H 12 -W 13 -k 72 -g 2 -y 3 -x 5 -p 1 -q 0"
EVEN = "-n 3 -c 32 -H 11 -W 11 -k 36 -y 4 -x 4 -p 2 -q 2"


def layer(direction, channels=32, size=12, pad=1, taps=3):
    image, window, out = (size, size), (taps, taps), (size + 2 * pad - taps + 1,) * 2
    return Conv(direction, DType.FP32, 2, channels, channels, image, window, out, (pad, pad), (1, 1), (1, 1))


def parsed(flags):
    return parse_problem(f"conv {flags}")[0].problem


@pytest.mark.parametrize(
    ("tile", "taps"), [(1, 1), *((tile, n + 1 - tile) for tile in SIZES for n in POINTS if n > tile)]
)
def test_the_transforms_filter(tile, taps):
    a, b, g = transforms(tile, taps)
    random = np.random.default_rng(tile)
    x, w = random.normal(size=tile + taps - 1), random.normal(size=taps)
    np.testing.assert_allclose(a.T @ (g @ w * (b @ x)), np.correlate(x, w), atol=1e-13)


@pytest.mark.parametrize(
    "direction", [Direction.FORWARD, *(pytest.param(d, marks=pytest.mark.full) for d in list(Direction)[1:])]
)
@pytest.mark.parametrize("taps", [3, 5])
def test_the_error_bound_holds_and_is_not_idle(taps, direction, pool, evaluator):
    problem, solver = layer(direction, pad=taps // 2, taps=taps), ConvWinograd()
    params = next(params for params in solver.space(problem, TARGET) if params["tile"] == 4)
    plan = solver.plan(problem, TARGET, params)
    objects = pool.compile(plan, TARGET)
    assert evaluator.verify(problem, plan, objects) is None
    tighter = replace(plan, error_gain=plan.error_gain / 20)
    assert evaluator.verify(problem, tighter, objects).verdict is Verdict.WRONG_RESULT


@pytest.mark.parametrize(
    "problem",
    [
        layer(Direction.FORWARD, pad=3),  # the border's sums are empty
        layer(Direction.BACKWARD_DATA, channels=8, pad=0),  # a corner has one tap
        layer(Direction.BACKWARD_WEIGHTS, size=2),
        layer(Direction.BACKWARD_WEIGHTS, size=4, pad=2, taps=5),  # a corner tap meets 2×2 pixels
    ],
)
def test_sums_too_short_for_the_bound_are_declined(problem):
    assert "error bound" in ConvWinograd().why_not(problem, TARGET)


def test_a_layer_whose_points_would_fill_the_device_is_declined():
    huge = replace(layer(Direction.FORWARD, channels=1024, size=128), n=240)
    assert "GiB" in ConvWinograd().why_not(huge, TARGET)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "arch", "tile"),
    [
        (f"{FIVE} -F 1 --epilogue scale,bias,add,silu", "sm_90", 4),
        (f"{FIVE} -F 2", "gfx942", 3),
        (f"{FIVE} -F 4", "sm_90", 4),
        (f"{FIVE} -F 1 {LAST} --epilogue bias,add,relu", "gfx942", 2),
        (f"{FIVE} -F 2 {LAST}", "sm_90", 4),
        (f"{FIVE} -F 4 {LAST}", "gfx942", 4),
        (f"{ROW} -F 1 --epilogue bias,add,relu", "sm_90", 4),
        (f"{ROW} -F 2 {LAST}", "sm_90", 4),
        (f"{ROW} -F 4", "sm_90", 4),
        (f"{COLUMN} -F 2", "sm_90", 4),
        (f"{UNEVEN} -F 4 {LAST}", "sm_90", 4),
        (f"{EVEN} -F 4", "sm_90", 5),
    ],
)
def test_other_filters_pass_every_trial(flags, arch, tile, verify):
    verify("ConvWinograd", f"conv {flags}", arch, full=True, tile=tile)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-n 64 -c 8 -H 28 -W 28 -k 64 -y 5 -x 5 -p 2 -q 2", "cost"),
        ("-n 64 -c 64 -H 28 -W 28 -k 64 -y 1 -x 3 -p 0 -q 1", "cost"),
        ("-n 1 -c 512 -H 4 -W 4 -k 512 -y 5 -x 5 -p 2 -q 2", "cost"),  # the filters' points outweigh the rest
        ("-n 64 -c 256 -H 28 -W 28 -k 256 -y 1 -x 1", "no transforms"),
        ("-n 64 -c 256 -H 28 -W 28 -k 256 -y 9 -x 9", "no transforms"),
    ],
)
def test_filters_that_save_too_little_are_declined(flags, reason):
    assert reason in ConvWinograd().why_not(parsed(f"{flags} -F 1"), TARGET)


@pytest.mark.parametrize("way", [1, 2, 4])
@pytest.mark.parametrize("window", ["-y 5 -x 5 -p 2 -q 2", "-y 7 -x 1 -p 3 -q 0"])
def test_the_default_for_a_large_layer_has_the_largest_tile(window, way):
    problem = parsed(f"-n 64 -c 96 -H 35 -W 35 -k 96 {window} -F {way}")
    assert ConvWinograd().space(problem, TARGETS["sm_90"])[0]["tile"] == 4


def test_a_long_sum_is_always_split():
    problem = parsed("-n 128 -c 256 -H 56 -W 56 -k 256 -y 5 -x 5 -p 2 -q 2 -F 4")
    assert min(params["splits"] for params in ConvWinograd().space(problem, TARGET)) > 1


@pytest.mark.slow
def test_sweeps_draw_other_filters_and_no_gain_is_too_large():
    solver = ConvWinograd()
    taken = list(islice(problems_for(solver, TARGET, Random(0)), 30))
    assert {p.filter for p in taken} > {(3, 3)}
    for p in taken:
        for params in {params["tile"]: params for params in solver.space(p, TARGET)}.values():
            assert solver.plan(p, TARGET, params).error_gain <= MAX_ERROR_GAIN
