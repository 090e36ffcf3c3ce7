import pytest

from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.solvers import registry


@pytest.fixture
def verify(pool, evaluator):
    def run(name, command, arch="sm_90", num_cu=2, full=False, **wanted):
        """A solver's default, with the wanted parameters changed, must pass on the CPU."""
        solver, target, (request,) = registry()[name], TARGETS[arch].imitated(num_cu), parse_problem(command)
        assert solver.why_not(request.problem, target) is None
        plan = solver.plan(request.problem, target, solver.space(request.problem, target)[0] | wanted)
        failure = evaluator.verify(request.problem, plan, pool.compile(plan, target), full=full)
        assert failure is None, failure.evidence
        return plan

    return run
