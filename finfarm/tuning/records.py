"""What goes into a trial and what comes out."""

from dataclasses import dataclass
from enum import StrEnum

from finfarm.backends.base import CodeObject
from finfarm.backends.plan import Plan
from finfarm.solvers import Params


class Verdict(StrEnum):
    OK = "ok"
    COMPILE_ERROR = "compile_error"
    WRONG_RESULT = "wrong_result"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    PRUNED = "pruned"


@dataclass(frozen=True)
class Candidate:
    solver: str
    params: Params
    plan: Plan


@dataclass(frozen=True)
class Measurement:
    """A verdict with its evidence. Only an `ok` has a time, and that is finite and above zero."""

    verdict: Verdict
    time_ms: float | None = None  # the median
    spread_ms: float | None = None  # between the quartiles
    evidence: str = ""


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    measurement: Measurement
    objects: tuple[CodeObject, ...] = ()  # one for each of the plan's builds, if they compiled


@dataclass(frozen=True)
class Baseline:
    """How the vendor's library did. It has no plan, so it can never be served as a kernel."""

    library: str
    measurement: Measurement

    def beats(self, time_ms: float) -> bool:
        return self.measurement.time_ms is not None and self.measurement.time_ms <= time_ms
