"""The solvers: every Solver class in conv/ and batchnorm/, and those that other packages register."""

import inspect
import pkgutil
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from finfarm.problems import Problem, RefusedError, Target
from finfarm.solvers.base import Params, Solver

__all__ = ["Params", "Solver", "applicable", "registry", "survey"]

ENTRY_POINT = "finfarm.solvers"


@cache
def registry() -> dict[str, Solver[Any]]:
    """All solvers, by name."""
    modules = [import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
    classes = [
        cls
        for module in modules
        for _, cls in inspect.getmembers(module, inspect.isclass)
        if issubclass(cls, Solver) and not inspect.isabstract(cls) and cls.__module__ == module.__name__
    ]
    solvers: dict[str, Solver[Any]] = {}
    for cls in [*classes, *(point.load() for point in entry_points(group=ENTRY_POINT))]:
        if cls.__name__ in solvers:
            raise RefusedError(f"{cls.__module__} registers a second solver named {cls.__name__}")
        solvers[cls.__name__] = cls()
    return solvers


def survey(problem: Problem, target: Target) -> dict[str, str | None]:
    """For each solver of this kind of problem, why it declines, or None if it applies."""
    return {
        name: solver.why_not(problem, target)
        for name, solver in registry().items()
        if isinstance(problem, solver.kind)
    }


def applicable(problem: Problem, target: Target) -> list[Solver[Any]]:
    return [registry()[name] for name, reason in survey(problem, target).items() if reason is None]
