"""Sizes that were never tuned run on another size's dynamic winner."""

import re
from copy import deepcopy

import pytest

import finfarm
from finfarm.db import Store
from finfarm.formats import parse_problem
from finfarm.jobs.exchange.bundling import gather, save
from finfarm.jobs.exchange.selection import Selection
from finfarm.runtime import internals
from finfarm.solvers import registry
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.records import Baseline, Candidate, Measurement, Outcome, Verdict
from tests.torch.support import DEVICE, assert_agree

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:finfarm")]

COMMAND = "conv -n 2 -c 4 -H 6 -W 6 -k 8 -y 3 -x 3 -p 1 -q 1 -F 1"
LABEL = "ConvDirectDynamic (not verified on this size)"


@pytest.fixture
def tuned(tmp_path, pool, evaluator, monkeypatch):
    """Stores a dynamic winner at 1 ms. After that, nothing can be compiled."""

    def store_winner(vendor_ms):
        solver, problem, target = (
            registry()["ConvDirectDynamic"],
            parse_problem(COMMAND)[0].problem,
            evaluator.info.target,
        )
        params = solver.space(problem, target)[0]
        winner = Candidate(solver.name, params, solver.plan(problem, target, params))
        with Store(db := tmp_path / "finfarm.db") as store:
            tuning = store.tuning(problem, evaluator.info)
            store.record(
                tuning, Outcome(winner, Measurement(Verdict.OK, 1.0), pool.compile(winner.plan, target))
            )
            store.set_baseline(tuning, Baseline("a library", Measurement(Verdict.OK, vendor_ms)))
            bundle = save(gather(store, Selection())[0], str(tmp_path / "winners.bundle"))
        monkeypatch.delattr(CompilePool, "submit")
        return {"db": db, "bundle": bundle}

    return store_winner


def rows_on_other_sizes(torch, wrap):
    theirs = torch.nn.Conv2d(4, 8, 3, padding=1, bias=False).to(DEVICE)
    ours = wrap(deepcopy(theirs))
    with torch.no_grad():
        for shape in ((3, 4, 5, 9), (5, 4, 11, 7)):
            x = torch.randn(shape, device=DEVICE)
            assert_agree([ours(x)], [theirs(x)])
    return [(row.solver, row.reason) for row in finfarm.torch.report().rows]


@pytest.mark.parametrize(
    ("source", "vendor_ms", "row"),
    [
        ("db", 2.0, (LABEL, None)),
        ("bundle", 2.0, (LABEL, None)),
        ("db", 0.5, (None, "the vendor's kernel is faster")),
    ],
)
def test_eager(torch, tuned, source, vendor_ms, row):
    def wrap(model):
        finfarm.torch.apply(model, **{source: tuned(vendor_ms)[source]})
        return model

    assert rows_on_other_sizes(torch, wrap) == [row] * 2


def test_compiled_with_symbolic_shapes(torch, tuned, monkeypatch):
    from finfarm.torch.backend import backend

    monkeypatch.setattr(internals, "compile_with_inductor", lambda module, *_: module)
    torch.compiler.reset()
    options = {"db": tuned(2.0)["db"], "strict": True}
    rows = rows_on_other_sizes(
        torch, lambda model: torch.compile(model, backend=backend, dynamic=True, options=options)
    )
    assert rows == [(LABEL, None)] * 2


def test_a_graph_with_symbolic_shapes_tunes_once_for_all_sizes(torch, monkeypatch, tmp_path, capfd):
    from finfarm.torch.backend import backend

    monkeypatch.setattr(internals, "compile_with_inductor", lambda module, *_: module)
    options = {"db": tmp_path / "finfarm.db", "budget": 0.001, "baseline": False, "strict": True}
    for _ in range(2):
        torch.compiler.reset()
        rows = rows_on_other_sizes(
            torch, lambda model: torch.compile(model, backend=backend, dynamic=True, options=options)
        )
    assert re.findall("tuning .*", capfd.readouterr().err) == ["tuning 1 problem for sizes that change, once"]
    assert [re.sub(r"^\w+Dynamic", "", solver) for solver, _ in rows] == ["", " (not verified on this size)"]
