"""Tune one problem: compile ahead in the pool while the device verifies and times, then race the finalists."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import Any

from finfarm.backends.base import CodeObject, CompileError
from finfarm.core import Problem, Target
from finfarm.solvers import Params, Solver, applicable, configurations, registry
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.evaluator_process import HOPELESS, Entry
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict
from finfarm.tuning.strategy import Point, Strategy, handicaps
from finfarm.tuning.timing import CONTENDER

FINALISTS = 4
SPILL_LIMIT = 128  # bytes a thread; a kernel that spills more does not win
FALLBACK_SHARE = 1 / 8  # of the fp32 peak: the most that a kernel with two loads for each product can reach


@dataclass(frozen=True)
class Pending:
    candidate: Candidate
    builds: list[Future[CodeObject]]
    opener: bool  # a default or a hint, which is tried whatever the budget
    started: float = field(default_factory=time.monotonic)


class Configurations:
    """All that a search may try, and the strategy that orders them."""

    def __init__(
        self,
        problem: Problem,
        target: Target,
        solvers: Sequence[Solver[Any]],
        hints: Sequence[tuple[str, Params]],
    ) -> None:
        self._problem, self._target, self._hints = problem, target, hints
        self._solvers = {solver.name: solver for solver in solvers}
        self._spaces = {solver.name: configurations(solver, problem, target) for solver in solvers}
        precedences = {solver.name: solver.precedence for solver in solvers}
        self.strategy = Strategy(self._spaces, handicaps(precedences, dict(hints)))

    def locate(self, name: str, params: Params) -> Point | None:
        return (name, self._spaces[name].index(params)) if params in self._spaces.get(name, ()) else None

    def candidate(self, point: Point) -> Candidate:
        name, params = point[0], self._spaces[point[0]][point[1]]
        return Candidate(name, params, self._solvers[name].plan(self._problem, self._target, params))

    def openers(self) -> list[Point]:
        """Claim the hints and each solver's default, unless they are taken."""
        points = [*(self.locate(*hint) for hint in self._hints), *self.strategy.defaults()]
        return [point for point in points if point and self.strategy.claim(point)]


def search(
    problem: Problem,
    pool: CompilePool,
    evaluator: Evaluator,
    *,
    budget: float,
    solvers: Sequence[Solver[Any]] = (),
    known: Sequence[Outcome] = (),
    hints: Sequence[tuple[str, Params]] = (),
) -> Iterator[Outcome]:
    """Yield each outcome at once, and the finalists a second time with their final times.

    `solvers` are by default all that apply. `known` outcomes are not tried again. The hints and each solver's
    default come first. The search ends when `budget` seconds have passed and some candidate has verified, or
    when every one has been tried.
    """
    target = evaluator.info.target
    evaluator.admit(problem, target)
    choices = Configurations(problem, target, solvers or applicable(problem, target), hints)
    strategy, locate = choices.strategy, choices.locate

    def start(point: Point, *, opener: bool = False, best_ms: float = inf) -> Pending:
        candidate = choices.candidate(point)
        builds = () if _hopeless(problem, evaluator, candidate, best_ms) else candidate.plan.builds
        return Pending(candidate, [pool.submit(b, target) for b in builds], opener)

    outcomes = {point: old for old in known if (point := locate(old.candidate.solver, old.candidate.params))}
    for point, old in outcomes.items():
        strategy.tell(point, old.measurement.time_ms)
    pending = {point: start(point, opener=True) for point in choices.openers()}

    end, settled = time.monotonic() + budget, len(outcomes)
    latency = 0.0  # from proposal to verdict; proposals stop early enough for their compiles to be used
    while True:
        best_ms = min((outcome.ms for outcome in outcomes.values()), default=inf)
        if time.monotonic() + latency / 2 < end or best_ms == inf:
            while len(pending) < pool.workers + 2 and (point := strategy.propose()):
                pending[point] = start(point, best_ms=best_ms)
        elif time.monotonic() > end + min(latency, budget) / 2:
            pending = {point: job for point, job in pending.items() if job.opener}
        if not pending:
            break
        evaluator.prepare(problem)
        serious = {point: job for point, job in pending.items() if not _is_fallback(job.candidate)}
        point = _first_compiled(serious if serious and best_ms == inf else pending)
        job = pending.pop(point)
        outcomes[point] = _try(problem, evaluator, job, best_ms)
        if job.builds:
            latency = time.monotonic() - job.started
        strategy.tell(point, outcomes[point].measurement.time_ms)
        yield outcomes[point]
    if len(outcomes) > settled:
        yield from _final(problem, pool, evaluator, outcomes)


def _first_compiled(pending: dict[Point, Pending]) -> Point:
    while True:
        unfinished = {point: [b for b in job.builds if not b.done()] for point, job in pending.items()}
        for point, builds in unfinished.items():
            if not builds:
                return point
        wait([build for builds in unfinished.values() for build in builds], return_when=FIRST_COMPLETED)


def _hopeless(problem: Problem, evaluator: Evaluator, candidate: Candidate, best_ms: float) -> str | None:
    """The evidence, if even a generous bound on a candidate's speed leaves it far behind the best."""
    if best_ms == inf:
        return None
    info, limit_ms = evaluator.info, HOPELESS * best_ms
    units = info.target.num_cu
    blocks = max((prod(launch.grid) for launch in candidate.plan.launches), default=units)
    if blocks < units and evaluator.floor_ms(problem) * units / blocks > limit_ms:
        return f"it occupies {blocks} of {units} compute units"
    plain_ms = 1e3 * problem.flops / (FALLBACK_SHARE * info.target.fp32_rate * units * info.clock_hz)
    if _is_fallback(candidate) and plain_ms > limit_ms:
        return f"a fallback needs {plain_ms:.3g} ms or more, and the limit was {limit_ms:.3g} ms"
    return None


def _is_fallback(candidate: Candidate) -> bool:
    return registry()[candidate.solver].precedence < 0


def _try(problem: Problem, evaluator: Evaluator, job: Pending, best_ms: float) -> Outcome:
    spared = job.opener and not _is_fallback(job.candidate)
    if not spared and (evidence := _hopeless(problem, evaluator, job.candidate, best_ms)):
        return Outcome(job.candidate, Measurement(Verdict.PRUNED, evidence=evidence))
    try:
        objects = tuple(build.result() for build in job.builds)
    except CompileError as error:
        return Outcome(job.candidate, Measurement(Verdict.COMPILE_ERROR, evidence=str(error)))
    spilled = max((used.spill_bytes for code in objects for used in code.kernels), default=0)
    if spilled > SPILL_LIMIT and not job.opener and best_ms < inf:
        return Outcome(
            job.candidate,
            Measurement(Verdict.PRUNED, evidence=f"it spills {spilled} bytes a thread"),
            objects,
        )
    return Outcome(job.candidate, evaluator.evaluate(problem, job.candidate.plan, objects, best_ms), objects)


def _leaders(outcomes: dict[Point, Outcome], count: int) -> set[Point]:
    """The fastest few, and the fastest for each kind of request: deterministic, without workspace, or both."""
    ranked = sorted((point for point in outcomes if outcomes[point].ms < inf), key=lambda p: outcomes[p].ms)
    steady = [point for point in ranked if outcomes[point].candidate.plan.deterministic]

    def lean(points: Iterable[Point]) -> list[Point]:
        return [point for point in points if not outcomes[point].candidate.plan.workspace]

    close = [point for point in ranked[:count] if outcomes[point].ms < CONTENDER * outcomes[ranked[0]].ms]
    return {*close, *steady[:1], *lean(ranked)[:1], *lean(steady)[:1]}


def _final(
    problem: Problem, pool: CompilePool, evaluator: Evaluator, outcomes: dict[Point, Outcome]
) -> Iterator[Outcome]:
    """Race until each leader owes its place to a race, not to a lucky first measurement."""
    raced: set[Point] = set()
    while not _leaders(outcomes, 1) <= raced:
        points = sorted(_leaders(outcomes, FINALISTS))
        plans = [outcomes[point].candidate.plan for point in points]
        entries = [
            Entry(plan, outcomes[point].objects or pool.compile(plan, evaluator.info.target))
            for point, plan in zip(points, plans, strict=True)
        ]
        for point, entry, measurement in zip(points, entries, evaluator.race(problem, entries), strict=True):
            outcomes[point] = replace(outcomes[point], measurement=measurement, objects=tuple(entry.objects))
            yield outcomes[point]
        raced.update(points)
