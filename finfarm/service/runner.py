"""What a worker does with a task: the same calls that the command line makes."""

import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import chain
from typing import Any

from finfarm.backends.base import CodeObject
from finfarm.db import Store
from finfarm.db.farm import Ending, Task
from finfarm.formats import Request, parse_problem, read_job
from finfarm.jobs.fin import Fin
from finfarm.jobs.find import find
from finfarm.jobs.neighbours import examples
from finfarm.jobs.results import Device
from finfarm.jobs.solvers import usable
from finfarm.jobs.tune import Options, Tuner, Watch
from finfarm.problems import Problem, RefusedError, Target
from finfarm.service.work import TUNE
from finfarm.solvers import Params, Solver
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.predict import hints
from finfarm.tuning.records import Outcome
from finfarm.tuning.strategy import Strategy, handicaps

IDLE_SECONDS = 10


class JobRunner:
    """With a device's name it tunes there. With None it only compiles. Code objects go through the store."""

    def __init__(self, store: Store, device_name: str | None) -> None:
        self._store = store
        self._device_name = device_name
        self._pool = CompilePool(store.objects)
        self._evaluator = Evaluator(device_name) if device_name else None
        self._interrupted = False
        self._using = threading.Lock()
        self._rest = threading.Timer(IDLE_SECONDS, self._free_device)
        self._verdicts = Counter[str]()
        self._earlier_seconds = 0.0
        self.device: Device | None = None
        self.post = "compile"  # unique among a host's workers, and the same after a restart
        if self._evaluator:
            info = self._evaluator.info
            self.device = Device(arch=info.target.arch, num_cu=info.target.num_cu, name=info.name)
            self.post = re.sub(r"[^\w.-]", "-", info.uuid)

    def run(self, task: Task, check: Callable[[], None]) -> Ending:
        self._rest.cancel()
        try:
            with self._using:
                return self._run(task, check)
        finally:
            self._rest = threading.Timer(IDLE_SECONDS, self._free_device)
            self._rest.start()

    def prepare(self, task: Task, check: Callable[[], None]) -> None:
        """For as long as the task's budget, compile the candidates in the order that a search begins with."""
        problem = parse_problem(task.payload["command"])[0].problem
        target, budget = Target.parse(*task.payload["target"]), task.payload["budget"]
        solvers = {solver.name: solver for solver in usable(problem, target, task.payload["solvers"])}
        for tuning in self._store.served(problem):
            spent = min(tuning.budgets.get(name, 0) for name in solvers)
            if tuning.card[:2] == (target.arch, target.num_cu) and spent >= budget:
                return
        end, pending = time.monotonic() + budget, deque[Future[CodeObject]]()
        for name, params in self._opening(problem, target, solvers):
            check()
            if time.monotonic() > end:
                break
            pending += (
                self._pool.submit(b, target) for b in solvers[name].plan(problem, target, params).builds
            )
            while len(pending) > self._pool.workers:
                wait([pending.popleft()])
        wait(pending)

    def interrupt(self) -> None:
        if self._evaluator:
            self._interrupted = True
            self._evaluator.interrupt()

    def tally(self) -> dict[str, float]:
        seconds = self._evaluator.busy_seconds if self._evaluator else 0
        return {**self._verdicts, "device_seconds": self._earlier_seconds + seconds}

    def close(self) -> None:
        self._rest.cancel()
        self._pool.close()
        self._free_device()

    def _free_device(self) -> None:
        """The last problem's tensors would hold memory that a local `tune`, or anyone else, may need."""
        if self._evaluator and self._using.acquire(blocking=False):
            self._evaluator.close()
            self._using.release()

    def _run(self, task: Task, check: Callable[[], None]) -> Ending:
        if self._evaluator and self._interrupted:  # an interrupt that came too late would hit this task
            self._evaluator.close()
            self._earlier_seconds += self._evaluator.busy_seconds
            self._evaluator, self._interrupted = Evaluator(self._device_name), False
        judged = set()

        def watch(outcome: Outcome | None) -> None:
            if outcome and (verdict := _verdict(outcome)) not in judged:  # finalists come twice
                judged.add(verdict)
                self._verdicts[outcome.measurement.verdict.value] += 1
            check()

        return (self._tune if task.kind == TUNE else self._run_fin)(task.payload, watch)

    def _tune(self, payload: dict[str, Any], watch: Watch) -> Ending:
        assert self._evaluator, "only a worker with a device listens where these are queued"
        request = Request(parse_problem(payload["command"])[0].problem)
        options = Options(payload["budget"], tuple(payload["solvers"]), baseline=payload["baseline"])
        result = Tuner(self._store, self._pool, self._evaluator).tune(request, options, watch)
        return Ending(result.model_dump(mode="json"), error=result.failure())

    def _run_fin(self, payload: dict[str, Any], watch: Watch) -> Ending:
        """A job that has a problem also gets a result: what `find` says once its steps have run."""
        job, result = read_job(payload["job"], "the job"), None
        budget = payload["budget"] or float("inf")
        output = Fin(self._store, self._pool, self._evaluator, budget=budget, watch=watch).run(job)
        target = self._evaluator.info.target if self._evaluator else job.target
        if job.problem and target and "error" not in output:
            with suppress(RefusedError):  # no solver applies, which is a fine answer to `applicability`
                result = find(self._store, Request(job.problem, target=target)).model_dump(mode="json")
        return Ending(result, output, output.get("error"))

    def _opening(
        self, problem: Problem, target: Target, solvers: dict[str, Solver[Any]]
    ) -> Iterator[tuple[str, Params]]:
        spaces = {name: solver.space(problem, target) for name, solver in solvers.items()}
        hinted = hints(problem, target, solvers.values(), examples(self._store, problem, target))
        yield from hinted
        strategy = Strategy(spaces, handicaps({n: s.precedence for n, s in solvers.items()}, dict(hinted)))
        defaults = [(name, 0) for name in spaces if strategy.claim((name, 0))]
        for name, position in chain(defaults, iter(strategy.propose, None)):
            yield name, spaces[name][position]


def _verdict(outcome: Outcome) -> tuple[str, str, str]:
    return outcome.candidate.solver, str(outcome.candidate.params), outcome.measurement.verdict
