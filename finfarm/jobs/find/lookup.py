"""Immediate mode: the best known kernel for any problem on any target, with no device and no compile."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from finfarm.backends import open_device
from finfarm.core import Problem, RefusedError, Target
from finfarm.core.plan import Plan
from finfarm.db import PerfRow, Store, Tuning
from finfarm.formats import Request
from finfarm.jobs import results
from finfarm.jobs.find.imported import imported
from finfarm.jobs.find.neighbours import examples, other_sizes
from finfarm.jobs.resizing import resized_plan
from finfarm.jobs.solvers import solver_names, usable
from finfarm.jobs.staleness import candidate_if_fresh, is_fresh
from finfarm.solvers import is_dynamic
from finfarm.tuning.predict import PREDICTED_WORKSPACE, expected_slowdowns, predict
from finfarm.tuning.records import Candidate, Verified

_CLOSE = 1.25  # a prediction names the other solvers that are expected to be at most this much slower


@dataclass(frozen=True)
class Limits:
    max_workspace: int | None = None
    deterministic: bool = False
    runnable: bool = False  # ignore imported rows
    dynamic: bool = False

    def allow(self, kernel: Plan | PerfRow) -> bool:
        fits = self.max_workspace is None or kernel.workspace <= self.max_workspace
        return fits and (kernel.deterministic or not self.deterministic)


NO_LIMITS = Limits()


@dataclass(frozen=True)
class Choice:
    """Candidates from different solvers, the best first, with the rows that hold their code objects.

    A prediction that must be compiled has no row.
    """

    candidates: list[Candidate]
    rows: list[PerfRow]


class _Resized(NamedTuple):
    """A dynamic kernel that `row` measured on another size."""

    candidate: Candidate
    row: PerfRow
    tuned_as: str


def find(store: Store, request: Request, limits: Limits = NO_LIMITS) -> results.Result:
    """The answer for a request's target, or for the local device if it has none."""
    lookup = _Lookup.of(store, request, limits)
    return (
        _from_measurements(lookup, request)
        or _from_imports(lookup, request)
        or _from_prediction(lookup, request)
    )


def find_measured(store: Store, request: Request, limits: Limits = NO_LIMITS) -> results.Result | None:
    """The quick part of `find`: the measured answer, if there is one."""
    return _from_measurements(_Lookup.of(store, request, limits), request)


def choose(
    store: Store, problem: Problem, target: Target, limits: Limits = NO_LIMITS, name: str | None = None
) -> Choice:
    """What was measured on this card (of any model, if none is named), or else a resized kernel or a prediction."""
    lookup = _Lookup(store, problem, target, limits, name)
    for _, rows in lookup.leaders():
        if planned := [(each, row) for row in rows if (each := candidate_if_fresh(row, problem, target))]:
            return Choice([each for each, _ in planned], [row for _, row in planned])
    if resized := lookup.resized():
        return Choice([resized.candidate], [resized.row])
    return Choice([lookup.prediction()[0]], [])


def measured(request: Request, tuning: Tuning, rows: Iterable[PerfRow], *notes: str) -> results.Result:
    """The public form of rows that are known to be fresh, given the fastest first."""
    candidates = [
        results.Candidate(
            solver=row.solver,
            params=row.params,
            workspace=row.workspace,
            deterministic=row.deterministic,
            spreads_nan=row.spreads_nan,
            dynamic=is_dynamic(row.solver),
            verdict=row.measurement.verdict,
            time_ms=row.measurement.time_ms,
            spread_ms=row.measurement.spread_ms,
            evidence=row.measurement.evidence,
            verified=row.measurement.verified if row.measurement.time_ms else None,
        )
        for row in rows
    ]
    best = next((each for each in candidates if each.verified in (Verified.FULL, Verified.OLD)), None)
    vendor = tuning.baseline
    return results.Result(
        **results.entry(request, *notes, *_caveats(best)),
        source="measured",
        device=results.Device(**tuning.card._asdict()),
        best=best.kernel() if best else None,
        candidates=candidates,
        baseline=results.Baseline(library=vendor.library, **vars(vendor.measurement)) if vendor else None,
        floor_ms=tuning.floor_ms,
        flops=request.problem.flops,
        bytes=request.problem.traffic,
    )


def _caveats(best: results.Candidate | None) -> Iterator[str]:
    if best and best.spreads_nan:
        yield f"with {best.solver}, a NaN or an infinity may reach outputs that do not depend on it"
    if best and best.verified is Verified.OLD:
        yield "it passed only the weaker trials of release 0.1.0; `finfarm tune --stale` verifies it again"


class _Lookup:
    """One problem on one card: its served tunings, read once, and what follows from them."""

    def __init__(
        self, store: Store, problem: Problem, target: Target, limits: Limits, name: str | None
    ) -> None:
        self.store, self.problem, self.target, self.limits = store, problem, target, limits
        self._name = name
        self._own = [pair for pair in store.rankings(problem, target) if name in (None, pair[0].card.name)]

    @staticmethod
    def of(store: Store, request: Request, limits: Limits) -> "_Lookup":
        if request.target:
            return _Lookup(store, request.problem, request.target, limits, None)
        return _Lookup(store, request.problem, open_device().info.target, limits, open_device().info.name)

    def is_fresh(self, row: PerfRow) -> bool:
        return is_fresh(row, self.problem, self.target)

    def leaders(self) -> Iterator[tuple[Tuning, list[PerfRow]]]:
        """The tunings that can answer, each with its solvers' fastest fresh rows within the limits."""
        for tuning, rows in self._own:
            if not all(map(self.limits.allow, rows)):
                [rows] = self.store.leaders([tuning], self.limits.max_workspace, self.limits.deterministic)
            if not all(map(self.is_fresh, rows)):
                rows = self._fresh_leaders(tuning)
            if rows := [row for row in rows if is_dynamic(row.solver) or not self.limits.dynamic]:
                yield tuning, rows

    def _fresh_leaders(self, tuning: Tuning) -> list[PerfRow]:
        found: dict[str, PerfRow] = {}
        for row in self.store.rows(tuning):
            wanted = row.solver not in found and row.measurement.servable and self.limits.allow(row)
            if wanted and self.is_fresh(row):
                found[row.solver] = row
        return list(found.values())

    @cached_property
    def _rows(self) -> list[PerfRow]:
        return [row for tuning, _ in self._own for row in self.store.rows(tuning)]

    def _allows(self, candidate: Candidate) -> bool:
        """Whether it is within the limits, and not known to fail."""
        same = (row for row in self._rows if (row.solver, row.params) == (candidate.solver, candidate.params))
        failed = (row for row in same if row.measurement.verdict.failed and not row.measurement.outside_cause)
        return self.limits.allow(candidate.plan) and not any(map(self.is_fresh, failed))

    def resized(self) -> _Resized | None:
        """The fastest dynamic kernel of the nearest tuned size whose code objects can run this one."""
        limits = self.limits
        most = PREDICTED_WORKSPACE if limits.max_workspace is None else limits.max_workspace
        for tuning in other_sizes(self.store, self.problem, self.target, self._name):
            [rows] = self.store.leaders([tuning], limits.max_workspace, limits.deterministic)
            for row in rows:
                tuned = is_dynamic(row.solver) and candidate_if_fresh(row, tuning.problem, self.target)
                plan = tuned and resized_plan(row.solver, row.params, tuned.plan, self.problem, self.target)
                if (
                    tuned
                    and plan
                    and plan.workspace <= most
                    and self._allows(found := replace(tuned, plan=plan))
                ):
                    return _Resized(found, row, tuning.key)
        return None

    def prediction(self) -> tuple[Candidate, list[str]]:
        """The likeliest kernel that is within the limits and not known to fail, and notes on it."""
        problem, target, limits = self.problem, self.target, self.limits
        solvers = usable(problem, target, solver_names((), limits.dynamic))
        near = examples(self.store, problem, target, limits.max_workspace, limits.deterministic)
        passed_over = []
        for best in predict(problem, target, near, self._allows, solvers):
            if limits.max_workspace is not None or best.plan.workspace <= PREDICTED_WORKSPACE:
                break
            passed_over.append(
                f"{best.solver} may be faster, but needs {best.plan.workspace / 1e9:.1f} GB of workspace: "
                f"tune the problem, or allow it with --max-workspace {best.plan.workspace}"
            )
        else:
            raise RefusedError(
                "; ".join(["no kernel is within the limits and not known to fail", *passed_over])
            )
        note = "predicted from " + (near[0].origin if near else "the solvers' defaults")
        if near and (rivals := _close_behind(best.solver, expected_slowdowns(problem, near, solvers))):
            note += f"; close behind: {', '.join(rivals)}"
        notes = [note, *passed_over[:1]]
        if (rows := self._rows) and rows[0].measurement.time_ms and not self.is_fresh(rows[0]):
            notes.append("the stored results are stale: `finfarm tune --stale` measures them again")
        return best, notes


def _close_behind(best: str, expected: dict[str, float]) -> list[str]:
    names = list(expected)
    return [name for name in names[names.index(best) + 1 :] if expected[name] <= _CLOSE * expected[best]]


def _from_measurements(lookup: _Lookup, request: Request) -> results.Result | None:
    for tuning, rows in lookup.leaders():
        notes = [f"from the campaign {tuning.campaign}"] if tuning.campaign else []
        result = measured(request, tuning, rows, *notes)
        theirs = _from_imports(lookup, request)
        result.imported = theirs.best if theirs else None
        return result
    return None


def _from_imports(lookup: _Lookup, request: Request) -> results.Result | None:
    limits = lookup.limits
    # MIOpen's files do not say which kernels are deterministic or dynamic.
    if limits.runnable or limits.deterministic or limits.dynamic:
        return None
    return imported(lookup.store, request, lookup.target, limits.max_workspace)


def _from_prediction(lookup: _Lookup, request: Request) -> results.Result:
    if resized := lookup.resized():
        best = resized.candidate
        notes = [
            f"the dynamic winner of {resized.tuned_as}: it needs no compile, and is not verified on this size"
        ]
    else:
        best, notes = lookup.prediction()
    candidate = results.Candidate(
        solver=best.solver,
        params=best.params,
        workspace=best.plan.workspace,
        deterministic=best.plan.deterministic,
        spreads_nan=best.plan.spreads_nan,
        dynamic=is_dynamic(best.solver),
    )
    return results.Result(
        **results.entry(request, *notes, *_caveats(candidate)),
        source="predicted",
        device=results.Device(arch=lookup.target.arch, num_cu=lookup.target.num_cu),
        best=candidate.kernel(),
        candidates=[candidate],
        flops=request.problem.flops,
        bytes=request.problem.traffic,
    )
