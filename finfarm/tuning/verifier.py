"""One problem set up on a device: verify any launchable on it, and give it rotating buffers to be timed on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from math import ceil, inf, sqrt
from typing import Any, NamedTuple, Protocol

import numpy as np

from finfarm.backends.base import DeviceError, DeviceInfo
from finfarm.backends.cpu.device import CpuDevice
from finfarm.core import DType, Problem, Role, Tensor
from finfarm.core.plan import MAX_ERROR_GAIN, WORKSPACE, Build, Plan
from finfarm.core.registry import operation_of
from finfarm.core.tensor import FLOATS, Array
from finfarm.operations.buffers import BUILD, POISON, DeviceBuffers
from finfarm.operations.trials import StrayNan, Trial
from finfarm.runtime.program import Program
from finfarm.tuning.guarded import BOUNDARY, GuardedBuffer, Placement

_TALLY = np.dtype([("count", "u8"), ("index", "i8"), ("found", "f8"), ("expected", "f8")])
REPORT = np.dtype([("wrong", _TALLY), ("stray", _TALLY), ("squares", "f8"), ("excess", "f8")])
INTEGER_SENTINEL = 0x80  # in place of POISON, which is -1
LARGE, LARGE_NEGATIVE, SMALL = 0x7B, 0xFB, 0x01  # bytes that repeat to such a number in every float type
MAX_SETS = 64
REPLAY_MS = 4.0  # a kernel that needs longer to walk over its sets is not bound by memory
KEPT_BYTES = 2**23  # a problem with a smaller footprint keeps its full trials


class Launchable(Protocol):
    """Whatever computes the problem on the device's stream: a Program, or a vendor's library."""

    @property
    def plan(self) -> Plan: ...

    def __call__(self, addresses: Mapping[str, int], scalars: Mapping[str, float], /) -> None: ...

    def record(self, calls: Sequence[Mapping[str, int]], /) -> AbstractContextManager[Callable[[], None]]: ...


class WrongResultError(Exception):
    """The message is the evidence."""


class DamageError(WrongResultError):
    """The candidate wrote where it must not, so the verifier can no longer be trusted."""


class TooSlowError(Exception):
    pass


class Conditions(NamedTuple):
    """Where a run's buffers lie, and the byte that fills its outputs and workspace; None leaves the last run's."""

    placement: Placement = Placement.ALIGNED
    byte: int | None = POISON
    reverse: bool = False  # run blocks and waves from the last to the first, as only the CPU can

    def __str__(self) -> str:
        contents = {POISON: "", None: "the outputs and workspace of an earlier call"}.get(
            self.byte, f"outputs and workspace full of the byte {self.byte}"
        )
        return " and ".join(
            filter(None, (self.placement.value, contents, "blocks in reverse order" * self.reverse))
        )


class Timer(NamedTuple):
    replay: Callable[[], None]  # a graph with one launch on each copy of the tensors
    sample: Callable[[], float]  # the milliseconds of a launch in it, with a cold cache


POISONED, REUSED = Conditions(), Conditions(byte=None)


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
    return trials + outputs + set_count(problem, info) * sum(t.nbytes for t in problem.tensors)


class Verifier:
    """Every run gets copies of a trial's inputs, at the same addresses, as a training loop's calls do."""

    def __init__(self, buffers: DeviceBuffers, problem: Problem) -> None:
        self.buffers, self.problem, self.device = buffers, problem, buffers.device
        self._trials = operation_of(problem).trials(problem)
        self._quick = self._trials.make(buffers)
        self._full: list[Trial] = []
        self._written = [t for t in problem.tensors if t.role is not Role.IN]
        # A report for each buffer's guards, one for each tensor, and one that must fail.
        self._report_count = 2 * len(problem.tensors) + 2
        self._reports = buffers.allocate(self._report_count * REPORT.itemsize)
        sizes = {WORKSPACE: 0, **{t.name: t.nbytes for t in problem.tensors}}
        self._guarded = {name: GuardedBuffer(buffers, sizes[name], at) for at, name in enumerate(sizes)}
        self._intact: Trial | None = None  # whose inputs were last found unchanged in the aligned buffers
        self._copies: list[dict[str, int]] = []  # of the tensors, to be timed on

    def verify_quick(self, launchable: Launchable, limit_ms: float = inf) -> float:
        """Run the quick trials and return the quickest run's milliseconds. Give up on runs longer than the limit."""
        if isinstance(launchable, Program):
            self._check_claims(launchable.plan)
        quickest = inf
        for number, trial in enumerate(self._quick):
            quickest = min(quickest, self.device.time(self._prepared(launchable, trial, POISONED)))
            if quickest > limit_ms + (0 if number else 100):  # one late launch proves nothing
                raise TooSlowError(f"a run took {quickest:.3g} ms, and the limit was {limit_ms:.3g} ms")
            self._check(launchable, trial, POISONED)
        return quickest

    def verify_hazards(self, launchable: Launchable) -> None:
        """The quick trials, varying what the result must not depend on: earlier calls, old contents, addresses."""
        first, second = self._quick[0], self._quick[-1]
        self._check_claims(launchable.plan)
        for trial in self._quick[1:-1]:
            self.verify_trial(launchable, trial)
        for byte in (POISON, 0):
            self.verify_trial(launchable, first, Conditions(byte=byte))
            self.verify_trial(launchable, second, REUSED)
        self.verify_trial(launchable, second, Conditions(Placement.OFFSET, LARGE_NEGATIVE))
        self.verify_trial(launchable, first, Conditions(Placement.AT_END, SMALL))
        self.verify_trial(launchable, second, Conditions(Placement.AT_START))
        backwards = Conditions(byte=LARGE, reverse=isinstance(self.device, CpuDevice))
        self.verify_trial(launchable, first, backwards)
        if launchable.plan.deterministic:
            with self.buffers.temporary():
                self._verify_repeatable(launchable)

    def full_trials(self) -> Iterator[Trial]:
        """Each is good until the next is asked for."""
        for number, make in enumerate(self._trials.full()):
            if self._trials.footprint < KEPT_BYTES:
                if number == len(self._full):
                    self._full.append(make(self.buffers))
                yield self._full[number]
            else:
                with self.buffers.temporary():
                    yield make(self.buffers)

    def verify_trial(self, launchable: Launchable, trial: Trial, conditions: Conditions = POISONED) -> None:
        self._run(launchable, trial, conditions)
        self._check(launchable, trial, conditions)

    def verify_replay(self, launchable: Launchable, replay: Callable[[], object]) -> None:
        """What was timed must be right too: launched from a graph, back to back, after many calls."""
        if not isinstance(launchable, Program):
            return  # a library's graph keeps its outputs to itself
        trial = self._quick[0]
        self._set_up(launchable.plan, trial, POISONED)
        replay()
        try:
            self._check(launchable, trial, POISONED)
        except WrongResultError as error:
            raise type(error)(f"when it was timed, {error}") from None

    @contextmanager
    def timer(self, launchable: Launchable, rough_ms: float) -> Iterator[Timer]:
        """For a launchable that has passed the quick trials."""
        count = min(set_count(self.problem, self.device.info), ceil(REPLAY_MS / max(rough_ms, 1e-3)))
        self._set_up(launchable.plan, self._quick[0], POISONED)
        while len(self._copies) + 1 < count:
            self._copies.append(self._clone(self.problem.tensors))
        own = {name: buffer.aligned for name, buffer in self._guarded.items()}
        with launchable.record([*(own | copy for copy in self._copies[: count - 1]), own]) as replay:
            yield Timer(replay, partial(self._sample, replay, count, warm=rough_ms < REPLAY_MS))

    def close(self) -> None:
        for buffer in self._guarded.values():
            buffer.close()
        self.buffers.close()

    def _sample(self, replay: Callable[[], None], count: int, *, warm: bool) -> float:
        if warm:
            replay()  # keeps the device busy while the timed replay is submitted
        return self.device.time(replay) / count

    def _clone(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        """In one allocation."""
        address = self.buffers.allocate(sum(ceil(t.nbytes / BOUNDARY) * BOUNDARY for t in tensors), None)
        addresses = {}
        for t in tensors:
            self.device.copy(address, self._guarded[t.name].address, t.nbytes)
            addresses[t.name], address = address, address + ceil(t.nbytes / BOUNDARY) * BOUNDARY
        return addresses

    def _run(self, launchable: Launchable, trial: Trial, conditions: Conditions) -> None:
        self._prepared(launchable, trial, conditions)()

    def _prepared(self, launchable: Launchable, trial: Trial, conditions: Conditions) -> Callable[[], None]:
        self._set_up(launchable.plan, trial, conditions)
        if isinstance(self.device, CpuDevice):
            self.device.reverse_order = conditions.reverse
        return partial(
            launchable, {name: buffer.address for name, buffer in self._guarded.items()}, trial.scalars
        )

    def _set_up(self, plan: Plan, trial: Trial, conditions: Conditions) -> None:
        in_place = self._intact is trial and conditions.placement is Placement.ALIGNED
        self._intact = None
        workspace = self._guarded[WORKSPACE]
        if plan.workspace > workspace.capacity:  # it only grows, so the finalists' graphs stay valid
            self._guarded[WORKSPACE] = GuardedBuffer(self.buffers, plan.workspace, 0)
            workspace.close()
            workspace = self._guarded[WORKSPACE]
        workspace.forget_guards()  # another finalist's may be larger
        workspace.place(plan.workspace, conditions.placement, plan.alignment)
        if conditions.byte is not None:
            self.buffers.set(workspace.address, conditions.byte, plan.workspace)
        for t in self.problem.tensors:
            buffer = self._guarded[t.name]
            buffer.place(t.nbytes, conditions.placement, plan.alignment)
            if t.role is Role.INOUT or (t.role is Role.IN and not in_place):
                self.device.copy(buffer.address, trial.inputs[t.name], t.nbytes)
            elif t.role is Role.OUT and conditions.byte is not None:
                byte = (
                    INTEGER_SENTINEL
                    if conditions.byte == POISON and t.dtype not in FLOATS
                    else conditions.byte
                )
                self.buffers.set(buffer.address, byte, t.nbytes)

    def _check(self, launchable: Launchable, trial: Trial, conditions: Conditions) -> None:
        plan, guards = launchable.plan, len(self._guarded)
        reports = self._blank_reports()
        for report, buffer in zip(reports, self._guarded.values(), strict=False):
            buffer.check_guards(report)
        for report, t in zip(reports[guards:], self.problem.tensors, strict=False):
            if t.role is Role.IN:
                self._differences(report, t, trial.inputs[t.name])
            else:
                trial.checks[t.name](report, self._guarded[t.name].address, float(plan.error_gain))
        found = self._read_reports()
        for name, report in zip(self._guarded, found, strict=False):
            if report["wrong"]["count"]:
                raise DamageError(f"it wrote outside {name}")
        by_tensor = list(zip(self.problem.tensors, found[guards:], strict=False))
        for t, report in by_tensor:
            if t.role is Role.IN and report["wrong"]["count"]:
                raise DamageError(f"it changed its input {t.name}")
        self._intact = trial if conditions.placement is Placement.ALIGNED else None
        declared = trial.stray_nan is StrayNan.IF_DECLARED and plan.spreads_nan
        strays = declared or trial.stray_nan is StrayNan.ALLOWED
        for t, report in by_tensor:
            if fault := _fault(t, report, strays=strays, rounds_once=isinstance(launchable, Program)):
                hint = trial.stray_nan is StrayNan.IF_DECLARED and not _fault(t, report, strays=True)
                raise WrongResultError(
                    f"on {' with '.join(filter(None, (trial.name, str(conditions))))}, {fault}"
                    + "; a plan that lets NaN spread must declare spreads_nan" * hint
                )

    def _check_claims(self, plan: Plan) -> None:
        """What a plan declares must not make the trials pointless."""
        if plan.alignment not in [2**power for power in range(BOUNDARY.bit_length())]:
            raise WrongResultError(f"its alignment, {plan.alignment}, is not a power of two up to {BOUNDARY}")
        if not 0 < plan.error_gain <= MAX_ERROR_GAIN:
            raise WrongResultError(
                f"its error gain, {plan.error_gain:g}, is not above 0 and at most {MAX_ERROR_GAIN}"
            )
        for t in self._written if plan.error_gain > 1 else ():
            if self._zeros_pass(t, plan.error_gain) and not self._zeros_pass(t, 1.0):
                raise WrongResultError(
                    f"its error gain, {plan.error_gain:g}, would let {t.name} be all zeros"
                )

    def _zeros_pass(self, tensor: Tensor, gain: float) -> bool:
        self._set_up(Plan(()), self._quick[0], Conditions(byte=0))
        self.buffers.set(self._guarded[tensor.name].address, 0, tensor.nbytes)
        self._quick[0].checks[tensor.name](
            self._blank_reports()[0], self._guarded[tensor.name].address, float(gain)
        )
        return not _fault(tensor, self._read_reports()[0])

    def _verify_repeatable(self, launchable: Launchable) -> None:
        """After a run on the first trial. The same inputs must give the same bits, whatever ran before."""
        first, second = self._quick[0], self._quick[-1]
        earlier = self._clone(self._written)
        self._run(launchable, first, POISONED)
        if self._differs(earlier):
            raise WrongResultError("it claims to be deterministic, but its output changed between runs")

        # A kernel that keeps something between calls may sample its inputs to see whether they are new.
        read = [t for t in self.problem.tensors if t.role is Role.IN and t.dtype is not DType.INT32]
        changed = replace(first, inputs={**first.inputs, **self._clone(read)})
        for t in read:
            offset = min(t.size * 5 // 8 | 1, t.size - 1) * t.dtype.size
            self.device.copy(changed.inputs[t.name] + offset, second.inputs[t.name] + offset, t.dtype.size)
        self._run(launchable, changed, REUSED)
        earlier = self._clone(self._written)
        self._run(launchable, second, POISONED)
        self._run(launchable, changed, POISONED)
        if self._differs(earlier):
            raise WrongResultError(
                "after a change to one element of each input, its output depends on earlier calls"
            )

    def _differs(self, outputs: Mapping[str, int]) -> bool:
        for report, t in zip(self._blank_reports(), self._written, strict=False):
            self._differences(report, t, outputs[t.name])
        return bool(self._read_reports()["wrong"]["count"].any())

    def _differences(self, report: int, tensor: Tensor, other: int) -> None:
        address = self._guarded[tensor.name].address
        quads = 0 if (address | other) % 16 else tensor.nbytes // 16
        self.buffers.launch(
            "differences", ceil(tensor.nbytes / 16), report, address, other, quads, tensor.nbytes
        )

    def _blank_reports(self) -> range:
        nbytes = self._report_count * REPORT.itemsize
        self.buffers.set(self._reports, 0, nbytes)
        return range(self._reports, self._reports + nbytes, REPORT.itemsize)

    def _read_reports(self) -> Array:
        """A blank report is a pass, so the last one gets a check that must fail: it has no guard zones."""
        last = self._reports + (self._report_count - 1) * REPORT.itemsize
        self.buffers.launch("check_guards", 1, last, last, 8, 0, 1)
        reports = np.frombuffer(
            self.device.download(self._reports, self._report_count * REPORT.itemsize), REPORT
        )
        if not reports[-1]["wrong"]["count"]:
            raise DeviceError("the device does not run the checking kernels")
        return reports[:-1]


def _fault(tensor: Tensor, report: Any, *, strays: bool = False, rounds_once: bool = True) -> str | None:
    """What is wrong with an output, if anything."""
    tallies = [tally for tally in (report["wrong"], report["stray"])[: 1 if strays else 2] if tally["count"]]
    if tallies:
        _, index, found, expected = tallies[0].item()
        at = [index // stride % size for stride, size in zip(tensor.strides, tensor.shape, strict=True)]
        return (
            f"{sum(tally['count'] for tally in tallies)} of {tensor.size} elements are wrong: "
            f"{tensor.name}{at} is {found:.7g}, not {expected:.7g}"
        )
    for squares in (report["squares"], report["excess"])[: 2 if rounds_once else 1]:
        if not (rms := sqrt(squares / tensor.size)) <= 1:
            return f"the RMS error of {tensor.name} is {rms:.3g} times its bound"
    return None
