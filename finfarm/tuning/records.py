"""Candidates and their verdicts."""

import re
from dataclasses import dataclass
from enum import StrEnum
from math import inf

from finfarm.backends.base import CodeObject
from finfarm.core.plan import Plan
from finfarm.solvers import Params

# How drivers, compilers and the operating system word it. A compiler reports these only as text.
_OUTSIDE_CAUSES = re.compile(
    r"out.of.memory|cannot allocate memory|bad_alloc|no space left on device|disk quota exceeded"
    r"|too many open files|resource temporarily unavailable|\bkilled\b|ended with status -(?:9|15)\b",
    re.IGNORECASE,
)


class Verdict(StrEnum):
    OK = "ok"
    COMPILE_ERROR = "compile_error"
    WRONG_RESULT = "wrong_result"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    PRUNED = "pruned"

    @property
    def failed(self) -> bool:
        """A pruned candidate could not win, but nothing is wrong with it."""
        return self not in (Verdict.OK, Verdict.PRUNED)


class Verified(StrEnum):
    """Which trials an `ok` candidate has passed."""

    QUICK = "quick"  # enough to be timed, not to be served
    FULL = "full"
    OLD = "old"  # the weaker ones of release 0.1.0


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
    verified: Verified = Verified.FULL

    @property
    def servable(self) -> bool:
        return self.time_ms is not None and self.verified is not Verified.QUICK

    @property
    def outside_cause(self) -> bool:
        """Whether the machine failed, not the candidate: it ran out of something, or a process was killed."""
        return bool(_OUTSIDE_CAUSES.search(self.evidence))


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    measurement: Measurement
    objects: tuple[CodeObject, ...] = ()  # one for each of the plan's builds, if they compiled

    @property
    def ms(self) -> float:
        """The time to rank by, which for a failure is infinite."""
        return self.measurement.time_ms or inf


@dataclass(frozen=True)
class Baseline:
    """How the vendor's library did. It has no plan, so it can never be served as a kernel."""

    library: str
    measurement: Measurement

    def beats(self, time_ms: float) -> bool:
        return self.measurement.time_ms is not None and self.measurement.time_ms <= time_ms
