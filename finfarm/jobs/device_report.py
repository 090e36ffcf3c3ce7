"""The file that `finfarm qualify --report` writes: how the solvers did on one device, and how fast they are."""

import getpass
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Literal

from pydantic import BaseModel, Field

from finfarm import backends
from finfarm.core import RefusedError
from finfarm.db import Store
from finfarm.formats import Request, read_inputs
from finfarm.jobs.qualify import Qualification, check_cases
from finfarm.jobs.results import Device, Error, Result
from finfarm.jobs.tune.tuner import Options, Tuner
from finfarm.jobs.tune.workload import LEAST_BUDGET
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.sweep import Case

SECONDS = 600.0
_CHECKING_SHARE = 0.4
_SEARCHING_SHARE = 0.6  # of a problem's time; the rest goes on its reference, its finalists and the baseline
_PACKAGES = ("torch", "hip-python", "cuda-bindings")
_FOLDER = re.compile(r"(?<![\w.])(?:/[^\s/\"']+)+/")


class DeviceReport(BaseModel):
    finfarm_report: Literal[1] = Field(default=1, description="The format's version")
    device: Device
    memory: int
    clock_hz: float
    bandwidth: float = Field(description="The measured copy rate, in bytes a second")
    versions: dict[str, str]
    checks: Qualification = Qualification()
    tuned: list[Result] = Field(
        default=[], description="With each solver's best candidate, and all that failed"
    )
    errors: list[Error] = Field(default=[], description="Of tuning")
    notes: list[str] = []

    @staticmethod
    def begin(evaluator: Evaluator, release: str) -> "DeviceReport":
        info = evaluator.info
        versions = {
            "finfarm": release,
            "python": platform.python_version(),
            "linux": f"{platform.release().partition('-')[0]} on {platform.machine()}",
            "compiler": backends.compiler(info.target.platform).toolchain,
            "runtime": info.runtime,
        }
        for package in _PACKAGES:
            with suppress(PackageNotFoundError):
                versions[package] = version(package)
        return DeviceReport(
            device=Device(arch=info.target.arch, num_cu=info.target.num_cu, name=info.name),
            memory=info.memory,
            clock_hz=info.clock_hz,
            bandwidth=evaluator.bandwidth,
            versions=versions,
        )

    def fill(
        self,
        rounds: Iterable[Sequence[Case]],
        requests: Sequence[Request],
        solvers: tuple[str, ...],
        seconds: float,
        pool: CompilePool,
        evaluator: Evaluator,
        watch: Callable[[Error], None],
    ) -> None:
        """Check at least one round of cases, then tune. After an interrupt the report holds what was done."""
        start = monotonic()
        for todo in rounds:
            self.checks.count(check_cases(todo, pool, evaluator), watch)
            if monotonic() > start + seconds * (_CHECKING_SHARE if requests else 1):
                break
        baseline = find_spec("torch") is not None
        if requests and not baseline:
            self.notes.append("PyTorch is not installed, so the vendor's library was not timed")
        with TemporaryDirectory(prefix="finfarm-") as folder, Store(Path(folder, "report.db")) as store:
            for done, request in enumerate(requests):
                if (left := start + seconds - monotonic()) < 0 and done:
                    self.notes.append(f"the time ran out after {done} of {len(requests)} problems")
                    break
                budget = max(_SEARCHING_SHARE * left / (len(requests) - done), LEAST_BUDGET)
                options = Options(budget, solvers, baseline=baseline)
                if why := self._tune(Tuner(store, pool, evaluator), request, options):
                    self.errors.append(Error(where=request.problem.key, message=why))
                    watch(self.errors[-1])

    def _tune(self, tuner: Tuner, request: Request, options: Options) -> str | None:
        """Gives the failure, if there is one. A refusal, such as for want of memory, is only noted."""
        try:
            result = tuner.tune(request, options)
        except RefusedError as error:
            self.notes.append(f"{request.problem.key} was not tuned: {error}")
            return None
        failed = [each for each in result.candidates if each.verdict and each.verdict.failed]
        leaders = {each.solver: each for each in reversed(result.candidates) if each.time_ms}
        kept = [each for each in result.candidates if each is leaders.get(each.solver) or each in failed]
        self.tuned.append(result.model_copy(update={"candidates": kept}))
        if failed and result.best:
            return f"{len(failed)} candidates failed, such as {failed[0].solver}: {failed[0].evidence}"
        return result.failure()

    def anonymous_json(self) -> str:
        """Logs may quote folders, and the user's or the host's name. Those are taken out."""
        report = self.model_copy(deep=True)
        report.notes = list(map(_anonymous, report.notes))
        for error in (*report.errors, *report.checks.errors):
            error.message = _anonymous(error.message)
        for result in report.tuned:
            result.notes = list(map(_anonymous, result.notes))
            for candidate in result.candidates:
                candidate.evidence = _anonymous(candidate.evidence)
            if result.baseline:
                result.baseline.evidence = _anonymous(result.baseline.evidence)
        return report.model_dump_json(indent=1) + "\n"


def sample() -> list[Request]:
    return list(read_inputs([str(Path(__file__).with_name("report_sample.txt"))]).requests)


def _anonymous(text: str) -> str:
    names = [platform.node(), platform.node().partition(".")[0]]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    text = _FOLDER.sub("…/", text)
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "…", text)
    return text
