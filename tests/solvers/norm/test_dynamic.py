"""The norms' dynamic forms: one set of code objects serves every batch and image."""

import os

import pytest

from finfarm.core import TARGETS, RefusedError
from finfarm.formats import parse_problem
from finfarm.solvers import registry, why_not
from finfarm.tuning.sweep import cases
from tests.solvers.resized import wrong_sizes

NAMES = [name for name, solver in registry().items() if solver.dynamic and "Norm" in name]


@pytest.mark.slow
def test_teams_take_ragged_planes_in_several_rounds(pool, evaluator):
    solver, target = registry()["GroupNormTeamDynamic"], TARGETS["gfx942"].imitated(3)
    [request] = parse_problem("groupnormfp16 -n 2 -c 8 -H 181 -W 183 -g 4 -m 1 -F 1 --epilogue silu")
    params = solver.space(request.problem, target)[0] | {
        "planes": 2,
        "threads": 256,
        "per_cu": 2,
        "load": 125,
    }
    assert not wrong_sizes(solver, request.problem, params, target, pool, evaluator)


@pytest.mark.full
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", NAMES)
def test_random_problems_are_right_on_the_edges(name, arch, pool, evaluator):
    solver, target = registry()[name], TARGETS[arch].imitated(4)
    for case in cases(solver, target, 1, int(os.environ.get("SWEEP_COUNT", 2))):
        assert not wrong_sizes(solver, case.problem, case.candidate.params, target, pool, evaluator)


@pytest.mark.parametrize(
    ("name", "command", "reason"),
    [
        ("BatchNormSplitDynamic", "bnorm -n 2 -c 8 -H 4 -W 4 -m 0 --forw 1", "one mean a channel"),
        ("BatchNormSplitDynamic", "bnorm -n 256 -c 8 -H 1024 -W 1024 -m 1 --forw 1", "32-bit"),
        ("GroupNormSplit", "groupnorm -n 99999999999 -c 32 -H 1 -W 1 -g 1 -F 1", "more means"),
    ],
)
def test_limits(name, command, reason):
    assert reason in why_not(registry()[name], parse_problem(command)[0].problem, TARGETS["sm_90"])


def test_a_block_refuses_a_size_whose_sums_would_be_too_long():
    solver, target = registry()["GroupNormBlockDynamic"], TARGETS["sm_90"]
    small, large = (
        parse_problem(f"groupnorm -n 1 -c 8 -H {h} -W 4096 -g 1 -F 1")[0].problem for h in (1, 4096)
    )
    with pytest.raises(RefusedError, match="more than 2048 vectors"):
        solver.plan(large, target, solver.space(small, target)[0])
