"""Running a size that was never tuned on the code objects of a dynamic kernel that was tuned for another."""

from dataclasses import replace

from finfarm.core import Problem, RefusedError, Target
from finfarm.core.plan import Plan
from finfarm.core.registry import operation_of
from finfarm.core.signature import Signature
from finfarm.kernels import fingerprint
from finfarm.runtime.bundle import Manifest, Winner
from finfarm.solvers import Params, is_dynamic, registry, why_not
from finfarm.tuning.predict import PREDICTED_WORKSPACE, distance


def differ_only_in_size(tuned: Problem, problem: Problem) -> bool:
    if type(tuned) is not type(problem):
        return False
    edges = operation_of(problem).edge_sizes
    return bool(edges(problem)) and edges(problem) == edges(tuned)


def resized_plan(
    solver_name: str, params: Params, tuned: Plan, problem: Problem, target: Target
) -> Plan | None:
    """A dynamic candidate's plan for another size, if the code objects of its `tuned` plan can run that."""
    solver = registry()[solver_name]
    if why_not(solver, problem, target):
        return None
    try:
        plan = solver.plan(problem, target, params)
    except RefusedError:
        return None
    return plan if plan.builds == tuned.builds else None


def resized_winner(manifest: Manifest, problem: Problem) -> Winner | None:
    """The nearest of a bundle's dynamic winners that can run the problem, with a plan for it and no time."""
    target, shape = Target.parse(manifest.arch, manifest.num_cu), operation_of(problem).shape
    stored = ((winner, winner.problem.problem()) for winner in manifest.dynamic if is_dynamic(winner.solver))
    alike = [(winner, tuned) for winner, tuned in stored if differ_only_in_size(tuned, problem)]
    for winner, _ in sorted(alike, key=lambda pair: distance(shape(pair[1]), shape(problem))):
        if not _is_current(winner, target):
            continue
        plan = resized_plan(winner.solver, winner.params, winner.plan, problem, target)
        if plan and plan.workspace <= max(PREDICTED_WORKSPACE, winner.plan.workspace):
            unmeasured = replace(winner, time_ms=None, vendor_ms=None, tuned_as=winner.problem.key)
            return replace(unmeasured, problem=Signature.of(problem), plan=plan)
    return None


def _is_current(winner: Winner, target: Target) -> bool:
    """Whether the installed solver still makes this kernel. Another release's may take other arguments."""
    try:
        plan = registry()[winner.solver].plan(winner.problem.problem(), target, winner.params)
    except (LookupError, ValueError, ArithmeticError, TypeError, AssertionError):
        return False  # the solver's parameters are no longer these
    return fingerprint(plan, target) == winner.fingerprint
