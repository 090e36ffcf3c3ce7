"""Tune one problem: compile ahead in the pool while the device verifies and times, then race the finalists."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from math import ceil, inf, prod
from typing import Any

from finfarm.backends.base import CodeObject, CompileError, why_not_launch
from finfarm.backends.child import InterruptedCallError
from finfarm.core import Problem, Target
from finfarm.solvers import Params, Solver, applicable, configurations, registry
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.evaluator_process import PRUNE_FACTOR
from finfarm.tuning.finals import Finals, unverified
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict, Verified
from finfarm.tuning.share import Share
from finfarm.tuning.strategy import Point, Strategy, handicaps

PATIENCE = 2.5  # tries without progress that end a search, for each second of its budget
PROGRESS = 0.99  # a time must fall below this share of the best to count as progress
NEAR_COPY = 1.15  # this close to the time of a copy there is little to gain, and the patience is halved
LEAST_SECONDS = 0.1  # a smaller budget buys no compile beyond those of the hints and the defaults
SPILL_LIMIT = 128  # bytes a thread. Recorded winners spill a little; none above this came near the best
FALLBACK_SHARE = 1 / 8  # of the fp32 peak: the most that a kernel with two loads for each product can reach


@dataclass(frozen=True)
class Pending:
    candidate: Candidate
    builds: list[Future[CodeObject]]
    opener: bool  # a default or a hint, which is tried whatever the budget
    started: float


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
    share: Share | None = None,
) -> Iterator[Outcome]:
    """Yield each outcome at once, and again whenever a race or further trials change it.

    `solvers` are by default all that apply. `known` outcomes are not tried again. The hints and each solver's
    default come first. Once some candidate has verified, the search ends when `budget` seconds have passed or
    progress has stopped. With an infinite budget it tries every candidate.
    """
    evaluator.admit(problem, evaluator.info.target)
    solvers = solvers or applicable(problem, evaluator.info.target)
    run = _Search(
        problem,
        pool,
        evaluator,
        Configurations(problem, evaluator.info.target, solvers, hints),
        budget,
        share or Share(),
    )
    names = {solver.name for solver in solvers}
    for old in known:
        if old.candidate.solver in names:
            run.add(old)
    run.start_openers()
    while True:
        tried = run.tries
        yield from run.explore()
        timed = [each.measurement.verified for each in run.outcomes.values() if each.ms < inf]
        if run.tries == tried and Verified.OLD not in timed and not unverified(list(run.outcomes.values())):
            return
        for outcome in Finals(problem, pool, evaluator, list(run.outcomes.values())):
            run.add(outcome)
            yield outcome
        if run.best_ms < inf:
            return


class _Search:
    """Keeps the compilers supplied with proposals, and the device with what they have built."""

    def __init__(
        self,
        problem: Problem,
        pool: CompilePool,
        evaluator: Evaluator,
        choices: Configurations,
        budget: float,
        share: Share,
    ) -> None:
        self._problem, self._pool, self._evaluator = problem, pool, evaluator
        self._choices, self._budget, self._share = choices, budget, share
        self._end = share.seconds() + budget
        self._pending: dict[Point, Pending] = {}
        self._latency = 0.0  # from proposal to verdict. Proposals stop in time for their compiles to be used
        self._without_progress = 0  # proposals tried since the last progress
        self.outcomes: dict[tuple[str, frozenset[tuple[str, int]]], Outcome] = {}
        self.tries = 0

    @property
    def best_ms(self) -> float:
        return min((outcome.ms for outcome in self.outcomes.values()), default=inf)

    def add(self, outcome: Outcome) -> None:
        name, params = outcome.candidate.solver, outcome.candidate.params
        self.outcomes[name, frozenset(params.items())] = outcome
        if point := self._choices.locate(name, params):
            self._choices.strategy.tell(point, outcome.measurement.time_ms)

    def start_openers(self) -> None:
        for point in self._choices.openers():
            self._start(point, opener=True)

    def explore(self) -> Iterator[Outcome]:
        while self._propose():
            self._evaluator.prepare(self._problem)
            best_ms = self.best_ms
            # A fallback is slow to run, so it waits until there is a time that can cut it short.
            others = {point: job for point, job in self._pending.items() if not _is_fallback(job.candidate)}
            eligible = others if others and best_ms == inf else self._pending
            job = self._pending.pop(self._first_compiled(eligible))
            outcome = _try(self._problem, self._evaluator, job, best_ms)
            self.add(outcome)
            self.tries += 1
            if job.builds:
                self._latency = self._share.seconds() - job.started
                self._without_progress = (
                    0 if outcome.ms < PROGRESS * best_ms else self._without_progress + (not job.opener)
                )
            yield outcome

    def _propose(self) -> bool:
        """Start as many compiles as the budget and the patience allow. Whether any candidate is waiting."""
        now, found = self._share.seconds(), self.best_ms < inf
        room = ceil(self._pool.workers / max(self._share.searches, 1)) + 2
        in_time = now + self._latency / 2 < self._end and self._budget >= LEAST_SECONDS
        if not found:
            self._fill(room if in_time or not self._pending else 0)
        elif in_time:
            self._fill(min(room, self._patience() - self._without_progress))
        elif now > self._end + min(self._latency, self._budget) / 2:
            self._pending = {point: job for point, job in self._pending.items() if job.opener}
        return bool(self._pending)

    def _patience(self) -> float:
        """Only the memory's rate limits every solver. Winograd does less arithmetic than the problem's FLOPs."""
        if self._budget == inf:
            return inf
        ratio = self.best_ms / (1e3 * self._problem.traffic / self._evaluator.bandwidth)
        return PATIENCE * self._budget * (0 if ratio <= 1 else 1 / 2 if ratio < NEAR_COPY else 1)

    def _fill(self, count: float) -> None:
        while len(self._pending) < count and (point := self._choices.strategy.propose()):
            self._start(point, opener=False)

    def _start(self, point: Point, *, opener: bool) -> None:
        candidate, target = self._choices.candidate(point), self._evaluator.info.target
        skipped = _why_skip(self._problem, self._evaluator, candidate, inf if opener else self.best_ms)
        builds = [] if skipped else [self._pool.submit(build, target) for build in candidate.plan.builds]
        self._pending[point] = Pending(candidate, builds, opener, self._share.seconds())

    def _first_compiled(self, pending: dict[Point, Pending]) -> Point:
        while not self._share.stopped.done():
            unfinished = {point: [b for b in job.builds if not b.done()] for point, job in pending.items()}
            for point, builds in unfinished.items():
                if not builds:
                    return point
            awaited: list[Future[Any]] = [build for builds in unfinished.values() for build in builds]
            wait([*awaited, self._share.stopped], return_when=FIRST_COMPLETED)
        raise InterruptedCallError


def _why_skip(problem: Problem, evaluator: Evaluator, candidate: Candidate, best_ms: float) -> str | None:
    """The evidence, if the device would refuse a launch, or a generous bound on its speed is far behind the best."""
    for launch in candidate.plan.launches:
        if reason := why_not_launch(launch, evaluator.info.target):
            return reason
    if best_ms == inf:
        return None
    info, limit_ms = evaluator.info, PRUNE_FACTOR * best_ms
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
    exempt = job.opener and not _is_fallback(job.candidate)
    if evidence := _why_skip(problem, evaluator, job.candidate, inf if exempt else best_ms):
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
