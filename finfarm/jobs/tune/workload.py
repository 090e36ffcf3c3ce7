"""Tuning a list of problems: each with its own budget, all under one, or just what has gone stale."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from time import monotonic
from typing import cast

from finfarm.backends.child import InterruptedCallError
from finfarm.core import Problem, RefusedError
from finfarm.core.signature import UnknownProblem
from finfarm.db import Card
from finfarm.formats import Reading, Request
from finfarm.jobs.batch import each
from finfarm.jobs.results import Error, Report, Result
from finfarm.jobs.tune.machine import searches_per_device
from finfarm.jobs.tune.tuner import DEFAULT_BUDGET, Options, Tuner, Watch, check_budget
from finfarm.tuning import baseline
from finfarm.tuning.records import Outcome
from finfarm.tuning.share import Share

LEAST_BUDGET = 0.001  # buys only the defaults and the hints, which every search tries
LEAST_SHARE = 1.0  # seconds; less would go on setting the problem up again


@dataclass
class Workload:
    """`report` always holds what has been measured so far, so an interrupt loses nothing.

    Several problems are tuned at a time, on the tuner's device and on those of `others`.
    """

    tuner: Tuner
    options: Options
    watch: Callable[[Request], Watch] = lambda _: lambda _: None
    report: Report[Result] = field(default_factory=Report[Result])
    others: Sequence[Tuner] = ()
    finished: Callable[[], None] = lambda: None  # called after each problem

    def tune(self, reading: Reading, total: float | None = None) -> None:
        if total is None:
            self._tune_all(reading, lambda _: self.options)
        else:
            self._share(reading, total)

    def renew(self, reading: Reading | None, budget: float | None) -> None:
        """Redo the stale rows of these problems, or of all on this device; by default in the old budget."""
        options, card = replace(self.options, renew=True), self._card
        stored = {t.problem: t for t in self.tuner.store.tunings(options.campaign) if t.card == card}
        if options.campaign and not stored:
            raise RefusedError(f"this device has no results in the campaign {options.campaign!r}")
        if reading is None:
            reading = Reading([Request(p, p.key) for p in stored if not isinstance(p, UnknownProblem)])
            if unknown := {p.signature.operation for p in stored if isinstance(p, UnknownProblem)}:
                logging.getLogger(__name__).warning(
                    "left out, because these operations are not installed or have other fields now: %s",
                    ", ".join(sorted(unknown)),
                )
        stale = [
            r for r in reading.requests if r.problem in stored and self.tuner.stored(r, options).outdated
        ]

        def again(request: Request) -> Options:
            before = max(stored[request.problem].budgets.values(), default=0) or DEFAULT_BUDGET
            return replace(options, budget=budget or before)

        self._tune_all(replace(reading, requests=stale), again)

    def _share(self, reading: Reading, total: float) -> None:
        """Give each problem the least budget, then spend the rest where calls × time above the floor is most.

        Earlier searches of these problems count towards the total. No problem gets more than its own budget.
        """
        check_budget(total, "total budget")
        tuned = self._tune_all(reading, lambda _: replace(self.options, budget=LEAST_BUDGET))
        held = [self.tuner.stored(request, self.options) for request in tuned]
        end = monotonic() + total - sum({rows.tuning.id: rows.tuning.seconds for rows in held}.values())
        for index, seconds in _shares([_excess(result) for result in self.report.results], end):
            spent = max(held[index].tuning.budgets.values())
            options = replace(self.options, budget=min(spent + seconds, self.options.budget), retry=False)
            self._improve(index, tuned[index], options)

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

    def _tune_all(self, reading: Reading, options: Callable[[Request], Options]) -> list[Request]:
        """Report on each request, in their order. Returns those that were not refused."""
        share, tuners = Share(), [self.tuner, *self.others]
        idle = SimpleQueue[Tuner]()  # one for each search that may run at a time
        for tuner in tuners * searches_per_device(self.tuner, len(tuners)):
            idle.put(replace(tuner, share=share))

        def work(request: Request) -> Result | None:
            tuner = idle.get()
            try:
                return None if share.stopped.done() else self._tune(tuner, request, options(request))
            finally:
                idle.put(tuner)

        unmeasured = self._without_baseline(reading)
        jobs: dict[int, Future[Result | None]] = {}
        with ThreadPoolExecutor(idle.qsize(), "tune") as threads:
            try:
                for request in reading.requests:
                    jobs[id(request)] = threads.submit(work, request)
                baseline.warm_up(unmeasured, self.tuner.evaluator)
                wait(jobs.values())
            except BaseException as error:
                share.stop(error)
                for tuner in tuners:
                    tuner.evaluator.interrupt()
        begun = [
            r for r in reading.requests if (job := jobs.get(id(r))) and (job.exception() or job.result())
        ]
        each(replace(reading, requests=begun), lambda r: cast(Result, jobs[id(r)].result()), self.report)
        if share.stopped.done():
            raise share.stopped.result()
        return [request for request in begun if not jobs[id(request)].exception()]

    def _tune(self, tuner: Tuner, request: Request, options: Options) -> Result | None:
        """Whatever is not a refusal stops every search. Each then gives what it has measured, if anything."""

        def watch(outcome: Outcome | None) -> None:
            told(outcome)
            if tuner.share.stopped.done():
                raise InterruptedCallError

        try:
            told = self.watch(request)
            return tuner.tune(request, options, watch)
        except RefusedError:
            raise
        except BaseException as error:
            tuner.share.stop(error)
            partial = self._stored(request.noting("interrupted before its budget was spent"), options)
            return partial if partial.candidates else None
        finally:
            self.finished()

    def _without_baseline(self, reading: Reading) -> list[Problem]:
        """Those whose baseline is worth warming up: a single one would gain nothing."""
        if not self.options.baseline or len(reading.requests) < 2:
            return []
        card, campaign = self._card, self.options.campaign
        _ = self.tuner.evaluator.bandwidth  # measured now, or the searches would wait for the warm-up
        done = {
            t.key
            for t in self.tuner.store.tunings(campaign)
            if t.card == card and baseline.is_current(t.baseline)
        }
        return [request.problem for request in reading.requests if request.problem.key not in done]

    @property
    def _card(self) -> Card:
        info = self.tuner.evaluator.info
        return Card(info.target.arch, info.target.num_cu, info.name)

    def _stored(self, request: Request, options: Options) -> Result:
        return self.tuner.result(request, self.tuner.stored(request, options), options)


def _excess(result: Result) -> float:
    """The most that further tuning could save. A kernel at its floor gets a little, since floors are rough.

    One well under it, such as Winograd, is not limited by it.
    """
    if not (time_ms := result.best and result.best.time_ms):
        return 0
    floor_ms = result.floor_ms or 0
    return result.count * (time_ms if time_ms < 0.9 * floor_ms else max(time_ms - floor_ms, time_ms / 50))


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
