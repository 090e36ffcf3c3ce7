"""Check the solvers, or a bundle's kernels, on the local device. Nothing is timed or stored."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest

from pydantic import BaseModel

from finfarm.backends.base import CodeObject
from finfarm.core import RefusedError, Target
from finfarm.core.signature import UnknownProblem
from finfarm.formats import Request, command
from finfarm.jobs.results import Error
from finfarm.jobs.solvers import usable
from finfarm.runtime.bundle import Contents, Winner
from finfarm.solvers import Params, configurations, registry
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.records import Candidate, Measurement
from finfarm.tuning.sweep import Case, cases, sweep

GPU_SCALE = 4  # large enough that blocks take several tiles each

Check = tuple[str, Error | None]
"""A solver's name, and how one of its kernels failed, if it did."""


class Score(BaseModel):
    solver: str
    passed: int = 0
    failed: int = 0


class Qualification(BaseModel):
    results: list[Score] = []
    errors: list[Error] = []

    def count(self, checks: Iterable[Check], watch: Callable[[Error], None]) -> None:
        """`watch` is told each failure at once."""
        for solver, error in checks:
            score = next((each for each in self.results if each.solver == solver), None)
            if score is None:
                score = Score(solver=solver)
                self.results = sorted([*self.results, score], key=lambda each: each.solver)
            if error:
                score.failed += 1
                self.errors.append(error)
                watch(error)
            else:
                score.passed += 1


def random_rounds(target: Target, names: Sequence[str], seed: int, count: int) -> Iterator[list[Case]]:
    """`count` rounds, each with one case for each of these solvers, or of all."""
    scale = 1 if target.platform == "cpu" else GPU_SCALE
    of_solvers = [cases(registry()[name], target, seed, count, scale) for name in names or registry()]
    return ([case for case in each if case] for each in zip_longest(*of_solvers))


def default_cases(evaluator: Evaluator, names: Sequence[str], requests: Sequence[Request]) -> Iterator[Case]:
    """Each applicable solver's default configuration for each problem."""
    target = evaluator.info.target
    for request in requests:
        evaluator.admit(problem := request.problem, request.target or target)
        for solver in usable(problem, target, names):
            params = configurations(solver, problem, target)[0]
            yield Case(problem, Candidate(solver.name, params, solver.plan(problem, target, params)))


def check_cases(todo: Sequence[Case], pool: CompilePool, evaluator: Evaluator) -> Iterator[Check]:
    for case, failure in sweep(todo, evaluator.info.target, pool, evaluator):
        solver = case.candidate.solver
        yield solver, _error(solver, case.candidate.params, command(case.problem), _described(failure))


def check_bundle(contents: Contents, names: Sequence[str], evaluator: Evaluator) -> Iterator[Check]:
    """Each winner's own plan and binaries, not what its solver would build today."""
    contents.admit(evaluator.info)
    for winner in contents.manifest.winners:
        if not names or winner.solver in names:
            try:
                why = _described(_verify(contents, winner, evaluator))
            except RefusedError as error:
                why = str(error)
            yield winner.solver, _error(winner.solver, winner.params, winner.problem.command, why)


def _verify(contents: Contents, winner: Winner, evaluator: Evaluator) -> Measurement | None:
    problem, target = winner.problem.problem(), evaluator.info.target
    if isinstance(problem, UnknownProblem):
        raise RefusedError(
            f"its reference is in the operation {winner.problem.operation}, which is not installed"
        )
    with warnings.catch_warnings(action="ignore"):  # that the kernel is unverified
        contents.admit(evaluator.info, winner)
    evaluator.admit(problem, target)
    objects = [CodeObject(contents.binaries[digest], target.arch, (), "") for digest in winner.objects]
    return evaluator.verify(problem, winner.plan, objects)


def _described(failure: Measurement | None) -> str | None:
    return f"{failure.verdict}: {failure.evidence}" if failure else None


def _error(solver: str, params: Params, problem: str, why: str | None) -> Error | None:
    return Error(where=f'{solver} {params} on "{problem}"', message=why) if why else None
