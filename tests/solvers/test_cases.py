"""Shapes on which other libraries went wrong. Every solver that applies must get them right."""

from math import prod

import pytest

from finfarm.core import TARGETS
from finfarm.core.plan import Scalar
from finfarm.formats import parse_problem
from finfarm.solvers import applicable
from finfarm.tuning.records import Candidate
from finfarm.tuning.sweep import Case, sweep

SHAPES = [
    "conv --spatial_dim 3 -n 8 -c 32 --in_d 1 -H 18 -W 18 -k 32 --fil_d 1 -y 1 -x 1 -F 2",
    "convfp16 -n 4 -c 16 -H 17 -W 17 -k 16 -y 1 -x 7 -p 0 -q 3 -F 4",
    "conv -n 2 -c 8 -H 2 -W 2 -k 4 -y 1 -x 1 -u 2 -v 2 -F 2",
    "convfp16 -n 3 -c 16 -H 8 -W 12 -k 16 -y 1 -x 1 -u 2 -v 2 -F 2",
    "convfp16 -n 1 -c 16 -H 7 -W 7 -k 16 -y 1 -x 1 -F 1",
    "convfp16 -m trans -n 1 -c 4 -H 9 -W 9 -k 8 -y 2 -x 2 -u 2 -v 2 -F 1",
    "convfp16 -n 2 -c 64 -H 14 -W 14 -k 64 -p 1 -q 1 -g 32 -F 0",
    "convbfp16 -n 64 -c 3 -H 14 -W 14 -k 16 -y 14 -x 14 -u 14 -v 14 -F 1",
    "convint8 --spatial_dim 3 -n 1 -c 8 --in_d 8 -H 8 -W 8 -k 4 --pad_d 1 -p 1 -q 1 -F 1",
    "bnorm -n 16 -c 96 -H 35 -W 35 -m 1 --forw 0 -b 1 -r 1",
    "bnorm -n 64 -c 512 -H 1 -W 1 -m 0 --forw 1 -r 1",
    "bnorm -n 2 -c 64 -H 32 -W 32 -m 1 --forw 1 -s 1",
]
HUGE = [
    "convbfp16 -n 32768 -c 3 -H 14 -W 14 -k 1024 -y 14 -x 14 -u 14 -v 14 -F 1",
    "convfp16 -n 4097 -c 2 -H 512 -W 512 -k 2 -y 8 -x 8 -u 8 -v 8 -F 1",
    "convfp16 -n 240 -c 1024 -H 162 -W 92 -k 1024 -p 1 -q 1 -F 4 -I NHWC -f NHWC -O NHWC",
    "bnormfp16 -n 70 -c 32 -D 100 -H 100 -W 100 -m 1 --forw 1 -r 1",
]


def defaults(command, target):
    return [
        Case(request.problem, Candidate(solver.name, params, solver.plan(request.problem, target, params)))
        for request in parse_problem(command)
        for solver in applicable(request.problem, target)
        for params in solver.space(request.problem, target)[:1]
    ]


@pytest.mark.full
@pytest.mark.parametrize("arch", ["sm_90", "gfx90a"])
@pytest.mark.parametrize("command", SHAPES)
def test_every_solver_is_right(command, arch, pool, evaluator):
    target = TARGETS[arch].imitated(num_cu=4)
    results = {
        case.candidate.solver + case.problem.key: failure
        for case, failure in sweep(defaults(command, target), target, pool, evaluator)
    }
    assert results
    assert not {name: failure for name, failure in results.items() if failure}


@pytest.mark.parametrize("arch", ["sm_90", "gfx906", "gfx942", "gfx1100"])
@pytest.mark.parametrize("command", HUGE)
def test_huge_problems_are_planned_within_the_launch_limits(command, arch):
    cases = defaults(command, TARGETS[arch])
    assert cases
    for launch in (launch for case in cases for launch in case.candidate.plan.launches):
        assert launch.grid[0] < 2**31 and max(launch.grid[1:]) < 2**16
        assert prod(launch.grid) * launch.threads < 2**32  # HIP's limit
        assert all(
            abs(arg.value) < 2**31 for arg in launch.args if isinstance(arg, Scalar) and arg.ctype == "int"
        )
