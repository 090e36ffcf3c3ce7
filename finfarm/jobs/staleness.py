"""Whether a stored row still describes the kernel that its solver makes today: it is planned again and compared."""

from finfarm.core import Problem, Target
from finfarm.db import PerfRow
from finfarm.kernels import fingerprint
from finfarm.solvers import registry, why_not
from finfarm.tuning.records import Candidate


def candidate_if_fresh(row: PerfRow, problem: Problem, target: Target) -> Candidate | None:
    """The candidate that a row measured, planned afresh; None if the row is stale."""
    solver = registry().get(row.solver)
    if solver is None or why_not(solver, problem, target):
        return None
    try:
        plan = solver.plan(problem, target, row.params)
    except (LookupError, ValueError, ArithmeticError, TypeError, AssertionError):
        return None  # the solver's parameters are no longer these
    stored = (row.fingerprint, row.workspace, row.deterministic)
    if stored != (fingerprint(plan, target), plan.workspace, plan.deterministic):
        return None
    return Candidate(row.solver, row.params, plan)


def is_fresh(row: PerfRow, problem: Problem, target: Target) -> bool:
    return candidate_if_fresh(row, problem, target) is not None
