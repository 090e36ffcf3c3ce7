"""ConvThinPointwise, on what the random sweep does not reach."""

import pytest

from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.solvers.conv.thin.solver import ConvThinPointwise
from tests.solvers.spelling import LAST

LAYER = f"convfp16 -y 1 -x 1 {LAST}"


@pytest.mark.full
@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "gfx1100", "gfx1201"])
@pytest.mark.parametrize(
    ("flags", "params"),
    [
        ("-c 24 -k 72 -F 1", {"rows": 16, "waves": 4, "stages": 3}),
        ("-c 104 -k 8 -F 2", {"rows": 32, "waves": 4, "stages": 2}),
    ],
)
def test_waves_go_round_their_stages_and_end_on_a_partial_tile(arch, flags, params, verify):
    if not TARGETS[arch].has("async_copy"):
        params = {**params, "stages": 2}
    plan = verify("ConvThinPointwise", f"{LAYER} -n 5 -H 23 -W 23 {flags}", arch, num_cu=1, **params)
    assert plan.launches[0].grid[0] * params["waves"] * params["rows"] * params["stages"] < 5 * 23 * 23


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
    (request,) = parse_problem(f"{LAYER} {flags}")
    assert reason in ConvThinPointwise().why_not(request.problem, TARGETS["sm_90"])
