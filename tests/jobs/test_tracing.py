"""A dynamic solver's traced plan is its plan, on exactly the sizes that it takes."""

from math import gcd
from random import Random

import pytest
from pydantic import TypeAdapter

from finfarm.core import TARGETS, RefusedError
from finfarm.core.expression import formula, tracing
from finfarm.core.plan import Build, Launch, Plan
from finfarm.core.registry import operation_of
from finfarm.core.signature import Signature
from finfarm.formats import parse_problem
from finfarm.jobs.resizing import resized_plan, traced
from finfarm.runtime.bundle import Winner
from finfarm.runtime.formula import Formula
from finfarm.runtime.traced import Traced
from finfarm.solvers import is_dynamic, registry
from finfarm.tuning.sweep import cases

STORED = TypeAdapter(tuple[Formula, Plan])


def winner_of(problem, name, params, plan):
    return Winner(Signature.of(problem), name, params, 1.0, False, plan, ())


@pytest.mark.parametrize(
    ("arch", "count"),
    [("sm_90", 2), *(pytest.param(arch, 100, marks=pytest.mark.full) for arch in ("sm_90", "gfx942"))],
)
@pytest.mark.parametrize("name", list(filter(is_dynamic, registry())))
def test_a_traced_plan_is_the_solvers(name, arch, count):
    target, random = TARGETS[arch], Random(0)
    for case in cases(registry()[name], target, 0, count):
        problem, tuned, operation = case.problem, case.candidate, operation_of(case.problem)
        found = traced(winner_of(problem, name, tuned.params, tuned.plan), target).formula
        stored = STORED.validate_json(STORED.dump_json((found, tuned.plan)))
        plan_for = Formula.function(*stored)
        larger = [
            operation.resized(problem, n, tuple(scale * size + random.randrange(9) for size in problem.image))
            for n, scale in ((problem.n, 1), (7, 3), (2**31, 1))
        ]
        for other in (*operation.edge_sizes(problem), *larger):
            plan = resized_plan(name, tuned.params, tuned.plan, other, target)
            assert plan_for(other.n, *other.image) == plan, (problem.key, other.key)


def test_what_needs_a_value_leaves_a_guard():
    with tracing(__name__.partition(".")[0]) as trace:
        a, b = trace.size("a", 12), trace.size("b", 5)
        values = (gcd(a, 8), max(a, b) - 1 if b < 7 else 0)
    assert formula(values[1]) == "(a max b) - 1"
    function = Traced(None, trace, (a, b), (), values).formula.function((4, 0))
    assert [function(*sizes) for sizes in ((12, 6), (12, 7), (4, 5))] == [(4, 11), None, None]


@pytest.mark.parametrize(
    ("size", "message"),
    [(lambda n: f"Count({n})", "text of a macro"), (lambda n: int(n / 2), "integer arithmetic")],
)
def test_a_solver_that_cannot_be_traced_is_refused(size, message, monkeypatch):
    def plan(problem, *_):
        return Plan((Launch(Build.of("a", {"N": size(problem.n)}), "a", (1, 1, 1), 64, ()),))

    [request] = parse_problem("conv -n 2 -F 1")
    monkeypatch.setattr(registry()["ConvDirectDynamic"], "plan", plan)
    with pytest.raises(RefusedError, match=message):
        traced(winner_of(request.problem, "ConvDirectDynamic", {}, plan(request.problem)), TARGETS["sm_90"])
