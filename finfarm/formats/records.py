"""What reading an input gives."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from finfarm.core import Problem, RefusedError, Target
from finfarm.core.request import Request

Json = dict[str, Any]


class TooManyError(RefusedError):
    """Reading was given up, since the input has more entries than its caller would take."""


@dataclass(frozen=True)
class Fault:
    """An entry that could not be read, and its place."""

    where: str
    message: str
    kind: str = field(default="", compare=False)  # the same for a database's faults that share a cause


@dataclass(frozen=True)
class FinJob:
    """One element of a Fin file. With an `error` it cannot run, but it keeps its place in the output.

    `read_job(job.raw, job.where)` gives the job again, so those two are all that need be stored.
    """

    where: str
    raw: Json = field(repr=False)
    steps: tuple[str, ...] = ()
    problem: Problem | None = None
    target: Target | None = None
    solvers: tuple[str, ...] | None = None  # None is all of them
    dynamic_only: bool = False
    notes: tuple[str, ...] = ()
    error: str | None = None

    @property
    def needs_device(self) -> bool:
        return any(step in ("miopen_find", "miopen_find_eval", "miopen_perf_eval") for step in self.steps)


@dataclass
class Reading:
    """Commands give one request for each distinct problem; Fin jobs give one each."""

    requests: list[Request] = field(default_factory=list)
    errors: list[Fault] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # the calls of other operations, by name
    jobs: list[FinJob] = field(default_factory=list)


def counted(skipped: Mapping[str, int]) -> str:
    """Such as "3 pool, 1 gemm"."""
    return ", ".join(f"{count} {name}" for name, count in skipped.items())
