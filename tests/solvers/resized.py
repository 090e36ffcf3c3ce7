"""Running a dynamic kernel's code objects on other sizes."""

from contextlib import suppress

from finfarm.core import RefusedError
from finfarm.core.registry import operation_of


def wrong_sizes(solver, problem, params, target, pool, evaluator):
    """The failures on the problem, on a larger one and on the edge sizes. The parameters may refuse one of those."""
    operation, tuned, plans = operation_of(problem), solver.plan(problem, target, params), {}
    larger = operation.resized(problem, problem.n + 1, tuple(size + 5 for size in problem.image))
    sizes = {problem, larger, *operation.edge_sizes(problem)}
    for each in sizes:
        with suppress(RefusedError):
            plans[each] = solver.plan(each, target, params)
    assert len(plans) >= len(sizes) - 1 and {plan.builds for plan in plans.values()} == {tuned.builds}
    objects = pool.compile(tuned, target)
    return [
        f"{each.key} {params}: {failure.evidence}"
        for each, plan in plans.items()
        if (failure := evaluator.verify(each, plan, objects, full=False))
    ]
