"""What a solver is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import ClassVar, Generic, Literal, TypeVar

from finfarm.backends.plan import Plan
from finfarm.problems import BatchNorm, Conv, Target

Params = dict[str, int]
P = TypeVar("P", Conv, BatchNorm)


class Solver(ABC, Generic[P]):
    """Turns a problem, a target and parameters into a plan. The class's name is the solver's name."""

    kind: type[P]
    algorithm: ClassVar[Literal["Direct", "ImplicitGEMM", "Winograd"]] = "Direct"
    precedence: ClassVar[int] = 0  # where nothing similar was measured, the highest is predicted to win

    @property
    def name(self) -> str:
        return type(self).__name__

    def why_not(self, problem: P, target: Target) -> str | None:
        """The reason for declining, or None: a promise that `space` has a configuration that works."""
        return None

    @abstractmethod
    def space(self, problem: P, target: Target) -> Sequence[Params]:
        """Every configuration that is valid here, the most promising first. The first is the default."""

    @abstractmethod
    def plan(self, problem: P, target: Target, params: Params) -> Plan: ...


def combinations(**choices: Iterable[int]) -> Iterator[Params]:
    """Every way to take one value for each name."""
    return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
