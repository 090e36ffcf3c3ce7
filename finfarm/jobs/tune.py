"""Tuning over the store: only the work that is missing is done, and each verdict is kept as it comes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from finfarm.backends import compiler
from finfarm.db import UNLABELLED, PerfRow, Store, Tuning
from finfarm.formats import Request
from finfarm.jobs.find import examples, measured
from finfarm.jobs.results import Result
from finfarm.jobs.solvers import usable
from finfarm.jobs.staleness import revive
from finfarm.problems import RefusedError
from finfarm.solvers import Params, registry
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.predict import gap, hints
from finfarm.tuning.records import Candidate, Outcome
from finfarm.tuning.search import search

DEFAULT_BUDGET = 5.0
OLD_WINNERS = 3  # of each solver's stale rows, this many are tried first

Watch = Callable[[Outcome | None], None]
"""Told each outcome once it is stored, and None while another process tunes the same problem. May raise."""


@dataclass(frozen=True)
class Options:
    budget: float = DEFAULT_BUDGET  # seconds a problem, earlier searches included; infinity is exhaustive
    solvers: tuple[str, ...] = ()  # all, if empty
    campaign: str = UNLABELLED
    renew: bool = False  # count another toolchain's rows as stale, and drop those of solvers that are gone

    def __post_init__(self) -> None:
        if not self.budget > 0:
            raise RefusedError(f"the budget must be above 0 seconds, not {self.budget}")


@dataclass(frozen=True)
class Stock:
    """What a tuning holds. Both lists have the fastest first."""

    tuning: Tuning
    fresh: list[tuple[PerfRow, Candidate]]
    stale: list[PerfRow]

    def spent(self, solver: str) -> float:
        """The seconds of search that still count for a solver."""
        return 0 if any(row.solver == solver for row in self.stale) else self.tuning.budgets.get(solver, 0)


def take_stock(store: Store, tuning: Tuning, toolchain: str | None = None) -> Stock:
    """Sort a tuning's rows into fresh and stale. Given a toolchain, another one's rows are stale too."""
    stock, target = Stock(tuning, [], []), tuning.card.target
    for row in store.rows(tuning):
        current = toolchain is None or row.toolchain in (None, toolchain)
        if current and (candidate := revive(row, tuning.problem, target)):
            stock.fresh.append((row, candidate))
        else:
            stock.stale.append(row)
    return stock


@dataclass(frozen=True)
class Tuner:
    """Tunes on the evaluator's device."""

    store: Store
    pool: CompilePool
    evaluator: Evaluator

    def tune(self, request: Request, options: Options, watch: Watch = lambda _: None) -> Result:
        """Search until every solver has had the budget. If all have, nothing is compiled or launched."""
        target = self.evaluator.info.target
        self.evaluator.admit(request.problem, request.target or target)
        names = [solver.name for solver in usable(request.problem, target, options.solvers)]
        stock = self.stock(request, options)
        if any(stock.spent(name) < options.budget for name in names) or (options.renew and stock.stale):
            with self.store.claim(stock.tuning, lambda: watch(None)):
                self._search(self.stock(request, options), names, options, watch)
            stock = self.stock(request, options)
        return self.result(request, stock, options)

    def stock(self, request: Request, options: Options) -> Stock:
        info = self.evaluator.info
        toolchain = compiler(info.target.platform).toolchain if options.renew else None
        return take_stock(self.store, self.store.tuning(request.problem, info, options.campaign), toolchain)

    def result(self, request: Request, stock: Stock, options: Options) -> Result:
        rows = [row for row, _ in stock.fresh if not options.solvers or row.solver in options.solvers]
        notes = []
        toolchain = compiler(self.evaluator.info.target.platform).toolchain
        if rows and rows[0].toolchain not in (None, toolchain):
            notes.append(f"built by {rows[0].toolchain}; `finfarm tune --stale` rebuilds with {toolchain}")
        served = next((t for t in self.store.served(request.problem) if t.card == stock.tuning.card), None)
        if served and served.campaign and not options.campaign:
            notes.append(f"`find` answers from the campaign {served.campaign}, which is served over this")
        return measured(request, stock.tuning, rows, *notes)

    def _search(self, stock: Stock, names: list[str], options: Options, watch: Watch) -> None:
        tuning, problem, target = stock.tuning, stock.tuning.problem, self.evaluator.info.target
        behind = [name for name in names if stock.spent(name) < options.budget]
        redone = [row for row in stock.stale if row.solver in behind]
        if behind:
            self.store.set_budgets(tuning, {row.solver: 0 for row in redone})
            self.store.set_floor(tuning, self.evaluator.floor_ms(problem), {})
            objects = self.store.objects.of_rows(row.id for row, _ in stock.fresh if row.measurement.time_ms)
            known = [Outcome(each, row.measurement, objects.get(row.id, ())) for row, each in stock.fresh]
            first = self._old_winners(tuning, redone) + hints(
                problem, target, examples(self.store, problem, target)
            )
            for outcome in search(
                problem,
                self.pool,
                self.evaluator,
                budget=options.budget - min(map(stock.spent, behind)),
                solvers=[registry()[name] for name in behind],
                known=known,
                hints=[hint for hint in first if hint[0] in behind],
            ):
                self.store.record(tuning, outcome)
                watch(outcome)
            self.store.set_budgets(tuning, dict.fromkeys(behind, options.budget))
        # Stale rows go only now, so that an interrupted search still has its hints.
        gone = options.renew and not options.solvers
        self.store.forget(tuning, stock.stale if gone else redone)

    def _old_winners(self, tuning: Tuning, stale: Sequence[PerfRow]) -> list[tuple[str, Params]]:
        """The fastest stale rows, moved to the nearest configurations that are valid now."""
        target, taken, found = self.evaluator.info.target, Counter[str](), []
        for row in stale:
            taken[row.solver] += 1
            if row.measurement.time_ms and taken[row.solver] <= OLD_WINNERS:
                space = registry()[row.solver].space(tuning.problem, target)
                found.append((row.solver, min(space, key=partial(gap, row.params))))
        return found
