"""Tuning a list of problems: each with its own budget, all under one, or just what has gone stale."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic

from finfarm.core import RefusedError
from finfarm.db import Card
from finfarm.formats import Reading, Request
from finfarm.jobs.batch import each
from finfarm.jobs.results import Error, Report, Result
from finfarm.jobs.tune.tuner import DEFAULT_BUDGET, Options, Tuner, Watch, check_budget

GLANCE = 0.001  # a budget that buys only the defaults and the hints, which every search tries
LEAST_SHARE = 1.0  # seconds; less would go on setting the problem up again


@dataclass
class Workload:
    """`report` always holds what has been measured so far, so an interrupt loses nothing."""

    tuner: Tuner
    options: Options
    watch: Callable[[Request], Watch] = lambda _: lambda _: None
    report: Report[Result] = field(default_factory=Report[Result])

    def tune(self, reading: Reading, total: float | None = None) -> None:
        if total is None:
            each(reading, lambda request: self._tune(request, self.options), self.report)
        else:
            self._share(reading, total)

    def renew(self, reading: Reading | None, budget: float | None) -> None:
        """Redo the stale rows of these problems, or of all on this device; by default in the old budget."""
        options, info = replace(self.options, renew=True), self.tuner.evaluator.info
        card = Card(info.target.arch, info.target.num_cu, info.name)
        stored = {t.problem: t for t in self.tuner.store.tunings(options.campaign) if t.card == card}
        if options.campaign and not stored:
            raise RefusedError(f"this device has no results in the campaign {options.campaign!r}")
        if reading is None:
            reading = Reading([Request(problem, tuning.key) for problem, tuning in stored.items()])
        stale = [r for r in reading.requests if r.problem in stored and self.tuner.stored(r, options).stale]

        def again(request: Request) -> Result:
            before = max(stored[request.problem].budgets.values(), default=0) or DEFAULT_BUDGET
            return self._tune(request, replace(options, budget=budget or before))

        each(replace(reading, requests=stale), again, self.report)

    def _share(self, reading: Reading, total: float) -> None:
        """Glance at every problem, then spend the rest of `total` where calls × time above the floor is most.

        Earlier searches of these problems count towards the total. No problem gets more than its own budget.
        """
        check_budget(total, "total budget")
        glanced: list[Request] = []

        def glance(request: Request) -> Result:
            result = self._tune(request, replace(self.options, budget=GLANCE))
            glanced.append(request)
            return result

        each(reading, glance, self.report)
        held = [self.tuner.stored(request, self.options) for request in glanced]
        end = monotonic() + total - sum({rows.tuning.id: rows.tuning.seconds for rows in held}.values())
        for index, seconds in _shares([_excess(result) for result in self.report.results], end):
            spent = max(held[index].tuning.budgets.values())
            options = replace(self.options, budget=min(spent + seconds, self.options.budget), retry=False)
            self._improve(index, glanced[index], options)

    def _improve(self, index: int, request: Request, options: Options) -> None:
        """Tune a problem further, and put the outcome in the place of its earlier result."""
        try:
            failure = self.tuner.tune(request, options, self.watch(request)).failure()
        except RefusedError as error:
            failure = str(error)
        finally:
            self.report.results[index] = self._stored(request, options)
        if failure:
            self.report.errors.append(Error(where=request.where, message=failure))

    def _tune(self, request: Request, options: Options) -> Result:
        try:
            return self.tuner.tune(request, options, self.watch(request))
        except KeyboardInterrupt:
            partial = self._stored(request.noting("interrupted before its budget was spent"), options)
            if partial.candidates:
                self.report.results.append(partial)
            raise

    def _stored(self, request: Request, options: Options) -> Result:
        return self.tuner.result(request, self.tuner.stored(request, options), options)


def _excess(result: Result) -> float:
    """The most that further tuning could save. Floors are rough, so a kernel at one gets a little."""
    time_ms = result.best.time_ms if result.best else None
    return result.count * max(time_ms - (result.floor_ms or 0), time_ms / 50) if time_ms else 0


def _shares(weights: Sequence[float], end: float) -> Iterator[tuple[int, float]]:
    """Divide the time until `end` by weight, the heaviest first. What one leaves unused goes to the rest."""
    order = sorted(
        (index for index, weight in enumerate(weights) if weight), key=lambda index: -weights[index]
    )
    whole = sum(weights)
    while order and (end - monotonic()) * weights[order[-1]] / whole < LEAST_SHARE:
        whole -= weights[order.pop()]
    for index in order:
        if (left := end - monotonic()) > 0:
            yield index, left * weights[index] / max(whole, weights[index])
        whole -= weights[index]
