"""What a solver is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import ClassVar, Generic, Literal

from finfarm.core import Target
from finfarm.core.operation import P
from finfarm.core.plan import Build, Plan

Params = dict[str, int]


class Solver(ABC, Generic[P]):
    """Turns a problem, a target and parameters into a plan. The class's name is the solver's name."""

    kind: type[P]
    algorithm: ClassVar[Literal["Direct", "ImplicitGEMM", "Winograd"]] = "Direct"
    precedence: ClassVar[int] = 0  # where nothing similar was measured, the highest is predicted to win
    supports: ClassVar[frozenset[str]] = frozenset()  # the problem's `additions` that it honours
    dynamic: ClassVar[bool] = False  # it takes the batch and the image's sizes at run time; see `plan`

    @property
    def name(self) -> str:
        return type(self).__name__

    def why_not(self, problem: P, target: Target) -> str | None:
        """The reason for declining, or None: a promise that `space` has a configuration that works."""
        return None

    @abstractmethod
    def space(self, problem: P, target: Target) -> Iterable[Params]:
        """Every configuration that is valid here, the most promising first. The first is the default."""

    @abstractmethod
    def plan(self, problem: P, target: Target, params: Params) -> Plan:
        """A dynamic solver must also take the parameters of a problem that differs only in batch and image.

        The plan then has the same builds. If those cannot run the problem, it has others or raises RefusedError.
        """


def kernel_build(file: str, defines: Mapping[str, int | str]) -> Build:
    """A build of one of the built-in solvers' kernel files."""
    return Build.of(file, defines, "finfarm.solvers")


def combinations(**choices: Iterable[int]) -> Iterator[Params]:
    """Every way to take one value for each name."""
    return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
