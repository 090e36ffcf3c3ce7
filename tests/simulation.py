"""Toy solvers on a simulated card, so that the jobs are tested in milliseconds with times that are known."""

from concurrent.futures import Future
from contextlib import nullcontext
from math import inf, log2
from types import SimpleNamespace

import pytest

from finfarm.backends.base import CodeObject, DeviceInfo, Resources
from finfarm.core import Target
from finfarm.core.plan import Build, Launch, Plan
from finfarm.formats import parse_problem
from finfarm.jobs.find import neighbours
from finfarm.jobs.tune import tuner as tune
from finfarm.operations.conv.problem import Conv
from finfarm.solvers import Solver, _solvers, registry
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.records import Measurement, Verdict, Verified

GLANCE = 1e-9


def conv(c=16, n=2, flags=""):
    [request] = parse_problem(f"conv -n {n} -c {c} -H 8 -W 8 -k 8 -y 1 -x 1 -F 1 {flags}")
    return request


class Toy(Solver[Conv]):
    """Fastest with a tile of half the channels. `version` stands for the kernel's source."""

    kind = Conv
    version, cost, workspace, deterministic = 1, 1.0, 0, True

    def space(self, problem, target):
        return [{"tile": 2**power} for power in range(8) if 2**power <= problem.c]

    def plan(self, problem, target, params):
        macros = {
            "TILE": params["tile"],
            "SOLVER": self.name,
            "COST": str(self.cost),
            "VERSION": self.version,
        }
        launch = Launch(Build.of("prelude/common.h", macros), "toy", (1, 1, 1), 64, ())
        return Plan((launch,), self.workspace, self.deterministic)


class Plain(Toy):
    cost = 3.0


class Scratch(Toy):
    cost, workspace = 2.0, 4096


class Atomic(Toy):
    workspace, deterministic = 1024, False


class Pool(nullcontext):
    workers = 1

    def __init__(self, compiler):
        super().__init__(self)
        self.compiler, self.compiled = compiler, []

    def submit(self, build, target):
        self.compiled.append(build)
        binary = repr((build, self.compiler.toolchain)).encode()
        future = Future()
        future.set_result(
            CodeObject(binary, target.arch, (Resources("toy", 24, 512, 0),), self.compiler.toolchain)
        )
        return future


class Card(Evaluator):
    """`tried` lists (channels, solver, tile) for each evaluation. Those that `wrong` accepts fail.

    Those that `subtly_wrong` accepts fail only the full trials.
    """

    bandwidth = 1e12

    def __init__(self, arch="gfx942", num_cu=304, name="Simulated"):
        super().__init__()
        self.info = DeviceInfo(Target.parse(arch, num_cu), name, "simulated", 2**36, 2**20, 1e9)
        self.tried, self.slowdown, self.wrong = [], 1.0, lambda solver, tile: False
        self.subtly_wrong = lambda solver, tile: False

    def prepare(self, problem):
        pass

    def evaluate(self, problem, plan, objects, best_ms=inf):
        macros = dict(plan.builds[0].defines)
        self.tried.append((problem.c, macros["SOLVER"], macros["TILE"]))
        return self._measure(problem, plan)

    def race(self, problem, entries):
        return [self._measure(problem, entry.plan) for entry in entries]

    def verify_all(self, problem, entries):
        return [self.verify(problem, entry.plan, entry.objects) for entry in entries]

    def verify(self, problem, plan, objects):
        macros = dict(plan.builds[0].defines)
        if self.subtly_wrong(macros["SOLVER"], macros["TILE"]):
            return Measurement(Verdict.WRONG_RESULT, evidence="y[0] is 0, not nan")
        return None

    def _measure(self, problem, plan):
        macros = dict(plan.builds[0].defines)
        if self.wrong(macros["SOLVER"], macros["TILE"]):
            return Measurement(Verdict.WRONG_RESULT, evidence="y[0] is 1, not 2")
        misfit = abs(log2(2 * macros["TILE"] / problem.c))
        time_ms = self.slowdown * float(macros["COST"]) * (1 + misfit / 10)
        return Measurement(Verdict.OK, time_ms, 0.001, verified=Verified.QUICK)


@pytest.fixture
def toys(monkeypatch, tmp_path):
    """The registry, holding the toy solvers alone, with no shipped winners."""
    (tmp_path / "none.jsonl").touch()
    monkeypatch.setattr(neighbours, "SHIPPED", tmp_path / "none.jsonl")
    solvers = registry()
    solvers.clear()
    solvers.update({toy.__name__: toy() for toy in (Plain, Scratch, Atomic)})
    yield solvers
    _solvers.cache_clear()


@pytest.fixture
def compiler(monkeypatch):
    compiler = SimpleNamespace(toolchain="cc 1")
    monkeypatch.setattr(tune, "compiler", lambda platform: compiler)
    return compiler


@pytest.fixture
def tuner(store, toys, compiler):
    """A tuner on a simulated gfx942."""
    return tune.Tuner(store, Pool(compiler), Card())
