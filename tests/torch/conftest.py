from functools import cache
from types import SimpleNamespace

import pytest

from finfarm.core import Role
from finfarm.core.plan import Plan
from finfarm.core.registry import reference
from finfarm.db import Store
from finfarm.formats import read_inputs
from finfarm.runtime import native
from finfarm.runtime.libraries import torch_type
from finfarm.solvers import applicable
from finfarm.tuning.records import Baseline, Candidate, Measurement, Outcome, Verdict
from tests.torch.support import DEVICE


@pytest.fixture(autouse=True)
def torch(monkeypatch, request):
    """With a router, winners and a report of the test's own."""
    torch = pytest.importorskip("torch")
    from finfarm.torch import coverage, router, winners

    keys = ["CPU"] if DEVICE == "cpu" else ["CUDA", "CPU"]
    uses_native = DEVICE == "cuda" or "language" in request.fixturenames
    routing = cache(lambda: router.Routing(native.module() if uses_native else None, keys))
    monkeypatch.setattr(router, "routing", routing)
    monkeypatch.setattr(winners, "sources", [])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    winners._find.cache_clear()
    coverage.ledger.__init__()
    torch.manual_seed(0)
    yield torch
    if routing.cache_info().currsize:
        routing().close()


def first_default(problem, target):
    """On a GPU, of the most advanced solver. On the CPU, of the one that is quickest to compile."""
    solver = max(
        applicable(problem, target), key=lambda s: s.precedence if DEVICE == "cuda" else -s.precedence
    )
    params = solver.space(problem, target)[0]
    return Candidate(solver.name, params, solver.plan(problem, target, params))


@pytest.fixture
def stored(tmp_path, pool, evaluator):
    """Stores each problem's first default as its winner at 1 ms, which is quicker than tuning."""

    def add(commands, vendor_ms=lambda problem: 2.0):
        target = evaluator.info.target
        chosen = {
            each.problem: first_default(each.problem, target) for each in read_inputs(commands).requests
        }
        for candidate in chosen.values():
            for build in candidate.plan.builds:
                pool.submit(build, target)
        with Store(tmp_path / "finfarm.db") as store:
            for problem, each in chosen.items():
                tuning = store.tuning(problem, evaluator.info)
                store.record(
                    tuning, Outcome(each, Measurement(Verdict.OK, 1.0), pool.compile(each.plan, target))
                )
                store.set_baseline(tuning, Baseline("a library", Measurement(Verdict.OK, vendor_ms(problem))))
        return tmp_path / "finfarm.db"

    return add


@pytest.fixture
def all_tuned(torch, monkeypatch, request):
    """Gives every problem that `wins` accepts a winner, with no database.

    On a GPU that is a real kernel. On the CPU it is the problem's float64 reference, which needs no compiling.
    """
    from finfarm.torch import winners

    pool = request.getfixturevalue("pool") if DEVICE == "cuda" else None

    def find(problem, device):
        if not source.wins(problem):
            return None
        solver, plan, binaries = "Reference", Plan(()), []
        if pool:
            candidate = first_default(problem, device.target)
            solver, plan = candidate.solver, candidate.plan
            binaries = [code.binary for code in pool.compile(plan, device.target)]
        times = {"time_ms": 1.0, "vendor_ms": 2.0, "vendor_is_faster": False, "verified": True}
        winner = SimpleNamespace(solver=solver, plan=plan, **times)
        return winner, SimpleNamespace(code_of=lambda _: binaries)

    def reference_kernel(device, problem, *_):
        def run(**given):
            read = [t for t in problem.tensors if t.role is not Role.OUT]
            assert [(given[t.name].shape, given[t.name].dtype) for t in read] == [
                (t.shape, torch_type(t.dtype)) for t in read
            ]
            arrays = {t.name: given[t.name].detach().double().numpy() for t in read}
            found = reference(problem, arrays, {name: given[name] for name in problem.scalars})
            for t in problem.tensors:
                if t.role is Role.OUT:
                    given[t.name] = torch.empty_strided(t.shape, t.strides, dtype=torch_type(t.dtype))
                if t.role is not Role.IN:
                    given[t.name].detach().copy_(torch.tensor(found[t.name].copy()))
            return given

        return run

    source = SimpleNamespace(name="all", find=find, find_resized=lambda *_: None, wins=lambda problem: True)
    monkeypatch.setattr(winners, "source", lambda db, bundle: source)
    if not pool:
        monkeypatch.setattr(winners, "Kernel", reference_kernel)
    return source
