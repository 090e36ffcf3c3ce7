"""Which solvers apply to a problem, and why the others don't."""

import sys
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from finfarm.core import Problem, RefusedError, Target
from finfarm.core.registry import operation_for
from finfarm.formats import Request
from finfarm.jobs import results
from finfarm.jobs.batch import target_of
from finfarm.solvers import Solver, configurations, is_dynamic, registry, survey, why_not


def solver_names(names: Collection[str], dynamic: bool = False) -> tuple[str, ...]:
    """The registered spelling of each name that a user typed. With `dynamic`, none means every dynamic solver."""
    names = [names] if isinstance(names, str) else names
    known = {name.lower(): name for name in registry()}
    dynamic_names = tuple(filter(is_dynamic, registry()))
    for name in names:
        if name.lower() not in known:
            close = [known[each] for each in get_close_matches(name[:80].lower(), known, 1, 0.85)]
            hint = f"did you mean {close[0]}?" if close else f"the solvers are {', '.join(registry())}"
            raise RefusedError(f"unknown solver {name[:80]!r}; {hint}")
        if dynamic and known[name.lower()] not in dynamic_names:
            raise RefusedError(f"{name} is not dynamic; the dynamic solvers are {', '.join(dynamic_names)}")
    return tuple(known[name.lower()] for name in names) or (dynamic_names if dynamic else ())


def usable(problem: Problem, target: Target, only: Collection[str] = ()) -> list[Solver[Any]]:
    """The solvers that apply, out of `only` or else the static ones. If there is none, a refusal says why."""
    chosen = [each for name, each in registry().items() if (name in only if only else not each.dynamic)]
    reasons = {each.name: why_not(each, problem, target) for each in chosen if type(problem) is each.kind}
    if None not in reasons.values():
        which = "no dynamic solver" if only and all(map(is_dynamic, only)) else "no solver"
        causes = [f"{name}: {reason}" for name, reason in reasons.items()]
        absent = f"none {'of those chosen ' * bool(only)}is for this operation"
        raise RefusedError("; ".join([f"{which} applies", *(causes or [absent])]))
    return [registry()[name] for name, reason in reasons.items() if reason is None]


def catalogue() -> list[results.SolverInfo]:
    return [
        results.SolverInfo(
            name=name,
            operation=operation_for(solver.kind).name,
            algorithm=solver.algorithm,
            dynamic=solver.dynamic,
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
