"""The evaluator's side in the child process: the device, its lock, and the problem that is set up on it."""

import fcntl
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from math import inf
from pathlib import Path
from typing import Protocol

from finfarm.backends import open_device
from finfarm.backends.base import CodeObject, DeviceInfo
from finfarm.backends.child import deadline
from finfarm.core import Problem
from finfarm.core.plan import Plan
from finfarm.operations.buffers import DeviceBuffers
from finfarm.runtime.program import Program
from finfarm.tuning import timing
from finfarm.tuning.records import Measurement, Verdict
from finfarm.tuning.verifier import DamageError, Launchable, TooSlowError, Verifier, WrongResultError

HOPELESS = 8  # a candidate this many times slower than the best is not worth checking
LAUNCH_MS = 0.1  # what a launch outside a graph may add


class Entrant(Protocol):
    """Whatever can be verified and timed. It is pickled, and opened in the child."""

    def open(self, verifier: Verifier) -> AbstractContextManager[Launchable]: ...


@dataclass(frozen=True)
class Entry:
    """A compiled candidate."""

    plan: Plan
    objects: Sequence[CodeObject]

    @contextmanager
    def open(self, verifier: Verifier) -> Iterator[Launchable]:
        with closing(
            Program(
                verifier.device, self.plan, [code.binary for code in self.objects], verifier.problem.scalars
            )
        ) as program:
            yield program


class DeviceState:
    verifier: Verifier

    def __init__(self, name: str | None) -> None:
        self.device = open_device(name)
        self.load = cache(self.device.load)
        lock = Path(tempfile.gettempdir(), f"finfarm-{self.device.info.uuid}.lock")
        lock.mkdir(exist_ok=True)  # a folder, which every user may open
        self._lock = os.open(lock, os.O_RDONLY)

    @contextmanager
    def alone(self, seconds: float) -> Iterator[None]:
        """Wait until no other finfarm process uses the device. Only then does the deadline start."""
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        deadline(seconds)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)


_state = cache(DeviceState)


def describe(name: str | None) -> DeviceInfo:
    return _state(name).device.info


def bandwidth(name: str | None) -> float:
    """Bytes a second, read and written, in a copy too large for the cache."""
    state = _state(name)
    device = state.device
    nbytes = min(16 * device.info.cache_bytes, device.info.memory // 16)
    if device.info.target.platform == "cpu":
        nbytes = min(nbytes, 2**26)
    with state.alone(60), closing(DeviceBuffers(device, {})) as buffers:
        source, destination = buffers.allocate(nbytes), buffers.allocate(nbytes)
        quickest = min(device.time(lambda: device.copy(destination, source, nbytes)) for _ in range(5))
    return 2e3 * nbytes / quickest


def prepare(name: str | None, seconds: float, problem: Problem, tools: Sequence[CodeObject]) -> None:
    """Make the problem's test data and references, in place of the last one's."""
    state = _state(name)
    with state.alone(seconds):
        if hasattr(state, "verifier"):
            state.verifier.buffers.close()
        modules = {used.kernel: state.load(code.binary) for code in tools for used in code.kernels}
        state.verifier = Verifier(DeviceBuffers(state.device, modules), problem)


def verify(name: str | None, seconds: float, entry: Entry) -> None:
    state = _state(name)
    with state.alone(seconds), entry.open(state.verifier) as launchable:
        state.verifier.verify(launchable)


def evaluate(name: str | None, seconds: float, entry: Entry, best_ms: float) -> Measurement:
    state = _state(name)
    with state.alone(seconds), entry.open(state.verifier) as launchable:
        try:
            rough_ms = state.verifier.verify(launchable, HOPELESS * best_ms + LAUNCH_MS)
        except TooSlowError as error:
            return Measurement(Verdict.PRUNED, evidence=str(error))
        with state.verifier.timer(launchable, rough_ms) as sample:
            return timing.measure(sample, best_ms)


def race(name: str | None, seconds: float, entries: Sequence[Entrant]) -> list[Measurement]:
    """Verify the finalists again, and that they repeat if they say so, then time them in turns."""
    state = _state(name)
    verifier = state.verifier
    results: dict[int, Measurement] = {}
    with state.alone(seconds), ExitStack() as stack:
        passed, rough_ms = {}, inf
        for index, entry in enumerate(entries):
            launchable = stack.enter_context(entry.open(verifier))
            try:
                rough_ms = min(rough_ms, verifier.verify(launchable))
                if launchable.plan.deterministic:
                    verifier.verify_repeatable(launchable)
                passed[index] = launchable
            except DamageError:
                raise
            except WrongResultError as error:
                results[index] = Measurement(Verdict.WRONG_RESULT, evidence=str(error))
        samplers = [
            stack.enter_context(verifier.timer(launchable, rough_ms)) for launchable in passed.values()
        ]
        results.update(zip(passed, timing.race(samplers), strict=True))
    return [results[index] for index in range(len(entries))]
