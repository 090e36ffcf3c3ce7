"""The solvers: every Solver class in this package, and those that other packages register."""

import inspect
import pkgutil
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from finfarm.core import Problem, RefusedError, Target
from finfarm.core.operation import Operation
from finfarm.core.registry import operations
from finfarm.operations.custom.operation import CustomKernel
from finfarm.solvers.base import Params, Solver
from finfarm.solvers.custom import CustomSolver

__all__ = ["Params", "Solver", "applicable", "configurations", "is_dynamic", "registry", "survey", "why_not"]

ENTRY_POINT = "finfarm.solvers"


def registry() -> dict[str, Solver[Any]]:
    """All solvers, by name."""
    return _solvers(tuple(operations().values()))


@cache
def _solvers(among: tuple[Operation[Any], ...]) -> dict[str, Solver[Any]]:
    kinds = [operation.kind for operation in among]
    modules = [import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
    classes = [
        cls
        for module in modules
        for _, cls in inspect.getmembers(module, inspect.isclass)
        if issubclass(cls, Solver) and cls.__module__ == module.__name__
        if not inspect.isabstract(cls) and cls is not CustomSolver
    ]
    found = [cls() for cls in [*classes, *(point.load() for point in entry_points(group=ENTRY_POINT))]]
    found += [
        CustomSolver(kind) for kind in kinds if issubclass(kind, CustomKernel) and hasattr(kind, "source")
    ]
    solvers: dict[str, Solver[Any]] = {}
    for solver in found:
        if solver.name in solvers:
            raise RefusedError(f"{solver.__module__} registers a second solver named {solver.name}")
        if (kind := getattr(solver, "kind", None)) not in kinds:
            raise RefusedError(
                f"the solver {solver.name} has the kind {kind!r}, which belongs to no operation"
            )
        solvers[solver.name] = solver
    return solvers


def why_not(solver: Solver[Any], problem: Problem, target: Target) -> str | None:
    """The solver's reason for declining. One that does not know of an addition would ignore it, so is not asked."""
    if type(problem) is not solver.kind:
        return "it is for another operation"
    if unsupported := problem.additions - solver.supports:
        return f"it does not support {' or '.join(sorted(unsupported))}"
    return solver.why_not(problem, target)


def configurations(solver: Solver[Any], problem: Problem, target: Target) -> list[Params]:
    """The solver's space, for a problem that it accepts."""
    if not (space := list(solver.space(problem, target))):
        raise RefusedError(f"{solver.name} accepts {problem.key}, but its space is empty")
    return space


def survey(problem: Problem, target: Target) -> dict[str, str | None]:
    """For each solver of this kind of problem, why it declines, or None if it applies."""
    return {
        name: why_not(solver, problem, target)
        for name, solver in registry().items()
        if type(problem) is solver.kind
    }


def applicable(problem: Problem, target: Target) -> list[Solver[Any]]:
    """The static solvers that apply. Dynamic ones are used only where they are asked for."""
    return [
        each for each in registry().values() if not each.dynamic and why_not(each, problem, target) is None
    ]


def is_dynamic(name: str) -> bool:
    """False too for a solver that is not installed."""
    return name in registry() and registry()[name].dynamic
