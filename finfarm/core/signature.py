"""A problem as databases and bundles store it: with all that is needed to list and run it without its operation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from finfarm.core.errors import RefusedError
from finfarm.core.operation import Operation
from finfarm.core.problem import Problem
from finfarm.core.registry import operation_of, operations
from finfarm.core.tensor import Tensor


@dataclass(frozen=True)
class Signature:
    """`fields` are those of the operation's problem class, as JSON."""

    operation: str
    fields: dict[str, Any]
    key: str
    command: str
    tensors: tuple[Tensor, ...]
    scalars: dict[str, float]
    flops: int
    traffic: int
    description: str = ""

    @staticmethod
    def of(problem: Problem) -> "Signature":
        operation = operation_of(problem)
        values = _adapter(operation.kind).dump_python(problem, mode="json")
        names = (operation.name, values, problem.key, operation.command(problem))
        work = (problem.tensors, dict(problem.scalars), problem.flops, problem.traffic)
        return Signature(*names, *work, operation.describe(problem))

    @staticmethod
    def read(stored: Mapping[str, Any]) -> "Signature":
        """Schema 0001 and bundle 1 hold a problem's fields alone, with no tag."""
        if "operation" in stored:
            signature: Signature = _adapter(Signature).validate_python(stored)
            return signature
        for operation in operations().values():
            if problem := _problem(operation, stored):
                return Signature.of(problem)
        raise RefusedError("a stored problem belongs to no operation")

    def json(self) -> dict[str, Any]:
        return dict(_adapter(Signature).dump_python(self, mode="json"))

    def problem(self) -> Problem:
        operation = operations().get(self.operation)
        problem = _problem(operation, self.fields) if operation else None
        return problem if problem and problem.key == self.key else UnknownProblem(self)


@dataclass(frozen=True)
class UnknownProblem(Problem):
    """A stored problem whose operation is not installed, or has other fields now. No solver takes it."""

    signature: Signature

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def key(self) -> str:
        return self.signature.key

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.signature.tensors

    @property
    def scalars(self) -> Mapping[str, float]:
        return self.signature.scalars

    @property
    def flops(self) -> int:
        return self.signature.flops

    @property
    def traffic(self) -> int:
        return self.signature.traffic


def command(problem: Problem) -> str:
    """The canonical command: reading it gives the problem back."""
    if isinstance(problem, UnknownProblem):
        return problem.signature.command
    return operation_of(problem).command(problem)


def describe(problem: Problem) -> str:
    """The problem in words, for people."""
    if isinstance(problem, UnknownProblem):
        return problem.signature.description or problem.signature.command
    return operation_of(problem).describe(problem)


def _problem(operation: Operation[Any], values: Mapping[str, Any]) -> Problem | None:
    """None unless every field is known: dropping one would turn a fused problem into the plain one."""
    try:
        problem: Problem = _adapter(operation.kind).validate_python(values, extra="forbid")
    except ValidationError:
        return None
    return problem


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)
