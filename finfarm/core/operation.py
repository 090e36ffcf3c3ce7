"""The interface between an operation and the code that all operations share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from finfarm.core.errors import RefusedError
from finfarm.core.problem import Problem
from finfarm.core.request import Request
from finfarm.core.tensor import Array

if TYPE_CHECKING:
    from finfarm.operations.trials import Trials

P = TypeVar("P", bound=Problem)


class Shape(NamedTuple):
    """A problem's sizes as base-2 logarithms, so that distance counts doublings."""

    batch: float
    channels: float  # going in, for each group
    filters: float  # coming out, for each group
    pixels: float
    taps: float = 0
    stride: float = 0
    groups: float = 0


WEIGHTS = Shape(batch=0.5, channels=1, filters=1, pixels=0.75, taps=1.5, stride=1, groups=1)
"""How much a doubling along each axis matters to the choice of a kernel."""


class Operation(ABC, Generic[P]):
    """How the problems of one kind are spelled, checked and compared. Solvers make their kernels."""

    name: str  # the tag of its stored problems
    kind: type[P]
    commands: Sequence[str]  # the words that its commands start with
    unsupported: ClassVar[Mapping[str, str]] = {}  # related commands that are refused, and what each is
    key_pattern: re.Pattern[str]  # the form of its keys, those of unsupported problems included
    in_driver: ClassVar[bool] = False  # its commands are MIOpenDriver's
    in_fin: ClassVar[bool] = False  # Fin has jobs for it, under `name`

    # Commands and keys

    @abstractmethod
    def parse(self, words: Sequence[str], call: str = "") -> list[Request]:
        """The problems of `COMMAND FLAG VALUE…`.

        `call` is "logged" if MIOpen's logger printed the command, or else the pass that its prefix names.
        """

    def arity(self, command: str, flag: str) -> int:
        """How many of the words after a flag are its values."""
        return int("=" not in flag)

    @abstractmethod
    def command(self, problem: P) -> str:
        """The canonical command: parsing it gives the problem back."""

    @abstractmethod
    def parse_key(self, key: str) -> P:
        """The problem of a key that matches `key_pattern`."""

    @abstractmethod
    def describe(self, problem: P) -> str:
        """The problem in words, for people."""

    # Verification

    @abstractmethod
    def reference(
        self, problem: P, inputs: Mapping[str, Array], scalars: Mapping[str, float]
    ) -> Mapping[str, Array]:
        """The outputs, in NumPy. The inputs are float64, in their logical shapes."""

    @abstractmethod
    def trials(self, problem: P) -> "Trials[P]":
        """The test data, and the checks of a kernel's outputs on it."""

    def random_problem(self, random: Random, scale: int) -> P | None:
        """A problem for a sweep, small enough for the CPU at scale 1. None if the operation has no sweep."""
        return None

    def resized(self, problem: P, batch: int, image: tuple[int, ...]) -> P:
        """The problem whose first tensor has the shape (batch, channels, *image), and is otherwise the same."""
        raise RefusedError(f"{self.name} has no batch and image to change")

    def edge_sizes(self, problem: P) -> Sequence[P]:
        """The problem with other batches and images, on which a dynamic kernel is verified too.

        They are small, and the same for any two problems that differ only in batch and image.
        """
        return ()

    # Prediction

    @abstractmethod
    def family(self, problem: P) -> str:
        """What two problems must share for the winners of one to say anything about the other."""

    @abstractmethod
    def shape(self, problem: P) -> Shape:
        """The problem's position among those of its family."""

    # The vendor's library

    def why_no_baseline(self, problem: P) -> str | None:
        return f"{self.name} has no vendor call"

    def vendor(self, problem: P, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        """PyTorch's result, as new tensors. `tensors` has the outputs too, for their shapes and layouts."""
        raise RefusedError(self.why_no_baseline(problem))

    # MIOpen's databases and Fin's jobs

    def perf_key(self, problem: P) -> str:
        """The key in MIOpen's perf-db, which several problems may share."""
        return problem.key

    def key_spellings(self, problem: P) -> list[str]:
        """The keys that an imported database may hold a problem under, the most exact first."""
        return [problem.key]

    def algorithm(self, problem: P, method: str) -> str:
        """A find-db's name for a solver's `algorithm` on this problem: MIOpen's, if it has one."""
        return f"finfarmAlgo{method}"

    def parse_fin(self, command: str, config: Mapping[str, Any], direction: int | None) -> Request:
        """The problem of a Fin job's `config` and `direction`."""
        raise RefusedError(f"Fin has no jobs for {command}")

    def fin_terms(self, problem: P) -> "FinTerms":
        raise RefusedError(f"Fin has no jobs for {self.name}")


class FinTerms(NamedTuple):
    """A problem as Fin's output states it."""

    db_key: str
    network_config: str
    direction: int
    layout: str
    obeys_dynamic_only: bool
