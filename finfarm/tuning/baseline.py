"""The vendor's library as one more candidate. PyTorch is imported only in the evaluator's child."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version

from finfarm.backends.base import DeviceError
from finfarm.problems import BatchNorm, DType, Phase, Problem, RefusedError
from finfarm.problems.conv import output_size
from finfarm.tuning.check.bench import Bench, Launchable
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.records import Baseline, Verdict


def library() -> str:
    """PyTorch's wheel pins cuDNN or MIOpen, so its version names them too."""
    try:
        return f"PyTorch {version('torch')}"
    except PackageNotFoundError:
        raise RefusedError("the baseline needs PyTorch: pip install torch") from None


def is_current(baseline: Baseline | None) -> bool:
    """Whether it is of today's library, and a verdict that another try would not change."""
    settled = (Verdict.OK, Verdict.WRONG_RESULT)
    return baseline is not None and baseline.library == library() and baseline.measurement.verdict in settled


def why_not(p: Problem) -> str | None:
    if isinstance(p, BatchNorm):
        if not p.spatial:
            return "PyTorch has no per-activation batch norm"
        recomputes = p.phase is Phase.BACKWARD and not p.saved
        return "PyTorch's backward pass needs saved statistics" if recomputes else None
    if p.dtype is DType.INT8:
        return "PyTorch has no int8 convolution"
    if p.out != tuple(map(output_size, p.image, p.filter, p.pad, p.stride, p.dilation)):
        return "PyTorch pads both ends alike"
    return None if p.channels_first or p.channels_last else "PyTorch does not mix layouts"


def measure(problem: Problem, evaluator: Evaluator) -> Baseline:
    """Verify and time it as a finalist is. Raises RefusedError where PyTorch cannot take part."""
    if reason := why_not(problem):
        raise RefusedError(reason)
    return Baseline(library(), *evaluator.race(problem, [VendorEntry()]))


class VendorEntry:
    @contextmanager
    def open(self, bench: Bench) -> Iterator[Launchable]:
        from finfarm.tuning.vendor import Vendor

        try:
            yield Vendor(bench.problem, bench.device)
        except RuntimeError as error:  # PyTorch's own classes would import it into the parent
            raise DeviceError(str(error)) from None
