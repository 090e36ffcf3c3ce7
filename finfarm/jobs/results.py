"""The public JSON, the same from the command line, Python and the REST service."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field

from finfarm.core.signature import describe
from finfarm.formats import Fault, Request, command
from finfarm.tuning.records import Verdict, Verified

Printable = Annotated[str, AfterValidator(lambda text: text.encode(errors="replace").decode())]
"""Text that may quote a file's name or an argument, which need not be UTF-8 as JSON must."""

_DYNAMIC = "Whether the batch and the image's sizes are given at run time"


class Error(BaseModel):
    """Something in a request that was refused or failed."""

    where: Printable
    message: Printable
    quote: Printable | None = Field(
        default=None,
        exclude_if=lambda text: text is None,
        description="In a job's errors: the line or the command that `where` names",
    )

    @staticmethod
    def of(faults: Iterable[Fault]) -> "list[Error]":
        return [Error(where=fault.where, message=fault.message) for fault in faults]


class Entry(BaseModel):
    """A problem as it was read."""

    key: str = Field(description="MIOpen's key for the problem")
    command: str = Field(description="The canonical driver command, for one direction")
    description: str = Field(default="", description="The problem in words, for people")
    count: int = Field(default=1, description="How many times the input asked for it")
    notes: list[str] = []

    def failure(self) -> str | None:
        """Why the work on this problem counts as failed, if it does."""
        return None


def entry(request: Request, *notes: str) -> dict[str, Any]:
    """The fields of an Entry, for any of the models that extend it."""
    return {
        "key": request.problem.key,
        "command": command(request.problem),
        "description": describe(request.problem),
        "count": request.count,
        "notes": [*request.notes, *notes],
    }


def _first_error(log: str) -> str:
    """One line of a log. A compiler's may start with warnings."""
    lines = log.splitlines()
    return next((line for line in lines if "error" in line), lines[0])


class Device(BaseModel):
    arch: str
    num_cu: int
    name: str | None = Field(default=None, description="The model that was measured on, if any")


class Kernel(BaseModel):
    """A solver with its parameters. Only a verified kernel has a time."""

    solver: str
    params: dict[str, int] | str = Field(description="Text only in rows imported from MIOpen")
    time_ms: float | None = Field(default=None, description="The median")
    spread_ms: float | None = Field(default=None, description="The distance between the quartiles")
    workspace: int | None = Field(default=None, description="In bytes")
    deterministic: bool | None = None
    verified: Verified | None = Field(
        default=None,
        description="The trials it passed: `quick` ones only, the `full` set, or release 0.1.0's `old` ones",
    )
    spreads_nan: bool | None = Field(
        default=None, description="Whether a NaN or an infinity may reach outputs that do not depend on it"
    )
    dynamic: bool | None = Field(default=None, description=_DYNAMIC)


class Candidate(Kernel):
    verdict: Verdict | None = Field(default=None, description="Null if finfarm has not tried it")
    evidence: str = Field(
        default="", description="Why it failed: the compiler's log, the first wrong element, …"
    )

    def kernel(self) -> Kernel:
        return Kernel(**vars(self))  # the further fields are ignored


class Baseline(BaseModel):
    """The vendor's library as PyTorch calls it, verified and timed like any candidate."""

    library: str
    verdict: Verdict
    time_ms: float | None = None
    spread_ms: float | None = None
    evidence: str = ""


class Result(Entry):
    """The answer for one problem on one device."""

    source: Literal["measured", "predicted", "imported"]
    device: Device
    best: Kernel | None = Field(description="Null if every candidate failed, or none has a time")
    candidates: list[Candidate] = Field(description="The best first")
    baseline: Baseline | None = Field(default=None, description="Null unless it was asked for in tuning")
    imported: Kernel | None = Field(
        default=None,
        description="Beside a measured answer of `find`, the fastest imported row for the same chip",
    )
    floor_ms: float | None = Field(default=None, description="The time at the device's limits")
    flops: int | None = None
    bytes: int | None = Field(default=None, description="The fewest that must move")

    def failure(self) -> str | None:
        if self.best or self.source != "measured":
            return None
        verdicts = Counter(candidate.verdict for candidate in self.candidates)
        if verdicts[Verdict.OK]:
            return "no kernel has had every trial yet: `tune` goes on from here"
        tally = ", ".join(f"{number} {verdict}" for verdict, number in verdicts.items())
        evidence = next((f": {_first_error(each.evidence)}" for each in self.candidates if each.evidence), "")
        return f"no kernel passed verification ({tally or 'none was tried'}){evidence}"


class SolverInfo(BaseModel):
    name: str
    operation: Literal["convolution", "batch_norm"] | str = Field(description="Or another operation's name")
    algorithm: str
    summary: str
    dynamic: bool = Field(default=False, description=_DYNAMIC)


class Applicability(BaseModel):
    solver: str
    reason: str | None = Field(description="Why the solver declines; null if it applies")
    configurations: int


class Survey(Entry):
    device: Device
    solvers: list[Applicability]


class Resources(BaseModel):
    kernel: str
    registers: int
    shared_bytes: int
    spill_bytes: int


class CodeObject(BaseModel):
    """A compiled build, as read back from its bytes."""

    sha256: str
    arch: str
    toolchain: str
    size: int
    kernels: list[Resources]
    path: Printable | None = None


class Compiled(Kernel):
    objects: list[CodeObject] = []
    error: str | None = Field(default=None, description="The compiler's log, if it failed")


class Compilation(Entry):
    device: Device
    kernels: list[Compiled]

    def failure(self) -> str | None:
        logs = {kernel.solver: _first_error(kernel.error) for kernel in self.kernels if kernel.error}
        return "; ".join(f"{solver} did not compile: {line}" for solver, line in logs.items()) or None


E = TypeVar("E", bound=Entry)


class Report(BaseModel, Generic[E]):
    results: list[E] = []
    errors: list[Error] = []
