"""Check the solvers on the local device. Nothing is timed or stored."""

from collections.abc import Iterator, Sequence

from finfarm.formats import command, read_inputs
from finfarm.jobs.solvers import usable
from finfarm.problems import Problem, RefusedError, Target
from finfarm.solvers import registry
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.records import Candidate
from finfarm.tuning.sweep import Case, cases, sweep

GPU_SCALE = 4  # large enough that blocks take several tiles each


def qualify(
    inputs: Sequence[str], names: Sequence[str], seed: int, count: int
) -> Iterator[tuple[str, str | None]]:
    """For each case, its solver's name and what went wrong, if anything."""
    if unknown := set(names) - registry().keys():
        raise RefusedError(f"there is no solver {min(unknown)!r}; the solvers are {', '.join(registry())}")
    reading = read_inputs(inputs) if inputs else None
    if reading and reading.errors:
        raise RefusedError(f"{reading.errors[0].where}: {reading.errors[0].message}")
    with CompilePool() as pool, Evaluator() as evaluator:
        target = evaluator.info.target
        if reading:
            for request in reading.requests:
                evaluator.admit(request.problem, request.target or target)
            todo = [
                case for request in reading.requests for case in _defaults(request.problem, target, names)
            ]
        else:
            scale = 1 if target.platform == "cpu" else GPU_SCALE
            todo = [
                case
                for name in names or registry()
                for case in cases(registry()[name], target, seed, count, scale)
            ]
        for case, failure in sweep(todo, target, pool, evaluator):
            place = f'{case.candidate.params} on "{command(case.problem)}"'
            yield (
                case.candidate.solver,
                f"{place}: {failure.verdict}: {failure.evidence}" if failure else None,
            )


def _defaults(problem: Problem, target: Target, names: Sequence[str]) -> Iterator[Case]:
    for solver in usable(problem, target, tuple(names)):
        params = solver.space(problem, target)[0]
        yield Case(problem, Candidate(solver.name, params, solver.plan(problem, target, params)))
