from dataclasses import replace

import numpy as np
import pytest

from finfarm.core import TARGETS, DType
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.conv.winograd.solver import POINTS, ConvWinograd, transforms
from finfarm.tuning.records import Verdict

TARGET = TARGETS["sm_90"].imitated()


def layer(direction, channels=32, size=12, pad=1):
    image, out = (size, size), (size + 2 * pad - 2,) * 2
    return Conv(direction, DType.FP32, 2, channels, channels, image, (3, 3), out, (pad, pad), (1, 1), (1, 1))


@pytest.mark.parametrize("tile", POINTS)
def test_the_transforms_filter(tile):
    a, b, g = transforms(tile)
    random = np.random.default_rng(tile)
    x, w = random.normal(size=tile + 2), random.normal(size=3)
    np.testing.assert_allclose(a.T @ (g @ w * (b @ x)), np.correlate(x, w), atol=1e-13)


@pytest.mark.parametrize(
    "direction", [Direction.FORWARD, *(pytest.param(d, marks=pytest.mark.full) for d in list(Direction)[1:])]
)
def test_the_error_bound_holds_and_is_not_idle(direction, pool, evaluator):
    problem, solver = layer(direction), ConvWinograd()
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
    ],
)
def test_sums_too_short_for_the_bound_are_declined(problem):
    assert "error bound" in ConvWinograd().why_not(problem, TARGET)


def test_a_layer_whose_points_would_fill_the_device_is_declined():
    huge = replace(layer(Direction.FORWARD, channels=1024, size=128), n=240)
    assert "GiB" in ConvWinograd().why_not(huge, TARGET)
