"""Immediate mode: the best known kernel for any problem on any target, with no device and no compile."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from finfarm.backends import open_device
from finfarm.db import PerfRow, Store, Tuning
from finfarm.formats import Request
from finfarm.jobs import results
from finfarm.jobs.imported import imported
from finfarm.jobs.neighbours import examples
from finfarm.jobs.solvers import usable
from finfarm.jobs.staleness import revive
from finfarm.problems import Problem, RefusedError, Target
from finfarm.tuning.predict import closest, predict
from finfarm.tuning.records import Candidate, Verdict

# Each predicted solver costs the building of its space, so only a close runner-up is named.
PREDICTIONS, CLOSE = 2, 1.25


@dataclass(frozen=True)
class Limits:
    max_workspace: int | None = None
    deterministic: bool = False

    def allow(self, workspace: int, deterministic: bool) -> bool:
        fits = self.max_workspace is None or workspace <= self.max_workspace
        return fits and (deterministic or not self.deterministic)


NO_LIMITS = Limits()


@dataclass(frozen=True)
class Choice:
    """Candidates from different solvers, the best first. If they were measured, with their rows."""

    candidates: list[Candidate]
    rows: list[PerfRow]
    tuning: Tuning | None = None
    notes: tuple[str, ...] = ()


def find(store: Store, request: Request, limits: Limits = NO_LIMITS) -> results.Result:
    """The answer for a request's target, or for the local device if it has none."""
    problem, target, name = request.problem, request.target, None
    if target is None:
        target, name = open_device().info.target, open_device().info.name
    choice = choose(store, problem, target, limits, name)
    if choice.tuning:
        return measured(request, choice.tuning, choice.rows, *choice.notes)
    if not limits.deterministic and (answer := imported(store, request, target, limits.max_workspace)):
        return answer
    candidates = [
        results.Candidate(
            solver=each.solver,
            params=each.params,
            workspace=each.plan.workspace,
            deterministic=each.plan.deterministic,
        )
        for each in choice.candidates
    ]
    return results.Result(
        **results.entry(request, *choice.notes),
        source="predicted",
        device=results.Device(arch=target.arch, num_cu=target.num_cu),
        best=candidates[0].kernel(),
        candidates=candidates,
        flops=problem.flops,
        bytes=problem.traffic,
    )


def choose(
    store: Store, problem: Problem, target: Target, limits: Limits = NO_LIMITS, name: str | None = None
) -> Choice:
    """What was measured on this card (of any model, if none is named), or else a prediction."""
    own = [pair for pair in store.rankings(problem, target) if name in (None, pair[0].card.name)]
    for tuning, ranking in own:
        leaders = _leaders(ranking, problem, target, limits)
        if len(leaders) < len(ranking):
            leaders = _leaders(store.rows(tuning), problem, target, limits)
        if leaders:
            notes = (f"from the campaign {tuning.campaign}",) if tuning.campaign else ()
            return Choice([each for each, _ in leaders], [row for _, row in leaders], tuning, notes)

    rows = [row for tuning, _ in own for row in store.rows(tuning)]
    failed = [row for row in rows if row.measurement.verdict.failed and not row.measurement.outside_cause]

    def allowed(candidate: Candidate) -> bool:
        same = (row for row in failed if (row.solver, row.params) == (candidate.solver, candidate.params))
        fits = limits.allow(candidate.plan.workspace, candidate.plan.deterministic)
        return fits and not any(revive(row, problem, target) for row in same)

    near = examples(store, problem, target, None if limits == NO_LIMITS else limits.allow)
    candidates = list(
        islice(predict(problem, target, near, allowed, usable(problem, target), CLOSE), PREDICTIONS)
    )
    if not candidates:
        raise RefusedError("no kernel is within the limits and not known to fail")
    basis = next((example.origin for _, example in closest(problem, near)), "the solvers' defaults")
    stale = any(row.measurement.time_ms and not revive(row, problem, target) for row in rows[:1])
    notes = ("the stored results are stale: `finfarm tune --stale` measures them again",) if stale else ()
    return Choice(candidates, [], None, (f"predicted from {basis}", *notes))


def measured(request: Request, tuning: Tuning, rows: Iterable[PerfRow], *notes: str) -> results.Result:
    """The public form of rows that are known to be fresh, given the fastest first."""
    candidates = [
        results.Candidate(
            solver=row.solver,
            params=row.params,
            workspace=row.workspace,
            deterministic=row.deterministic,
            **vars(row.measurement),
        )
        for row in rows
    ]
    vendor = tuning.baseline
    return results.Result(
        **results.entry(request, *notes),
        source="measured",
        device=results.Device(**tuning.card._asdict()),
        best=next((each.kernel() for each in candidates if each.verdict is Verdict.OK), None),
        candidates=candidates,
        baseline=results.Baseline(library=vendor.library, **vars(vendor.measurement)) if vendor else None,
        floor_ms=tuning.floor_ms,
        flops=request.problem.flops,
        bytes=request.problem.traffic,
    )


def _leaders(
    rows: Iterable[PerfRow], problem: Problem, target: Target, limits: Limits
) -> list[tuple[Candidate, PerfRow]]:
    """Each solver's first row that is verified, fresh and within the limits."""
    found: dict[str, tuple[Candidate, PerfRow]] = {}
    for row in rows:
        if row.solver in found or not row.measurement.time_ms:
            continue
        if limits.allow(row.workspace, row.deterministic) and (candidate := revive(row, problem, target)):
            found[row.solver] = (candidate, row)
    return list(found.values())
