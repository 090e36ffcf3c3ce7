"""A worker's device: used by one task at a time, closed when idle, and checked whenever something fails on it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf

from finfarm.backends.base import CodeObject
from finfarm.core import Problem
from finfarm.core.plan import Plan
from finfarm.jobs.doctor import check_device
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.evaluator_process import Entrant, Entry
from finfarm.tuning.records import Measurement

IDLE_SECONDS = 10


class BrokenDeviceError(Exception):
    """The device fails even a kernel that is known to be right."""


class CheckingEvaluator(Evaluator):
    """Checks the device before it reports a candidate's failure, since the verdict is stored for the whole farm."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._name = name

    def fault(self) -> str | None:
        self.close()  # a GPU may admit only one process
        check = check_device(self._name)
        return None if check.ok else check.detail

    def require_working(self) -> None:
        if fault := self.fault():
            raise BrokenDeviceError(fault)

    def evaluate(
        self, problem: Problem, plan: Plan, objects: Sequence[CodeObject], best_ms: float = inf
    ) -> Measurement:
        measurement = super().evaluate(problem, plan, objects, best_ms)
        if measurement.verdict.failed:
            self.require_working()
        return measurement

    def race(self, problem: Problem, entries: Sequence[Entrant]) -> list[Measurement]:
        measurements = super().race(problem, entries)
        if any(measurement.verdict.failed for measurement in measurements):
            self.require_working()
        return measurements

    def verify_all(self, problem: Problem, entries: Sequence[Entry]) -> Sequence[Measurement | None]:
        failures = super().verify_all(problem, entries)
        if any(failures):
            self.require_working()
        return failures


class WorkerDevice:
    def __init__(self, name: str) -> None:
        self._name = name
        self._evaluator = CheckingEvaluator(name)
        self._interrupted = False
        self._earlier_seconds = 0.0
        self._in_use = threading.Lock()
        self._idle_timer = threading.Timer(IDLE_SECONDS, self._free)
        self.info = self._evaluator.info

    @property
    def busy_seconds(self) -> float:
        return self._earlier_seconds + self._evaluator.busy_seconds

    @contextmanager
    def use(self) -> Iterator[CheckingEvaluator]:
        self._idle_timer.cancel()
        try:
            with self._in_use:
                if self._interrupted:  # an interrupt that came too late for the last task would hit this one
                    self._evaluator.close()
                    self._earlier_seconds = self.busy_seconds
                    self._evaluator, self._interrupted = CheckingEvaluator(self._name), False
                yield self._evaluator
        finally:
            self._idle_timer = threading.Timer(IDLE_SECONDS, self._free)
            self._idle_timer.start()

    def interrupt(self) -> None:
        self._interrupted = True
        self._evaluator.interrupt()

    def close(self) -> None:
        self._idle_timer.cancel()
        self._free()

    def _free(self) -> None:
        """The last problem's tensors would hold memory that a local `tune`, or anyone else, may need."""
        if self._in_use.acquire(blocking=False):
            self._evaluator.close()
            self._in_use.release()
