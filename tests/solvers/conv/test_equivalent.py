"""Patch-cutting first layers, through every matrix solver that rewrites them."""

import pytest

from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.solvers import applicable
from finfarm.solvers.conv.equivalent import rows_as_channels
from finfarm.tuning.records import Candidate
from finfarm.tuning.sweep import Case, sweep
from tests.solvers.spelling import LAST

SHAPES = [
    "convfp16 -n 3 -c 3 -H 32 -W 48 -k 24 -y 16 -x 16 -u 16 -v 16",
    "convbfp16 -n 2 -c 3 -H 28 -W 42 -k 16 -y 14 -x 14 -u 14 -v 14",
    "convfp16 -n 2 -c 2 -H 9 -W 32 -k 16 -y 3 -x 8 -p 1 -u 2 -v 8",
]


def problems(shape):
    return [request.problem for layout in ("", LAST) for request in parse_problem(f"{shape} -F 0 {layout}")]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_and_the_bytes_are_the_same(shape):
    for problem in problems(shape):
        view = rows_as_channels(problem)
        assert view.c >= 8 and view.x_last and view.flops == problem.flops
        assert [tensor.size for tensor in view.tensors] == [tensor.size for tensor in problem.tensors]


@pytest.mark.full
@pytest.mark.parametrize("shape", SHAPES)
def test_the_results_are_right(shape, pool, evaluator):
    target = TARGETS["sm_90"].imitated()
    todo = [
        Case(problem, Candidate(solver.name, params, solver.plan(problem, target, params)))
        for problem in problems(shape)
        for solver in applicable(problem, target)
        if solver.name.startswith(("ConvHopper", "ConvImplicitGemm"))
        for params in solver.space(problem, target)[:1]
    ]
    assert len(todo) >= 8
    assert not [(case, failure) for case, failure in sweep(todo, target, pool, evaluator) if failure]
