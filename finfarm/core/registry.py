"""The operations: the packages in finfarm.operations, and users' own. Shared code reaches them only from here."""

import os
import pkgutil
import runpy
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

import numpy as np

from finfarm.core.errors import RefusedError, shown
from finfarm.core.operation import Operation
from finfarm.core.problem import Problem
from finfarm.core.tensor import Array, Role

ENTRY_POINT = "finfarm.operations"

_operations: dict[str, Operation[Any]] = {}
_by_kind: dict[type[Problem], Operation[Any]] = {}


def register(operation: Operation[Any]) -> None:
    """Add an operation, or replace the one of that name, as running a notebook's cell again does."""
    words = {operation.name, *operation.commands}
    for other in _operations.values():
        if type(other) is not type(operation) and (taken := words & {other.name, *other.commands}):
            raise RefusedError(f"{min(taken)} is the name of a built-in operation or command: choose another")
    _operations[operation.name] = _by_kind[operation.kind] = operation


@cache
def operations() -> Mapping[str, Operation[Any]]:
    """All operations, by name. Each registers itself when its module is imported."""
    defined = dict(_operations)  # by the running script, which keeps its own even if it is also installed
    package = import_module("finfarm.operations")
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if found.ispkg and find_spec(f"{found.name}.operation"):
            import_module(f"{found.name}.operation")
    for point in entry_points(group=ENTRY_POINT):
        point.load()
    for path in filter(None, os.environ.get("FINFARM_OPERATIONS", "").split(os.pathsep)):
        if not os.path.isfile(path):  # noqa: PTH113
            raise RefusedError(f"FINFARM_OPERATIONS names {path}, which is not a file")
        runpy.run_path(path)
    _operations.update(defined)
    return _operations


def operation_for(kind: type[Problem]) -> Operation[Any]:
    operations()
    if kind not in _by_kind:
        raise RefusedError(f"{kind.__name__} is not the problem class of any operation")
    return _by_kind[kind]


def operation_of(problem: Problem) -> Operation[Any]:
    return operation_for(type(problem))


def operation_with(command: str) -> Operation[Any]:
    """The operation that reads a command such as convfp16."""
    for operation in operations().values():
        if command in operation.unsupported:
            raise RefusedError(f"{operation.unsupported[command]} is unsupported ({command})")
        if command in operation.commands:
            return operation
    known = ", ".join(name for operation in operations().values() for name in operation.commands)
    raise RefusedError(f"unknown command {shown(command)}; the commands are {known}")


def driver_commands() -> tuple[str, ...]:
    """The sub-commands of MIOpenDriver that are read, or refused with a reason."""
    return tuple(
        name
        for each in operations().values()
        if each.in_driver
        for name in (*each.commands, *each.unsupported)
    )


def is_key(text: str) -> bool:
    """Whether the text has a key's form. It may still name a problem that finfarm does not cover."""
    return any(operation.key_pattern.fullmatch(text) for operation in operations().values())


def parse_key(key: str) -> Problem:
    for operation in operations().values():
        if operation.key_pattern.fullmatch(key):
            problem: Problem = operation.parse_key(key)
            return problem
    raise RefusedError(f"{shown(key)} is not a find-db or perf-db key")


def reference(
    problem: Problem, inputs: Mapping[str, Array], scalars: Mapping[str, float] | None = None
) -> dict[str, Array]:
    """What a problem computes, in float64. Arrays have their logical shapes."""
    wide = {name: array.astype(np.float64) for name, array in inputs.items()}
    found = operation_of(problem).reference(problem, wide, {**problem.scalars, **(scalars or {})})
    return {t.name: found[t.name].reshape(t.shape) for t in problem.tensors if t.role is not Role.IN}
