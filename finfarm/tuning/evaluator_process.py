"""The evaluator's side in the child process: the device, its lock, and the problems that are set up on it."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Protocol

from finfarm.backends import open_device
from finfarm.backends.base import CodeObject, Device, DeviceInfo
from finfarm.backends.child import deadline
from finfarm.core import Problem
from finfarm.core.plan import Plan
from finfarm.operations.buffers import DeviceBuffers
from finfarm.runtime.program import Program
from finfarm.tuning import timing
from finfarm.tuning.records import Measurement, Verdict, Verified
from finfarm.tuning.verifier import DamageError, Launchable, TooSlowError, Verifier, WrongResultError

PRUNE_FACTOR = 8  # a candidate this many times slower than the best is not worth checking
LAUNCH_MS = 0.1  # what a launch outside a graph may add
TRIAL_SECONDS = 600  # to make a trial, which may run a user's NumPy reference several times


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
    def __init__(self, name: str | None) -> None:
        self.device = open_device(name)
        self.verifiers: dict[str, Verifier] = {}  # by the problem's key
        self.load = cache(self.device.load)
        lock = Path(tempfile.gettempdir(), f"finfarm-{self.device.info.uuid}.lock")
        with suppress(FileExistsError):
            lock.mkdir()
            lock.chmod(0o755)  # every user must be able to open it, whatever the umask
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


def describe(name: str | None, seconds: float) -> DeviceInfo:
    """Open the device. A driver may hang in that."""
    deadline(seconds)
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


def run(name: str | None, seconds: float, function: Callable[[Device], object]) -> None:
    state = _state(name)
    with state.alone(seconds):
        function(state.device)


def prepare(
    name: str | None,
    seconds: float,
    problem: Problem,
    checkers: Sequence[CodeObject],
    keep: Collection[str] = (),
) -> None:
    """Make the problem's quick trials, in place of those of all problems whose keys are not in `keep`."""
    state = _state(name)
    with state.alone(seconds):
        for key in [key for key in state.verifiers if key not in keep or key == problem.key]:
            state.verifiers.pop(key).close()
        modules = {used.kernel: state.load(code.binary) for code in checkers for used in code.kernels}
        state.verifiers[problem.key] = Verifier(DeviceBuffers(state.device, modules), problem)


def verify(name: str | None, seconds: float, problem: Problem, entry: Entry, full: bool = True) -> None:
    """Raises WrongResultError unless the entry passes every trial, or without `full` the quick ones."""
    if failure := verify_all(name, seconds, problem, [entry], full)[0]:
        raise WrongResultError(failure.evidence)


def verify_all(
    name: str | None, seconds: float, problem: Problem, entries: Sequence[Entry], full: bool = True
) -> list[Measurement | None]:
    """Each entry's failure, if any. They go through the trials together, so that each is made once."""
    state = _state(name)
    verifier = state.verifiers[problem.key]
    with state.alone(seconds), ExitStack() as stack:
        group = _Group([stack.enter_context(entry.open(verifier)) for entry in entries], seconds)
        if not full:
            group.test(verifier.verify_quick)
        tests = stack.enter_context(closing(_full_tests(verifier)))
        while full and group.passing and (test := next(tests, None)):
            group.test(test)
    return [group.failures.get(index) for index in range(len(entries))]


def evaluate(name: str | None, seconds: float, problem: Problem, entry: Entry, best_ms: float) -> Measurement:
    state = _state(name)
    verifier = state.verifiers[problem.key]
    with state.alone(seconds), entry.open(verifier) as launchable:
        try:
            rough_ms = verifier.verify_quick(launchable, PRUNE_FACTOR * best_ms + LAUNCH_MS)
        except TooSlowError as error:
            return Measurement(Verdict.PRUNED, evidence=str(error))
        with verifier.timer(launchable, rough_ms) as timer:
            measurement = timing.measure(timer.sample, best_ms)
            verifier.verify_replay(launchable, timer.replay)
    return replace(measurement, verified=Verified.QUICK)


def race(name: str | None, seconds: float, problem: Problem, entries: Sequence[Entrant]) -> list[Measurement]:
    """Run the quick trials, then time those that pass in turns."""
    state = _state(name)
    verifier = state.verifiers[problem.key]
    with state.alone(seconds), ExitStack() as stack:
        group = _Group([stack.enter_context(entry.open(verifier)) for entry in entries], seconds)
        rough_ms: list[float] = []
        group.test(lambda launchable: rough_ms.append(verifier.verify_quick(launchable)))
        deadline(3 * len(entries) * seconds)
        passing = dict(group.passing)
        timers = {each: stack.enter_context(verifier.timer(each, min(rough_ms))) for each in passing.values()}
        times = dict(zip(passing, timing.race([timer.sample for timer in timers.values()]), strict=True))
        group.test(lambda launchable: verifier.verify_replay(launchable, timers[launchable].replay))
    results = times | group.failures
    return [replace(results[index], verified=Verified.QUICK) for index in range(len(entries))]


class _Group:
    """Launchables that are tested together, by position. One that fails drops out."""

    def __init__(self, launchables: Sequence[Launchable], seconds: float) -> None:
        self.passing, self._seconds = dict(enumerate(launchables)), seconds
        self.failures: dict[int, Measurement] = {}

    def test(self, test: Callable[[Launchable], object]) -> None:
        for index, launchable in list(self.passing.items()):
            deadline(self._seconds)
            try:
                test(launchable)
            except DamageError:
                raise
            except WrongResultError as error:
                self.failures[index] = Measurement(Verdict.WRONG_RESULT, evidence=str(error))
                del self.passing[index]


def _full_tests(verifier: Verifier) -> Generator[Callable[[Launchable], None], None, None]:
    yield verifier.verify_hazards
    deadline(TRIAL_SECONDS)
    for trial in verifier.full_trials():
        yield partial(verifier.verify_trial, trial=trial)
        deadline(TRIAL_SECONDS)
