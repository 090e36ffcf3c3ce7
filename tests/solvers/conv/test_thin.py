"""ConvThinPointwise on the CPU, and what the GPUs' compilers make of it."""

import pytest

from finfarm.formats import parse_problem
from finfarm.problems import TARGETS
from finfarm.solvers.conv.thin import ConvThinPointwise

THIN = ConvThinPointwise()


def layer(flags):
    return parse_problem(f"convfp16 -y 1 -x 1 -I NHWC -f NHWC -O NHWC {flags}")[0].problem


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "gfx1100", "gfx1201"])
@pytest.mark.parametrize(
    ("flags", "params"),
    [
        ("-c 24 -k 72 -F 1", {"rows": 16, "waves": 4, "stages": 3}),
        ("-c 104 -k 8 -F 2", {"rows": 32, "waves": 4, "stages": 2}),
    ],
)
def test_waves_go_round_their_stages_and_end_on_a_partial_tile(arch, flags, params, pool, evaluator):
    problem, target = layer(f"-n 5 -H 23 -W 23 {flags}"), TARGETS[arch].imitated(num_cu=1)
    plan = THIN.plan(problem, target, params)
    assert plan.launches[0].grid[0] * params["waves"] * params["rows"] * params["stages"] < 5 * 23 * 23
    assert evaluator.verify(problem, plan, pool.compile(plan, target)) is None


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-c 24 -k 144 -F 4", "y and dx"),
        ("-c 24 -k 144 -u 2 -v 2 -F 1", "without stride"),
        ("-c 20 -k 144 -F 1", "multiples of 8"),
        ("-c 160 -k 960 -F 1", "weights"),
        ("-c 64 -k 256 -F 2", "whole lines"),
        ("-c 2040 -k 8 -F 1", "shared memory"),
    ],
)
def test_declines_with_the_reason(flags, reason):
    assert reason in THIN.why_not(layer(flags), TARGETS["sm_90"])
