"""Which solvers apply to a problem, and why the others don't."""

import sys
from collections.abc import Collection
from typing import Any

from finfarm.core import Problem, RefusedError, Target
from finfarm.core.registry import operation_for
from finfarm.formats import Request
from finfarm.jobs import results
from finfarm.jobs.batch import target_of
from finfarm.solvers import Solver, configurations, registry, survey


def solver_names(names: Collection[str]) -> tuple[str, ...]:
    """The registered spelling of each name that a user typed."""
    names = [names] if isinstance(names, str) else names
    known = {name.lower(): name for name in registry()}
    for name in names:
        if name.lower() not in known:
            raise RefusedError(f"unknown solver {name[:80]!r}; the solvers are {', '.join(registry())}")
    return tuple(known[name.lower()] for name in names)


def usable(problem: Problem, target: Target, only: Collection[str] = ()) -> list[Solver[Any]]:
    """The solvers that apply, out of `only` if it names any. If there is none, a refusal says why."""
    reasons = {name: reason for name, reason in survey(problem, target).items() if not only or name in only}
    if None not in reasons.values():
        causes = [f"{name}: {reason}" for name, reason in reasons.items()]
        raise RefusedError("; ".join(["no solver applies", *(causes or ["none is for this operation"])]))
    return [registry()[name] for name, reason in reasons.items() if reason is None]


def catalogue() -> list[results.SolverInfo]:
    return [
        results.SolverInfo(
            name=name,
            operation=operation_for(solver.kind).name,
            algorithm=solver.algorithm,
            summary=(type(solver).__doc__ or sys.modules[solver.__module__].__doc__ or "")
            .strip()
            .split("\n")[0],
        )
        for name, solver in registry().items()
    ]


def applicability(request: Request) -> results.Survey:
    target = target_of(request)
    return results.Survey(
        **results.entry(request),
        device=results.Device(arch=target.arch, num_cu=target.num_cu),
        solvers=[
            results.Applicability(
                solver=name,
                reason=reason,
                configurations=0
                if reason
                else len(configurations(registry()[name], request.problem, target)),
            )
            for name, reason in survey(request.problem, target).items()
        ],
    )
