from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finfarm.core import TARGETS
from finfarm.core.registry import operation_of
from finfarm.formats import parse_problem
from finfarm.operations.conv.operation import ConvOperation
from finfarm.solvers import applicable
from finfarm.tuning.predict import Example, hints, predict, similar_archs
from tests.simulation import Atomic, Plain, Scratch, conv

TARGET = TARGETS["gfx942"]


def example(c, *ranking):
    return Example(
        ConvOperation().shape(conv(c).problem), [(name, {"tile": tile}, time) for name, tile, time in ranking]
    )


def ranked(c, *examples):
    found = predict(conv(c).problem, TARGET, examples, solvers=[Plain(), Scratch(), Atomic()])
    return [(each.solver, each.params["tile"]) for each in found]


def test_nearer_examples_count_for_more():
    small = example(8, ("Atomic", 2, 1), ("Scratch", 4, 1.2))
    large = example(128, ("Scratch", 64, 1), ("Atomic", 32, 1.2))
    assert ranked(16, small, large) == [("Atomic", 2), ("Scratch", 4), ("Plain", 1)]
    assert ranked(64, small, large) == [("Scratch", 64), ("Atomic", 32), ("Plain", 1)]


def test_a_narrow_win_does_not_outweigh_a_rout():
    near, far = (
        example(16, ("Atomic", 1, 1), ("Scratch", 1, 1.01)),
        example(64, ("Scratch", 1, 1), ("Atomic", 1, 3)),
    )
    assert ranked(24, near, far)[0][0] == "Scratch"


def test_a_solver_that_was_too_slow_to_time_ranks_below_one_never_tried():
    near = replace(example(16, ("Scratch", 8, 1)), beaten=["Plain"])
    far = example(128, ("Plain", 64, 1), ("Scratch", 64, 1.1))
    assert [name for name, _ in ranked(16, near, far)] == ["Scratch", "Atomic", "Plain"]


def test_with_no_examples_precedence_decides(monkeypatch):
    monkeypatch.setattr(Atomic, "precedence", 1)
    monkeypatch.setattr(Plain, "precedence", -1)
    assert ranked(16) == [("Atomic", 1), ("Scratch", 1), ("Plain", 1)]


def test_a_space_is_built_only_when_its_solver_is_reached(monkeypatch):
    monkeypatch.setattr(Plain, "space", lambda *_: pytest.fail("built"))
    examples = [example(16, ("Atomic", 8, 1), ("Scratch", 8, 1.2), ("Plain", 8, 1.3))]
    found = predict(
        conv().problem, TARGET, examples, lambda each: each.plan.deterministic, [Plain(), Scratch(), Atomic()]
    )
    assert next(found).solver == "Scratch"


def test_similar_archs_come_nearest_first():
    archs = ["cpu", "gfx803", "gfx906", "gfx942", "gfx950", "sm_90"]
    assert similar_archs(TARGETS["gfx942"], archs) == ["gfx942", "gfx950", "gfx906", "sm_90"]
    assert similar_archs(TARGETS["cpu"], archs) == ["cpu"]


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(
        ["convfp16 -c 64 -H 14 -W 14 -k 32 -F 1", "conv -c 8 -k 8 -g 8 -F 4", "bnorm -m 1 --forw 1"]
    ),
    st.sampled_from(["gfx942", "gfx1100", "sm_90"]),
    st.integers(1, 300),
    st.integers(-3, 1000),
)
def test_whatever_an_example_holds_the_answer_is_valid(command, arch, n, value):
    problem, target = replace(parse_problem(command)[0].problem, n=n), TARGETS[arch]
    solvers = applicable(problem, target)
    spaces = {solver.name: solver.space(problem, target) for solver in solvers}
    ranking = [(name, dict.fromkeys([*space[0], "gone"], value), 1.0) for name, space in spaces.items()]
    examples = [Example(operation_of(problem).shape(problem), [("Gone", {}, 0.5), *ranking])]
    predicted = [(each.solver, each.params) for each in predict(problem, target, examples)]
    assert {name for name, _ in predicted} == spaces.keys()
    assert all(
        params in spaces[name] for name, params in predicted + hints(problem, target, solvers, examples)
    )
