"""One problem set up on a device: verify any launchable on it, and give it rotating buffers to be timed on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from math import ceil, inf, sqrt
from typing import Protocol

import numpy as np

from finfarm.backends.base import DeviceError, DeviceInfo
from finfarm.core import DType, Problem, Role, Tensor
from finfarm.core.plan import WORKSPACE, Build, Plan
from finfarm.core.registry import operation_of
from finfarm.core.tensor import Array
from finfarm.operations.buffers import BUILD, GUARD, POISON, DeviceBuffers
from finfarm.operations.trials import Trial

REPORT = np.dtype([("faults", "u8"), ("squares", "f8"), ("index", "i8"), ("found", "f8"), ("expected", "f8")])
REPORTS = 64
INTEGER_SENTINEL = 0x80
MAX_SETS = 64
REPLAY_MS = 4.0  # a kernel that needs longer to walk over its sets is not bound by memory


class Launchable(Protocol):
    """Whatever computes the problem on the device's stream: a Program, or a vendor's library."""

    @property
    def plan(self) -> Plan: ...

    def __call__(self, addresses: Mapping[str, int], /) -> None: ...

    def record(self, calls: Sequence[Mapping[str, int]], /) -> AbstractContextManager[Callable[[], None]]: ...


class WrongResultError(Exception):
    """The message is the evidence."""


class DamageError(WrongResultError):
    """The candidate wrote where it must not, so the verifier can no longer be trusted."""


class TooSlowError(Exception):
    pass


def set_count(problem: Problem, info: DeviceInfo) -> int:
    """How many copies of the tensors it takes for each to have left the cache before its next turn."""
    caches = sum(t.nbytes for t in problem.tensors) / info.cache_bytes
    return 1 if caches > 32 else min(max(ceil(4 / caches), 2), MAX_SETS)


def builds(problem: Problem) -> tuple[Build, ...]:
    """The kernels that check a problem."""
    return (BUILD, *operation_of(problem).trials(problem).builds)


def footprint(problem: Problem, info: DeviceInfo) -> int:
    """The device memory that tuning takes, apart from workspaces."""
    trials = operation_of(problem).trials(problem).footprint
    outputs = sum(t.nbytes for t in problem.tensors if t.role is not Role.IN)
    return trials + outputs + (set_count(problem, info) - 1) * sum(t.nbytes for t in problem.tensors)


class Verifier:
    def __init__(self, buffers: DeviceBuffers, problem: Problem) -> None:
        self.buffers, self.problem, self.device = buffers, problem, buffers.device
        self._trials = operation_of(problem).trials(problem).make(buffers)
        self._read = [t for t in problem.tensors if t.role is Role.IN]
        self._written = [t for t in problem.tensors if t.role is not Role.IN]
        self._outputs = {t.name: buffers.allocate(t.nbytes) for t in self._written}
        self._reports = buffers.allocate(REPORTS * REPORT.itemsize)
        self._checksums = [self._checksum(self._read, trial.inputs) for trial in self._trials]
        self._sets = [{**self._trials[0].inputs, **self._outputs}]
        self._workspace, self._capacity = buffers.allocate(0), 0

    def verify(self, launchable: Launchable, limit_ms: float = inf) -> float:
        """Run every trial and return the quickest run's milliseconds. Give up on runs longer than the limit."""
        quickest = inf
        for number, (trial, checksums) in enumerate(zip(self._trials, self._checksums, strict=True)):
            quickest = min(quickest, self._run(launchable, trial))
            if quickest > limit_ms + (0 if number else 100):  # one late launch proves nothing
                raise TooSlowError(f"a run took {quickest:.3g} ms, and the limit was {limit_ms:.3g} ms")
            self._check_surroundings(trial, checksums, launchable.plan.workspace)
            self._check_outputs(trial, launchable.plan.error_gain)
        return quickest

    def verify_repeatable(self, launchable: Launchable) -> None:
        """A plan that says it is deterministic must give the same bits each time."""
        seen = set()
        for _ in range(3):
            self._run(launchable, self._trials[0])
            seen.add(tuple(self._checksum(self._written, self._outputs)))
        if len(seen) > 1:
            raise WrongResultError("it claims to be deterministic, but its output changed between runs")

    @contextmanager
    def timer(self, launchable: Launchable, rough_ms: float) -> Iterator[Callable[[], float]]:
        """A function that takes one sample: the milliseconds of a launch, in a graph, with a cold cache."""
        count = min(set_count(self.problem, self.device.info), ceil(REPLAY_MS / max(rough_ms, 1e-3)))
        while len(self._sets) < count:
            self._sets.append({t.name: self._clone(t) for t in self.problem.tensors})

        calls = [{**tensors, WORKSPACE: self._workspace} for tensors in self._sets[:count]]
        with launchable.record(calls) as replay:

            def sample() -> float:
                if rough_ms < REPLAY_MS:
                    replay()  # keeps the device busy while the timed replay is submitted
                return self.device.time(replay) / count

            yield sample

    def _clone(self, tensor: Tensor) -> int:
        address = self.buffers.allocate(tensor.nbytes)
        self.device.copy(address, self._sets[0][tensor.name], tensor.nbytes)
        return address

    def _run(self, launchable: Launchable, trial: Trial) -> float:
        workspace = launchable.plan.workspace
        if workspace > self._capacity:  # it only grows, so the graphs of verified finalists stay valid
            larger = self.buffers.allocate(workspace)
            self.buffers.release(self._workspace)
            self._workspace, self._capacity = larger, workspace
        self.buffers.set(self._workspace, POISON, workspace + GUARD)
        for t in self._written:
            if t.role is Role.INOUT:
                self.device.copy(self._outputs[t.name], trial.inputs[t.name], t.nbytes)
            else:
                self.buffers.set(
                    self._outputs[t.name], INTEGER_SENTINEL if t.dtype is DType.INT32 else POISON, t.nbytes
                )
        return self.device.time(
            lambda: launchable({**trial.inputs, **self._outputs, WORKSPACE: self._workspace})
        )

    def _check_surroundings(self, trial: Trial, checksums: list[int], workspace: int) -> None:
        addresses = {**trial.inputs, **self._outputs, WORKSPACE: self._workspace}
        sizes = {**{t.name: t.nbytes for t in self.problem.tensors}, WORKSPACE: workspace}
        for report, (name, nbytes) in zip(self._blank_reports(), sizes.items(), strict=False):
            self.buffers.launch("guards", GUARD // 16, report, addresses[name], nbytes, GUARD)
        for name, found in zip(sizes, self._read_reports(), strict=False):
            if found["faults"]:
                raise DamageError(f"it wrote outside {name}")
        for t, before, after in zip(
            self._read, checksums, self._checksum(self._read, trial.inputs), strict=True
        ):
            if before != after:
                raise DamageError(f"it changed its input {t.name}")

    def _check_outputs(self, trial: Trial, gain: float) -> None:
        for report, t in zip(self._blank_reports(), self._written, strict=False):
            trial.checks[t.name](report, self._outputs[t.name], float(gain))
        for t, found in zip(self._written, self._read_reports(), strict=False):
            if found["faults"]:
                at = [
                    int(found["index"]) // stride % size
                    for stride, size in zip(t.strides, t.shape, strict=True)
                ]
                raise WrongResultError(
                    f"on {trial.name}, {found['faults']} of {t.size} elements are wrong: "
                    f"{t.name}{at} is {found['found']:.7g}, not {found['expected']:.7g}"
                )
            if not (rms := sqrt(found["squares"] / t.size)) <= 1:
                raise WrongResultError(
                    f"on {trial.name}, the RMS error of {t.name} is {rms:.3g} times its bound"
                )

    def _checksum(self, tensors: list[Tensor], addresses: Mapping[str, int]) -> list[int]:
        for report, t in zip(self._blank_reports(), tensors, strict=False):
            quads = ceil(t.nbytes / 16)
            self.buffers.launch("checksum", quads, report, addresses[t.name], quads)
        return [int(total) % 2**32 for total in self._read_reports()["faults"][: len(tensors)]]

    def _blank_reports(self) -> range:
        self.buffers.set(self._reports, 0, REPORTS * REPORT.itemsize)
        return range(self._reports, self._reports + REPORTS * REPORT.itemsize, REPORT.itemsize)

    def _read_reports(self) -> Array:
        """A blank report is a pass, so the last one gets a check that must fail: it has no guard zones."""
        last = self._reports + (REPORTS - 1) * REPORT.itemsize
        self.buffers.launch("guards", 1, last, last, 8, 1)
        reports = np.frombuffer(self.device.download(self._reports, REPORTS * REPORT.itemsize), REPORT)
        if not reports[-1]["faults"]:
            raise DeviceError("the device does not run the checking kernels")
        return reports
