"""Tuning over the store: only the work that is missing is done, and each verdict is kept as it comes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any

from finfarm.backends import compiler
from finfarm.backends.base import CodeObject
from finfarm.core import RefusedError, Target
from finfarm.db import UNLABELLED, PerfRow, Store, Tuning
from finfarm.formats import Request
from finfarm.jobs.find.lookup import measured
from finfarm.jobs.find.neighbours import examples
from finfarm.jobs.results import Result
from finfarm.jobs.solvers import usable
from finfarm.jobs.staleness import candidate_if_fresh
from finfarm.solvers import Params, Solver, configurations, is_dynamic, registry, why_not
from finfarm.tuning import baseline
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.finals import unverified
from finfarm.tuning.predict import gap, hints
from finfarm.tuning.records import Candidate, Outcome, Verdict, Verified
from finfarm.tuning.search import search
from finfarm.tuning.share import Share

DEFAULT_BUDGET = 5.0
OLD_WINNERS = 3  # of each solver's stale rows, this many are tried first

Watch = Callable[[Outcome | None], None]
"""Told each outcome once it is stored, and None while another process tunes the same problem. May raise."""


def problem_budget(budget: float | None, total: float | None) -> float:
    """The seconds for each problem. Under a total, only a budget that was asked for caps a problem's share."""
    return budget if budget is not None else DEFAULT_BUDGET if total is None else inf


def check_budget(seconds: float, name: str = "budget") -> None:
    if not seconds > 0:
        raise RefusedError(f"the {name} must be above 0 seconds, not {seconds}")


@dataclass(frozen=True)
class Options:
    budget: float = DEFAULT_BUDGET  # seconds a problem, earlier searches included; infinity is exhaustive
    solvers: tuple[str, ...] = ()  # all the static ones, if empty
    campaign: str = UNLABELLED
    renew: bool = False  # redo the rows of another toolchain or verifier, and drop those of missing solvers
    baseline: bool = False  # measure the vendor's library too
    retry: bool = False  # try every failed candidate again, whatever the cause

    def __post_init__(self) -> None:
        check_budget(self.budget)
        if self.baseline:
            baseline.library()


@dataclass(frozen=True)
class StoredRows:
    """What a tuning holds. Both lists have the fastest first."""

    tuning: Tuning
    fresh: list[tuple[PerfRow, Candidate]]
    stale: list[PerfRow]
    objects: dict[int, tuple[CodeObject, ...]]  # of the fresh rows that have a time, unless they are damaged

    @property
    def outdated(self) -> bool:
        """Whether a row is stale, or has passed only the trials of release 0.1.0."""
        timed = (row.measurement for row, _ in self.fresh if row.measurement.time_ms)
        return bool(self.stale) or any(each.verified is Verified.OLD for each in timed)

    def spent(self, solver: str) -> float:
        """The seconds of search that still count for a solver."""
        return 0 if any(row.solver == solver for row in self.stale) else self.tuning.budgets.get(solver, 0)

    def behind(self, solvers: list[Solver[Any]], budget: float) -> list[Solver[Any]]:
        """Those that have had less than this budget. An exhaustive search goes by their spaces of today."""
        if budget < inf:
            return [solver for solver in solvers if self.spent(solver.name) < budget]
        return [solver for solver in solvers if self.spent(solver.name) < inf or self._untried(solver)]

    def to_retry(self, solvers: list[Solver[Any]], retry: bool) -> list[PerfRow]:
        """Failures to try again: those that had an outside cause, or with `retry` all. Also damaged kernels."""
        names = {solver.name for solver in solvers}
        return [
            row
            for row, _ in self.fresh
            if row.solver in names
            and (
                row.measurement.outside_cause
                or (retry and row.measurement.verdict.failed)
                or (row.measurement.time_ms and row.id not in self.objects)
            )
        ]

    def unverified(self, solvers: list[Solver[Any]], renew: bool) -> bool:
        """Whether a kernel that would be served has not had every trial. The old ones count only with `renew`."""
        names = {solver.name for solver in solvers}
        outcomes = [Outcome(each, row.measurement) for row, each in self.fresh if row.solver in names]
        if any(each.ms < inf and each.measurement.verified is Verified.OLD for each in outcomes):
            return renew
        return bool(unverified(outcomes))

    def _untried(self, solver: Solver[Any]) -> bool:
        tried = [row.params for row, _ in self.fresh if row.solver == solver.name]
        return any(
            params not in tried
            for params in configurations(solver, self.tuning.problem, self.tuning.card.target)
        )


def stored_rows(store: Store, tuning: Tuning, toolchain: str | None = None) -> StoredRows:
    """Sort a tuning's rows into fresh and stale. Given a toolchain, another one's rows are stale too."""
    stored, target = StoredRows(tuning, [], [], {}), tuning.card.target
    for row in store.rows(tuning):
        current = toolchain is None or row.toolchain in (None, toolchain)
        if current and (candidate := candidate_if_fresh(row, tuning.problem, target)):
            stored.fresh.append((row, candidate))
        else:
            stored.stale.append(row)
    timed = {row.id: candidate.plan for row, candidate in stored.fresh if row.measurement.time_ms}
    stored.objects.update(store.objects.intact(timed))
    return stored


@dataclass(frozen=True)
class Tuner:
    """Tunes on the evaluator's device."""

    store: Store
    pool: CompilePool
    evaluator: Evaluator
    share: Share = field(default_factory=Share)

    def tune(self, request: Request, options: Options, watch: Watch = lambda _: None) -> Result:
        """Search until every solver has had the budget. If all have, only failures that are due a retry are tried."""
        target = self.evaluator.info.target
        self.evaluator.admit(request.problem, request.target or target)
        solvers = usable(request.problem, target, options.solvers)
        if options.renew and not options.solvers:  # the dynamic solvers that were asked for before
            searched = self.stored(request, options).tuning.budgets
            tuned = [registry()[name] for name in searched if is_dynamic(name)]
            solvers += [solver for solver in tuned if why_not(solver, request.problem, target) is None]
        with self.evaluator.holding(request.problem), self.share.joined():
            return self._tune(request, options, solvers, watch)

    def _tune(self, request: Request, options: Options, solvers: list[Solver[Any]], watch: Watch) -> Result:
        def due(stored: StoredRows) -> list[Solver[Any]]:
            """What is tried or verified again must race against every solver."""
            again = stored.to_retry(solvers, options.retry) or stored.unverified(solvers, options.renew)
            return solvers if again else stored.behind(solvers, options.budget)

        stored = self.stored(request, options)
        if due(stored):
            with self.store.claim(stored.tuning, lambda: watch(None)):
                stored = self.stored(request, options)  # whoever held the claim may have done the work
                if searched := due(stored):
                    again = stored.to_retry(solvers, options.retry)
                    self._search(stored, searched, again, options.budget, watch)
            stored = self.stored(request, options)
        if options.renew and not options.solvers:
            self.store.forget(stored.tuning, stored.stale)
        if options.baseline and not baseline.is_current(stored.tuning.baseline):
            try:
                measured_baseline = baseline.measure(request.problem, self.evaluator)
                self.store.set_baseline(stored.tuning, measured_baseline)
                stored = replace(stored, tuning=replace(stored.tuning, baseline=measured_baseline))
            except RefusedError as error:
                request = request.noting(f"there is no baseline: {error}")
        return self.result(request, stored, options)

    def require(self, arch: str | None = None, num_cu: int | None = None) -> None:
        """Refuse a whole request that names another device."""
        info = self.evaluator.info
        asked = Target.parse(info.target.id if arch is None else arch, num_cu)
        if asked.arch != info.target.arch or num_cu not in (None, info.target.num_cu):
            wanted = f"{asked.arch} with {num_cu} compute units" if num_cu else asked.arch
            raise RefusedError(
                f"cannot time for {wanted}: this device is {info.target.arch} with {info.target.num_cu} "
                f"compute units ({info.name}). Use `finfarm compile --arch {asked.arch}` here, or tune on a "
                "worker with that GPU"
            )

    def stored(self, request: Request, options: Options) -> StoredRows:
        info = self.evaluator.info
        toolchain = compiler(info.target.platform).toolchain if options.renew else None
        return stored_rows(self.store, self.store.tuning(request.problem, info, options.campaign), toolchain)

    def result(self, request: Request, stored: StoredRows, options: Options) -> Result:
        rows = [row for row, _ in stored.fresh if not options.solvers or row.solver in options.solvers]
        notes, card = [], stored.tuning.card
        if request.target and request.target.num_cu != card.num_cu:
            notes.append(f"asked for {request.target.num_cu} compute units, and measured on {card.num_cu}")
        toolchain = compiler(self.evaluator.info.target.platform).toolchain
        if rows and rows[0].toolchain not in (None, toolchain):
            notes.append(f"built by {rows[0].toolchain}; `finfarm tune --stale` rebuilds with {toolchain}")
        if outside := sum(row.measurement.outside_cause for row in rows):
            notes.append(f"{outside} of the candidates failed for an outside cause; `tune` tries them again")
        if (vendor := stored.tuning.baseline) and vendor.measurement.verdict is not Verdict.OK:
            notes.append(f"{vendor.library} failed, so it has no time: {vendor.measurement.evidence}")
        served = next((t for t in self.store.served(request.problem) if t.card == card), None)
        if served and served.campaign and not options.campaign:
            notes.append(f"`find` answers from the campaign {served.campaign}, which is served over this")
        return measured(request, stored.tuning, rows, *notes)

    def _search(
        self,
        stored: StoredRows,
        solvers: list[Solver[Any]],
        again: list[PerfRow],
        budget: float,
        watch: Watch,
    ) -> None:
        tuning, problem, target = stored.tuning, stored.tuning.problem, self.evaluator.info.target
        names, started = [solver.name for solver in solvers], self.share.seconds()
        outdated = {row.solver for row in stored.stale}.intersection(names)
        earlier = 0 if outdated else tuning.seconds
        self.store.set_budgets(tuning, dict.fromkeys(outdated, 0), earlier)
        if tuning.floor_ms is None:
            rates = {"bytes_per_second": self.evaluator.bandwidth, "clock_hz": self.evaluator.info.clock_hz}
            self.store.set_floor(tuning, self.evaluator.floor_ms(problem), rates)

        known = [
            Outcome(each, row.measurement, stored.objects.get(row.id, ()))
            for row, each in stored.fresh
            if row not in again
        ]
        first = [(row.solver, row.params) for row in again]
        first += [hint for solver in solvers for hint in _old_winners(stored, solver, target)]
        first += hints(problem, target, solvers, examples(self.store, problem, target))
        left = budget - min(map(stored.spent, names)) if budget < inf else inf
        for outcome in search(
            problem,
            self.pool,
            self.evaluator,
            budget=left,
            solvers=solvers,
            known=known,
            hints=first,
            share=self.share,
        ):
            self.store.record(tuning, outcome)
            watch(outcome)
        # Stale rows go only now, so that a search that is interrupted still has them as hints next time.
        self.store.forget(tuning, [row for row in stored.stale if row.solver in names])
        budgets = {name: max(budget, stored.spent(name)) for name in names}
        self.store.set_budgets(tuning, budgets, earlier + self.share.seconds() - started)


def _old_winners(stored: StoredRows, solver: Solver[Any], target: Target) -> list[tuple[str, Params]]:
    """A solver's fastest stale rows, moved to the nearest configurations that are valid now."""
    rows = [row for row in stored.stale if row.solver == solver.name and row.measurement.time_ms]
    space = configurations(solver, stored.tuning.problem, target) if rows else ()
    return [(solver.name, min(space, key=partial(gap, row.params))) for row in rows[:OLD_WINNERS]]
