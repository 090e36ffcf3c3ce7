"""Immediate mode: the best known kernel for any problem on any target, with no device and no compile."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from finfarm.backends import open_device
from finfarm.backends.plan import Plan
from finfarm.db import PerfRow, Store, Tuning
from finfarm.formats import Request
from finfarm.jobs import results
from finfarm.jobs.imported import imported
from finfarm.jobs.neighbours import examples
from finfarm.jobs.solvers import usable
from finfarm.jobs.staleness import is_fresh, revive
from finfarm.problems import Problem, RefusedError, Target
from finfarm.tuning.predict import predict
from finfarm.tuning.records import Candidate, Verdict

# Each predicted solver costs the building of its space, so only a close runner-up is named.
_PREDICTIONS, _CLOSE = 2, 1.25


@dataclass(frozen=True)
class Limits:
    max_workspace: int | None = None
    deterministic: bool = False

    def allow(self, kernel: Plan | PerfRow) -> bool:
        fits = self.max_workspace is None or kernel.workspace <= self.max_workspace
        return fits and (kernel.deterministic or not self.deterministic)


NO_LIMITS = Limits()


@dataclass(frozen=True)
class Choice:
    """Candidates from different solvers, the best first. If they were measured, with their rows."""

    candidates: list[Candidate]
    rows: list[PerfRow]
    notes: tuple[str, ...] = ()


def find(store: Store, request: Request, limits: Limits = NO_LIMITS) -> results.Result:
    """The answer for a request's target, or for the local device if it has none."""
    return recall(store, request, limits) or _guess(store, request, limits)


def recall(store: Store, request: Request, limits: Limits = NO_LIMITS) -> results.Result | None:
    """The quick part of `find`: the measured answer, if there is one."""
    problem, (target, name) = request.problem, _card(request)
    for tuning, ranking in _own(store, problem, target, name):
        if rows := _leaders(store, tuning, ranking, limits, lambda row: is_fresh(row, problem, target)):
            notes = (f"from the campaign {tuning.campaign}",) if tuning.campaign else ()
            return measured(request, tuning, rows, *notes)
    return None


def choose(
    store: Store, problem: Problem, target: Target, limits: Limits = NO_LIMITS, name: str | None = None
) -> Choice:
    """The plans of what was measured on this card (of any model, if none is named), or else predicted."""
    revived: dict[int, Candidate] = {}

    def fresh(row: PerfRow) -> bool:
        if candidate := revive(row, problem, target):
            revived[row.id] = candidate
        return candidate is not None

    for tuning, ranking in _own(store, problem, target, name):
        if rows := _leaders(store, tuning, ranking, limits, fresh):
            return Choice([revived[row.id] for row in rows], rows)
    return _prediction(store, problem, target, limits, name)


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


def _card(request: Request) -> tuple[Target, str | None]:
    """The target that is asked about, and the model if that is the local device."""
    return (request.target, None) if request.target else (open_device().info.target, open_device().info.name)


def _own(
    store: Store, problem: Problem, target: Target, name: str | None
) -> list[tuple[Tuning, list[PerfRow]]]:
    return [pair for pair in store.rankings(problem, target) if name in (None, pair[0].card.name)]


def _leaders(
    store: Store, tuning: Tuning, ranking: list[PerfRow], limits: Limits, fresh: Callable[[PerfRow], bool]
) -> list[PerfRow]:
    """Each solver's fastest row that is fresh and within the limits. Only a stale one makes it read all."""
    if not all(map(limits.allow, ranking)):
        [ranking] = store.leaders([tuning], limits.max_workspace, limits.deterministic)
    if all(map(fresh, ranking)):
        return ranking
    found: dict[str, PerfRow] = {}
    for row in store.rows(tuning):
        if row.solver not in found and row.measurement.time_ms and limits.allow(row) and fresh(row):
            found[row.solver] = row
    return list(found.values())


def _guess(store: Store, request: Request, limits: Limits) -> results.Result:
    """What imported files say, or else a prediction."""
    problem, (target, name) = request.problem, _card(request)
    if not limits.deterministic and (answer := imported(store, request, target, limits.max_workspace)):
        return answer
    choice = _prediction(store, problem, target, limits, name)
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


def _prediction(store: Store, problem: Problem, target: Target, limits: Limits, name: str | None) -> Choice:
    rows = [row for tuning, _ in _own(store, problem, target, name) for row in store.rows(tuning)]
    failed = [row for row in rows if row.measurement.verdict.failed and not row.measurement.outside_cause]

    def allowed(candidate: Candidate) -> bool:
        same = (row for row in failed if (row.solver, row.params) == (candidate.solver, candidate.params))
        return limits.allow(candidate.plan) and not any(is_fresh(row, problem, target) for row in same)

    near = examples(store, problem, target, limits.max_workspace, limits.deterministic)
    likeliest = predict(problem, target, near, allowed, usable(problem, target), _CLOSE)
    if not (candidates := list(islice(likeliest, _PREDICTIONS))):
        raise RefusedError("no kernel is within the limits and not known to fail")
    basis = near[0].origin if near else "the solvers' defaults"
    stale = any(row.measurement.time_ms and not is_fresh(row, problem, target) for row in rows[:1])
    notes = ("the stored results are stale: `finfarm tune --stale` measures them again",) if stale else ()
    return Choice(candidates, [], (f"predicted from {basis}", *notes))
