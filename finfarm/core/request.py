"""A problem as a user asked for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from finfarm.core.problem import Problem
from finfarm.core.target import Target


@dataclass(frozen=True)
class Request:
    """A problem as someone asked for it. `where` is the first of the `count` places that name it.

    `names` maps the caller's tensor names to the problem's. It is empty unless the caller's convolution is a
    transposed one. `target` and `job`, the JSON as it was given, are set for a Fin job.
    """

    problem: Problem
    where: str = ""
    count: int = 1
    notes: tuple[str, ...] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    target: Target | None = None
    job: Mapping[str, Any] | None = field(default=None, repr=False)

    def noting(self, *notes: str) -> "Request":
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes)))) if notes else self

    def plus(self, other: "Request") -> "Request":
        """This request and another for the same problem, as one."""
        return replace(self, count=self.count + other.count).noting(*other.notes)
