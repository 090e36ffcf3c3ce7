"""Verify and time candidates on one device. They run in a child process, so that a fault costs only that."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from math import inf
from typing import Self, TypeVar

from finfarm.backends.base import CodeObject, CompileError, Device, DeviceError, DeviceInfo
from finfarm.backends.child import Child, ChildDiedError, DeadlineError, InterruptedCallError
from finfarm.core import Problem, RefusedError, Target
from finfarm.core.plan import Build, Plan
from finfarm.operations.buffers import FaultyReferenceError
from finfarm.tuning import evaluator_process, verifier
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator_process import TRIAL_SECONDS, Entrant, Entry
from finfarm.tuning.records import Measurement, Verdict
from finfarm.tuning.verifier import DamageError, WrongResultError

R = TypeVar("R")
GIB = 2**30


def floor_ms(problem: Problem, target: Target, clock_hz: float, bandwidth: float) -> float:
    """The time to move each tensor once, or to do the arithmetic at the peak rate, whichever is longer."""
    rate = {4: target.fp32_rate, 2: target.fp16_rate, 1: 2 * target.fp16_rate}[problem.tensors[0].dtype.size]
    if "tf32" in problem.additions and (target.has("mma") or target.has("mfma_xf32")):
        rate = target.fp16_rate // 2
    return 1e3 * max(problem.traffic / bandwidth, problem.flops / (rate * target.num_cu * clock_hz))


class Evaluator:
    """`patience` is the seconds that a candidate gets on top of a generous multiple of the problem's floor.

    Threads may share an evaluator. They take turns on the device.
    """

    def __init__(self, device: str | None = None, patience: float = 20.0) -> None:
        self._device, self._patience = device, patience
        self.busy_seconds = 0.0  # spent in calls to the device's process
        self._child = Child()
        self._device_lock = threading.RLock()
        self._opened = self._interrupted = False
        self._prepared: dict[str, Problem] = {}  # by key
        self._held: list[Problem] = []
        self._memory_freed = threading.Condition()
        self._checkers: dict[Build, CodeObject] = {}
        self._compiling = threading.Lock()

    @cached_property
    def info(self) -> DeviceInfo:
        with self._device_lock:
            return self._open()

    @cached_property
    def bandwidth(self) -> float:
        """The measured copy rate, in bytes a second."""
        with self._device_lock, _refusing(f"cannot measure the copy rate of {self.info.name}"):
            self._open()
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

    @contextmanager
    def holding(self, problem: Problem) -> Iterator[None]:
        """Keep a problem set up while others are too. Waits until they all fit in half of the device's memory."""

        def fits() -> bool:
            needed = sum(verifier.footprint(each, self.info) for each in (*self._held, problem))
            return not self._held or problem in self._held or needed < self.info.memory / 2

        with self._memory_freed:
            self._memory_freed.wait_for(fits)
            self._held.append(problem)
        try:
            yield
        finally:
            with self._memory_freed:
                self._held.remove(problem)
                self._memory_freed.notify_all()

    def prepare(self, problem: Problem) -> None:
        """Set the problem up, unless it is. The other methods do so too; this lets it overlap compiling."""
        if self._prepared.get(problem.key) == problem:
            return
        with _refusing(f"cannot set this problem up on {self.info.name}"):
            checkers = self._compiled(verifier.builds(problem))
            with self._device_lock:
                if not self._opened:
                    self._open()
                keep = {each.key: each for each in self._held if self._prepared.get(each.key) == each}
                self._prepared = keep
                self._call(evaluator_process.prepare, TRIAL_SECONDS, problem, checkers, list(keep))
                self._prepared[problem.key] = problem

    def verify(
        self, problem: Problem, plan: Plan, objects: Sequence[CodeObject], *, full: bool = True
    ) -> Measurement | None:
        """The failure, or None if the plan passes every trial, or without `full` the quick ones."""
        entry = self._entry(plan, objects)
        return self._attempt(evaluator_process.verify, self._deadline(problem), problem, entry, full)

    def evaluate(
        self, problem: Problem, plan: Plan, objects: Sequence[CodeObject], best_ms: float = inf
    ) -> Measurement:
        """Run the quick trials, then time. A candidate far slower than `best_ms` is cut short."""
        entry = self._entry(plan, objects)
        if plan.workspace > self.info.memory - verifier.footprint(problem, self.info):
            return Measurement(Verdict.PRUNED, evidence="its workspace does not fit in the device's memory")
        seconds = min(self._deadline(problem), self._patience / 4 + 0.2 * best_ms)
        return self._attempt(evaluator_process.evaluate, seconds, problem, entry, best_ms)

    def verify_all(self, problem: Problem, entries: Sequence[Entry]) -> Sequence[Measurement | None]:
        """As `verify` for each, in less time."""
        return self._together(evaluator_process.verify_all, problem, entries)

    def race(self, problem: Problem, entries: Sequence[Entrant]) -> list[Measurement]:
        """Run the quick trials on finalists, and time them again, interleaved."""
        return self._together(evaluator_process.race, problem, entries)

    def run(self, function: Callable[[Device], object], seconds: float) -> None:
        """Call a function in the device's process, alone on the device. If it faults, the process is replaced."""
        with self._device_lock, suppress(MemoryError, DeviceError, ChildDiedError):
            self._call(evaluator_process.run, seconds, function)

    def interrupt(self) -> None:
        """From any thread: stop the running kernel. That call and all later ones raise InterruptedCallError."""
        self._interrupted = True
        self._child.interrupt()

    def close(self) -> None:
        with self._device_lock:
            self._opened, self._prepared = False, {}
            self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> DeviceInfo:
        seconds = 3 * self._patience
        with _refusing("cannot open the device"):
            try:
                info = self._call(evaluator_process.describe, seconds)
            except DeadlineError:
                raise DeviceError(f"its driver did not answer within {seconds:g} s") from None
        self._opened = True
        return info

    def _compiled(self, builds: Sequence[Build]) -> list[CodeObject]:
        if any(build not in self._checkers for build in builds):
            with self._compiling, CompilePool(workers=len(builds)) as pool:
                jobs = {build: pool.submit(build, self.info.target) for build in builds}
                self._checkers |= {build: job.result() for build, job in jobs.items()}
        return [self._checkers[build] for build in builds]

    def _entry(self, plan: Plan, objects: Sequence[CodeObject]) -> Entry:
        for code in objects:
            if code.arch != self.info.target.arch:
                raise RefusedError(
                    f"the code object is for {code.arch}, and this device is {self.info.target.arch}"
                )
        return Entry(plan, objects)

    def _deadline(self, problem: Problem) -> float:
        return self._patience + 10 * self.floor_ms(problem)

    def _together(
        self, function: Callable[..., list[R]], problem: Problem, entries: Sequence[Entrant]
    ) -> list[R | Measurement]:
        results = self._attempt(function, self._deadline(problem), problem, entries)
        if not isinstance(results, Measurement):
            return list(results)
        if len(entries) == 1:
            return [results]
        # One of them crashed or hung. Trying each alone shows which.
        return [self._together(function, problem, [entry])[0] for entry in entries]

    def _attempt(
        self, function: Callable[..., R], seconds: float, problem: Problem, *args: object
    ) -> R | Measurement:
        """Call the child, and turn whatever a candidate can do to it into a verdict."""
        try:
            with self._device_lock:
                self.prepare(problem)
                return self._call(function, seconds, problem, *args)
        except WrongResultError as error:
            return Measurement(Verdict.WRONG_RESULT, evidence=str(error))
        except FaultyReferenceError as error:
            raise RefusedError(f"cannot set this problem up on {self.info.name}: {error}") from error
        except DeadlineError as error:
            return Measurement(Verdict.TIMED_OUT, evidence=str(error))
        except MemoryError:
            return Measurement(Verdict.PRUNED, evidence="the device ran out of memory")
        except (DeviceError, ChildDiedError) as error:
            return Measurement(Verdict.CRASHED, evidence=str(error))

    def _call(self, function: Callable[..., R], *args: object) -> R:
        """After anything but a plain wrong result, the child's state is suspect and it is replaced."""
        if self._interrupted:
            raise InterruptedCallError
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
    """A failure that is no candidate's fault refuses the request."""
    try:
        yield
    except (MemoryError, CompileError, DeviceError, ChildDiedError, FaultyReferenceError) as error:
        raise RefusedError(f"{what}: {error}") from error
