"""The end of a search: race the fastest, and give every trial to whatever may be served."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from finfarm.backends.base import CodeObject, CompileError
from finfarm.core import Problem, RefusedError, Target
from finfarm.core.plan import Plan
from finfarm.core.registry import operation_of
from finfarm.core.signature import command
from finfarm.solvers import configurations, registry, why_not
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.evaluator_process import Entry
from finfarm.tuning.predict import gap
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict, Verified
from finfarm.tuning.timing import CLOSE_FACTOR

FINALISTS = 4


@dataclass(frozen=True)
class SmallCase:
    """A candidate's solver and parameters on a smaller problem, whose error bounds are tighter."""

    problem: Problem
    plan: Plan
    builds: list[Future[CodeObject]]


def leaders(outcomes: Sequence[Outcome]) -> list[int]:
    """The positions of those that may be served: each solver's fastest, and the fastest within any limits."""
    found: list[int] = []
    for index in _ranked(outcomes):
        candidate, faster = outcomes[index].candidate, [outcomes[each].candidate for each in found]
        workspace, deterministic = candidate.plan.workspace, candidate.plan.deterministic
        covered = any(o.plan.workspace <= workspace and o.plan.deterministic >= deterministic for o in faster)
        if not covered or all(other.solver != candidate.solver for other in faster):
            found.append(index)
    return found


def unverified(outcomes: Sequence[Outcome]) -> list[int]:
    return [index for index in leaders(outcomes) if outcomes[index].measurement.verified is not Verified.FULL]


class Finals:
    """Iterating yields each outcome that changes, and keeps `outcomes` up to date."""

    def __init__(
        self, problem: Problem, pool: CompilePool, evaluator: Evaluator, outcomes: Sequence[Outcome]
    ) -> None:
        self.outcomes = list(outcomes)
        self._problem, self._pool, self._evaluator = problem, pool, evaluator
        self._target = evaluator.info.target
        self._small: dict[int, SmallCase | None] = {}

    def __iter__(self) -> Iterator[Outcome]:
        """The winner is always timed again beside its closest rivals. When a leader fails, the next is tried."""
        raced: set[int] = set()
        while ranked := _ranked(self.outcomes):
            for index in (waiting := unverified(self.outcomes)):
                if index not in self._small:  # it compiles while the device is busy
                    self._small[index] = self._small_case(self.outcomes[index].candidate)
            if ranked[0] not in raced:
                limit_ms = CLOSE_FACTOR * self.outcomes[ranked[0]].ms
                close = [index for index in ranked[:FINALISTS] if self.outcomes[index].ms < limit_ms]
                yield from self._race(close)
                raced.update(close)
            elif waiting:
                yield from self._verify(waiting)
            else:
                break
        for index in ranked:
            if self.outcomes[index].measurement.verified is Verified.OLD:
                yield self._mark(index, Verified.QUICK)

    def _race(self, indices: list[int]) -> Iterator[Outcome]:
        times = self._evaluator.race(self._problem, [self._entry(index) for index in indices])
        for index, measurement in zip(indices, times, strict=True):
            verified = self.outcomes[index].measurement.verified
            yield self._update(index, replace(measurement, verified=verified))

    def _verify(self, indices: list[int]) -> Iterator[Outcome]:
        failures = self._evaluator.verify_all(self._problem, [self._entry(index) for index in indices])
        found = dict(zip(indices, failures, strict=True))
        found |= self._verify_small({i: case for i in indices if not found[i] and (case := self._small[i])})
        for edge in operation_of(self._problem).edge_sizes(self._problem):
            found |= self._verify_edge(edge, [index for index in indices if not found[index]])
        for index, failure in found.items():
            yield self._update(index, failure) if failure else self._mark(index, Verified.FULL)

    def _small_case(self, candidate: Candidate) -> SmallCase | None:
        if not (found := small_plan(self._problem, self._target, candidate)):
            return None
        return SmallCase(*found, [self._pool.submit(build, self._target) for build in found[1].builds])

    def _verify_small(self, cases: Mapping[int, SmallCase]) -> dict[int, Measurement]:
        """The failures, by position."""
        groups: dict[Problem, dict[int, Entry | Measurement]] = defaultdict(dict)
        for index, case in cases.items():
            try:
                groups[case.problem][index] = Entry(case.plan, [job.result() for job in case.builds])
            except CompileError as error:
                groups[case.problem][index] = Measurement(Verdict.COMPILE_ERROR, evidence=str(error))
        return dict(pair for small, group in groups.items() for pair in self._failures_on(small, group))

    def _verify_edge(self, edge: Problem, indices: list[int]) -> dict[int, Measurement]:
        """The failures of the dynamic candidates, when their own code objects run another size."""
        group: dict[int, Entry | Measurement] = {}
        for index in indices:
            candidate = self.outcomes[index].candidate
            solver = registry()[candidate.solver]
            if not solver.dynamic or why_not(solver, edge, self._target):
                continue
            try:
                plan = solver.plan(edge, self._target, candidate.params)
            except RefusedError:
                continue
            if plan.builds == candidate.plan.builds:
                group[index] = Entry(plan, self.outcomes[index].objects)
            else:
                evidence = "it claims to be dynamic, but its builds depend on the size"
                group[index] = Measurement(Verdict.WRONG_RESULT, evidence=evidence)
        return dict(self._failures_on(edge, group))

    def _failures_on(
        self, other: Problem, group: Mapping[int, Entry | Measurement]
    ) -> Iterator[tuple[int, Measurement]]:
        """Verify the entries on another problem. A measurement among them has failed already."""
        entries = {index: each for index, each in group.items() if isinstance(each, Entry)}
        results = self._evaluator.verify_all(other, list(entries.values())) if entries else ()
        for index, failure in {**group, **dict(zip(entries, results, strict=True))}.items():
            if isinstance(failure, Measurement):
                yield index, replace(failure, evidence=f"as `{command(other)}`: {failure.evidence}")

    def _entry(self, index: int) -> Entry:
        outcome = self.outcomes[index]
        objects = outcome.objects or self._pool.compile(outcome.candidate.plan, self._target)
        self.outcomes[index] = replace(outcome, objects=objects)
        return Entry(outcome.candidate.plan, objects)

    def _mark(self, index: int, verified: Verified) -> Outcome:
        return self._update(index, replace(self.outcomes[index].measurement, verified=verified))

    def _update(self, index: int, measurement: Measurement) -> Outcome:
        self.outcomes[index] = replace(self.outcomes[index], measurement=measurement)
        return self.outcomes[index]


def small_plan(problem: Problem, target: Target, candidate: Candidate) -> tuple[Problem, Plan] | None:
    """On the smallest problem that has the candidate's parameters, or else with the nearest that one has."""
    solver, nearest = registry()[candidate.solver], None
    for small in operation_of(problem).trials(problem).smaller():
        if why_not(solver, small, target) is None:
            space = configurations(solver, small, target)
            if candidate.params in space:
                return small, solver.plan(small, target, candidate.params)
            nearest = nearest or (small, min(space, key=partial(gap, candidate.params)))
    return nearest and (nearest[0], solver.plan(nearest[0], target, nearest[1]))


def _ranked(outcomes: Sequence[Outcome]) -> list[int]:
    return sorted(
        (index for index, each in enumerate(outcomes) if each.ms < inf), key=lambda i: outcomes[i].ms
    )
