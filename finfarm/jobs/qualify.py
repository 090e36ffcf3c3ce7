"""Check the solvers on the local device. Nothing is timed or stored."""

from collections.abc import Callable, Iterator, Sequence

from pydantic import BaseModel

from finfarm.core import Target
from finfarm.formats import Request, command
from finfarm.jobs.results import Error
from finfarm.jobs.solvers import usable
from finfarm.solvers import configurations, registry
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.records import Candidate
from finfarm.tuning.sweep import Case, cases, sweep

GPU_SCALE = 4  # large enough that blocks take several tiles each


class Score(BaseModel):
    solver: str
    passed: int = 0
    failed: int = 0


class Qualification(BaseModel):
    results: list[Score] = []
    errors: list[Error] = []


def random_cases(target: Target, names: Sequence[str], seed: int, count: int) -> Iterator[Case]:
    """`count` for each of these solvers, or of all."""
    scale = 1 if target.platform == "cpu" else GPU_SCALE
    for name in names or registry():
        yield from cases(registry()[name], target, seed, count, scale)


def default_cases(evaluator: Evaluator, names: Sequence[str], requests: Sequence[Request]) -> Iterator[Case]:
    """Each applicable solver's default configuration for each problem."""
    target = evaluator.info.target
    for request in requests:
        evaluator.admit(problem := request.problem, request.target or target)
        for solver in usable(problem, target, names):
            params = configurations(solver, problem, target)[0]
            yield Case(problem, Candidate(solver.name, params, solver.plan(problem, target, params)))


def qualify(
    todo: Sequence[Case], pool: CompilePool, evaluator: Evaluator, watch: Callable[[Error], None]
) -> Qualification:
    """`watch` is told each failure at once."""
    scores: dict[str, Score] = {}
    errors = []
    for case, failure in sweep(todo, evaluator.info.target, pool, evaluator):
        name = case.candidate.solver
        score = scores.setdefault(name, Score(solver=name))
        if failure:
            score.failed += 1
            where = f'{name} {case.candidate.params} on "{command(case.problem)}"'
            errors.append(Error(where=where, message=f"{failure.verdict}: {failure.evidence}"))
            watch(errors[-1])
        else:
            score.passed += 1
    return Qualification(results=[scores[name] for name in sorted(scores)], errors=errors)
