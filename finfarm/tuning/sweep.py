"""Qualify the solvers on a device: seeded random problems, each verified with random configurations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any

from finfarm.backends.base import CompileError
from finfarm.core import Problem, Target
from finfarm.core.registry import operation_for
from finfarm.solvers import Solver, configurations, why_not
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.records import Candidate, Measurement, Verdict

MAX_FLOPS = 2e7  # at scale 1, so that the CPU can imitate matrix instructions in a moment
MAX_DRAWS = 20_000  # for one problem that a solver accepts


@dataclass(frozen=True)
class Case:
    problem: Problem
    candidate: Candidate


def problems_for(solver: Solver[Any], target: Target, random: Random, scale: int = 1) -> Iterator[Problem]:
    """Random problems that a solver accepts; none if it is not for this target."""
    draw = operation_for(solver.kind).random_problem
    while True:
        drawn = (draw(random, scale) for _ in range(MAX_DRAWS))
        small = (
            p for p in drawn if p and p.flops <= MAX_FLOPS * scale**4 and p.tensors[0].size <= 2e5 * scale**3
        )
        if (problem := next((p for p in small if why_not(solver, p, target) is None), None)) is None:
            return
        yield problem


def cases(solver: Solver[Any], target: Target, seed: int, count: int, scale: int = 1) -> Iterator[Case]:
    """`count` problems, each with the solver's default or, more often, a random configuration."""
    random = Random(f"{solver.name} {target.arch} {seed}")
    for problem in islice(problems_for(solver, target, random, scale), count):
        space = configurations(solver, problem, target)
        params = space[0] if random.random() < 0.25 else random.choice(space)
        yield Case(problem, Candidate(solver.name, params, solver.plan(problem, target, params)))


def sweep(
    todo: Sequence[Case], target: Target, pool: CompilePool, evaluator: Evaluator
) -> Iterator[tuple[Case, Measurement | None]]:
    """Each case with its failure, if any."""
    builds = [[pool.submit(build, target) for build in case.candidate.plan.builds] for case in todo]
    for case, jobs in zip(todo, builds, strict=True):
        try:
            yield case, evaluator.verify(case.problem, case.candidate.plan, [job.result() for job in jobs])
        except CompileError as error:
            yield case, Measurement(Verdict.COMPILE_ERROR, evidence=str(error))
