from dataclasses import replace
from types import SimpleNamespace

import pytest

from finfarm import solvers
from finfarm.core import TARGETS, RefusedError
from finfarm.core.signature import Signature, UnknownProblem
from finfarm.jobs.solvers import applicability
from finfarm.operations.epilogue import Epilogue
from finfarm.tuning.sweep import cases
from tests.simulation import Plain, conv

TARGET = TARGETS["gfx942"]


class Lazy(Plain):
    def space(self, problem, target):
        yield from super().space(problem, target)


def test_a_space_may_be_a_generator(toys):
    toys["Lazy"] = Lazy()
    counts = {each.solver: each.configurations for each in applicability(conv()).solvers}
    assert counts["Lazy"] == counts["Plain"] > 1
    assert len(list(cases(toys["Lazy"], TARGET, 0, 3))) == 3


@pytest.mark.parametrize(
    ("change", "name"), [({"epilogue": Epilogue(add=True)}, "epilogue"), ({"tf32": True}, "tf32")]
)
def test_a_solver_gets_only_the_additions_that_it_supports(change, name):
    problem, aware = (
        replace(conv().problem, **change),
        type("Aware", (Plain,), {"supports": frozenset([name])}),
    )
    assert solvers.why_not(Plain(), problem, TARGET) == f"it does not support {name}"
    assert solvers.why_not(aware(), problem, TARGET) is None


def test_a_solver_of_an_unknown_kind_is_refused_by_name(monkeypatch):
    stray = type("Stray", (Plain,), {"kind": dict})
    monkeypatch.setattr(solvers, "entry_points", lambda group: [SimpleNamespace(load=lambda: stray)])
    solvers._solvers.cache_clear()
    with pytest.raises(RefusedError, match=r"Stray has the kind .*dict"):
        solvers.registry()


def test_a_stored_problem_with_an_unknown_field_is_not_read_as_the_plain_one():
    problem = replace(conv().problem, epilogue=Epilogue(bias=True))
    stored = Signature.of(problem).json()
    assert Signature.read(stored).problem() == problem
    for fields in (stored["fields"], stored["fields"]["epilogue"]):
        fields["later"] = 1
        unknown = Signature.read(stored).problem()
        assert isinstance(unknown, UnknownProblem) and not solvers.applicable(unknown, TARGET)
        del fields["later"]
