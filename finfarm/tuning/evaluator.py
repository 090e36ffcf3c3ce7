"""Verify and time candidates on one device, from a safe distance: they run in a child process."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import inf
from typing import Self, TypeVar

from finfarm.backends.base import CodeObject, CompileError, DeviceError, DeviceInfo
from finfarm.backends.child import Child, ChildDiedError, DeadlineError
from finfarm.core import Problem, RefusedError, Target
from finfarm.core.plan import Plan
from finfarm.operations.buffers import FaultyReferenceError
from finfarm.tuning import evaluator_process, verifier
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator_process import Entrant, Entry
from finfarm.tuning.records import Measurement, Verdict
from finfarm.tuning.verifier import DamageError, WrongResultError

R = TypeVar("R")
GIB = 2**30


def floor_ms(problem: Problem, target: Target, clock_hz: float, bandwidth: float) -> float:
    """The time to move each tensor once, or to do the arithmetic at the peak rate, whichever is longer."""
    rate = {4: target.fp32_rate, 2: target.fp16_rate, 1: 2 * target.fp16_rate}[problem.tensors[0].dtype.size]
    return 1e3 * max(problem.traffic / bandwidth, problem.flops / (rate * target.num_cu * clock_hz))


class Evaluator:
    """`patience` is the seconds that a candidate gets on top of a generous multiple of the problem's floor."""

    def __init__(self, device: str | None = None, patience: float = 20.0) -> None:
        self._device, self._patience = device, patience
        self.busy_seconds = 0.0  # spent in calls to the device's process
        self._child = Child()
        self._prepared: Problem | None = None

    @cached_property
    def info(self) -> DeviceInfo:
        with _refusing("cannot open the device"):
            return self._call(evaluator_process.describe)

    @cached_property
    def bandwidth(self) -> float:
        """The measured copy rate, in bytes a second."""
        with _refusing(f"cannot measure the copy rate of {self.info.name}"):
            return self._call(evaluator_process.bandwidth)

    def floor_ms(self, problem: Problem) -> float:
        return floor_ms(problem, self.info.target, self.info.clock_hz, self.bandwidth)

    def admit(self, problem: Problem, target: Target) -> None:
        """Refuse what this device cannot time, before anything is compiled."""
        here = self.info.target
        if target.arch != here.arch:
            raise RefusedError(
                f"cannot time for {target.arch}: this device is {here.arch} ({self.info.name}). Use "
                f"`finfarm compile --arch {target.arch}` here, or tune on a worker with that GPU"
            )
        if (needed := verifier.footprint(problem, self.info)) > self.info.memory:
            raise RefusedError(
                f"this problem needs {needed / GIB:.1f} GiB with its reference, and "
                f"{self.info.name} has {self.info.memory / GIB:.1f} GiB"
            )

    def prepare(self, problem: Problem) -> None:
        """Set the problem up, unless it is. The other methods do so too; this lets it overlap compiling."""
        if self._prepared == problem:
            return
        with _refusing(f"cannot set this problem up on {self.info.name}"):
            with CompilePool(workers=2) as pool:
                jobs = [pool.submit(build, self.info.target) for build in verifier.builds(problem)]
                tools = [job.result() for job in jobs]
            self._call(evaluator_process.prepare, 60 + 10 * self._deadline(problem), problem, tools)
        self._prepared = problem

    def verify(self, problem: Problem, plan: Plan, objects: Sequence[CodeObject]) -> Measurement | None:
        """The failure, or None if the plan is right."""
        return self._attempt(
            problem, evaluator_process.verify, self._deadline(problem), self._entry(plan, objects)
        )

    def evaluate(
        self, problem: Problem, plan: Plan, objects: Sequence[CodeObject], best_ms: float = inf
    ) -> Measurement:
        """Verify, then time. A candidate far slower than `best_ms` is cut short."""
        entry = self._entry(plan, objects)
        if plan.workspace > self.info.memory - verifier.footprint(problem, self.info):
            return Measurement(Verdict.PRUNED, evidence="its workspace does not fit in the device's memory")
        seconds = min(self._deadline(problem), self._patience / 4 + 0.2 * best_ms)
        return self._attempt(problem, evaluator_process.evaluate, seconds, entry, best_ms)

    def race(self, problem: Problem, entries: Sequence[Entrant]) -> list[Measurement]:
        """Verify and time finalists again, interleaved."""
        results = self._attempt(
            problem, evaluator_process.race, 3 * len(entries) * self._deadline(problem), entries
        )
        if not isinstance(results, Measurement):
            return results
        if len(entries) == 1:
            return [results]
        return [self.race(problem, [entry])[0] for entry in entries]  # one of them broke the race: find it

    def interrupt(self) -> None:
        """From any thread: stop the running kernel, and make the call raise InterruptedCallError."""
        self._child.interrupt()

    def close(self) -> None:
        self._prepared = None
        self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _entry(self, plan: Plan, objects: Sequence[CodeObject]) -> Entry:
        for code in objects:
            if code.arch != self.info.target.arch:
                raise RefusedError(
                    f"the code object is for {code.arch}, and this device is {self.info.target.arch}"
                )
        return Entry(plan, objects)

    def _deadline(self, problem: Problem) -> float:
        return self._patience + 10 * self.floor_ms(problem)

    def _attempt(self, problem: Problem, function: Callable[..., R], *args: object) -> R | Measurement:
        """Call the child, and turn whatever a candidate can do to it into a verdict."""
        self.prepare(problem)
        try:
            return self._call(function, *args)
        except WrongResultError as error:
            return Measurement(Verdict.WRONG_RESULT, evidence=str(error))
        except DeadlineError as error:
            return Measurement(Verdict.TIMED_OUT, evidence=str(error))
        except MemoryError:
            return Measurement(Verdict.PRUNED, evidence="the device ran out of memory")
        except (DeviceError, ChildDiedError) as error:
            return Measurement(Verdict.CRASHED, evidence=str(error))

    def _call(self, function: Callable[..., R], *args: object) -> R:
        """After anything but a plain wrong result, the child's state is suspect and it is replaced."""
        began = time.monotonic()
        try:
            return self._child.call(function, self._device, *args)
        except BaseException as error:
            if isinstance(error, DamageError) or not isinstance(error, WrongResultError):
                self.close()
            raise
        finally:
            self.busy_seconds += time.monotonic() - began


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """With no candidate to hold a failure against, the request fails."""
    try:
        yield
    except (MemoryError, CompileError, DeviceError, ChildDiedError, FaultyReferenceError) as error:
        raise RefusedError(f"{what}: {error}") from error
