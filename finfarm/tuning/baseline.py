"""The vendor's library as one more candidate. PyTorch is imported only in the evaluator's child."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from finfarm.backends.base import Device, DeviceError
from finfarm.core import Problem, RefusedError
from finfarm.core.registry import operation_of
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.records import Baseline, Verdict
from finfarm.tuning.verifier import Launchable, Verifier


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


def measure(problem: Problem, evaluator: Evaluator) -> Baseline:
    """Verify and time it as a finalist is. Raises RefusedError where PyTorch cannot take part."""
    if reason := operation_of(problem).why_no_baseline(problem):
        raise RefusedError(reason)
    return Baseline(library(), *evaluator.race(problem, [VendorEntry()]))


def warm_up(problems: Sequence[Problem], evaluator: Evaluator) -> None:
    """Have the library compile its kernels for these problems side by side, and not as each one's turn comes.

    cuDNN takes most of a second for each, and keeps them. It picks its algorithm again when it is timed.
    """
    problems = [each for each in problems if operation_of(each).why_no_baseline(each) is None]
    if problems and evaluator.info.target.platform == "nvidia":
        evaluator.run(partial(_call_each, problems), 60 + 2 * len(problems))


def _call_each(problems: Sequence[Problem], device: Device) -> None:
    from finfarm.tuning.vendor import call_each

    call_each(problems, device)


class VendorEntry:
    @contextmanager
    def open(self, verifier: Verifier) -> Iterator[Launchable]:
        from finfarm.tuning.vendor import Vendor

        try:
            yield Vendor(verifier.problem, verifier.device)
        except RuntimeError as error:  # PyTorch's own classes would import it into the parent
            raise DeviceError(str(error)) from None
