"""Qualify the solvers on a device: seeded random problems, each verified with random configurations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any

from finfarm.backends.base import CompileError
from finfarm.problems import BatchNorm, Conv, Direction, DType, Phase, Problem, Target
from finfarm.problems.conv import output_size
from finfarm.solvers import Solver
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.records import Candidate, Measurement, Verdict

FLOATS = (DType.FP32, DType.FP16, DType.BF16)
MAX_FLOPS = 2e7  # at scale 1, so that the CPU can imitate matrix instructions in a moment
MAX_DRAWS = 20_000  # for one problem that a solver accepts


@dataclass(frozen=True)
class Case:
    problem: Problem
    candidate: Candidate


def random_batchnorm(random: Random, scale: int = 1) -> BatchNorm:
    pick = random.choice
    phase = pick(list(Phase))
    return BatchNorm(
        phase,
        pick(FLOATS),
        n=pick([1, 2, 3, 8, 17]) * random.randint(1, scale),
        c=pick([1, 3, 8, 12, 32, 40, 67]) * random.randint(1, scale),
        image=tuple(
            pick([1, 2, 4, 7, 8, 13]) * random.randint(1, min(scale, 2)) for _ in range(pick([2, 2, 3]))
        ),
        spatial=random.random() < 0.8,
        channels_last=pick([False, True]),
        saved=phase is not Phase.INFERENCE and pick([False, True]),
        running=phase is Phase.TRAINING and pick([False, True]),
    )


def random_conv(random: Random, scale: int = 1) -> Conv:
    """Half of them have the square, centred filters of real networks; the rest differ along every axis."""
    pick = random.choice
    dims, usual, direction = pick([2, 2, 2, 3]), pick([False, True]), pick(list(Direction))

    def per_axis(values: Sequence[int]) -> tuple[int, ...]:
        return (pick(values),) * dims if usual else tuple(pick(values) for _ in range(dims))

    taps = per_axis([1, 1, 3, 3, 3, 5, 7] if usual else [1, 2, 3, 4, 5])
    stride, dilation = per_axis([1, 1, 1, 2, 2, 3]), per_axis([1, 1, 1, 1, 2])
    pad = (
        tuple(f // 2 * d for f, d in zip(taps, dilation, strict=True)) if usual else per_axis([0, 0, 1, 2, 3])
    )
    image = tuple(size * random.randint(1, scale) for size in per_axis([1, 4, 5, 7, 8, 12, 14, 17]))
    sizes = zip(image, taps, pad, stride, dilation, strict=True)
    out = tuple(max(1, output_size(*axis) + (0 if usual else pick([0, 0, 0, 1, -1]))) for axis in sizes)
    groups = pick([1, 1, 1, 1, 2, 3, 8, 20, 32])
    widths = [1, 3, 4, 8, 16, 21, 32, 64, 72, 128, 136] if groups < 4 else [1, 1, 1, 2, 4, 8, 16]
    c = pick(widths)
    k = c if groups > 3 and random.random() < 0.8 else pick(widths)
    lasts = [pick([False, True])] * 3 if random.random() < 0.9 else [pick([False, True]) for _ in range(3)]
    dtype = pick([*FLOATS, *[DType.INT8] * (direction is Direction.FORWARD)])
    n = pick([1, 2, 3, 5]) * random.randint(1, scale)
    return Conv(
        direction, dtype, n, c * groups, k * groups, image, taps, out, pad, stride, dilation, groups, *lasts
    )


def problems_for(solver: Solver[Any], target: Target, random: Random, scale: int = 1) -> Iterator[Problem]:
    """Random problems that a solver accepts; none if it is not for this target."""
    draw = random_conv if solver.kind is Conv else random_batchnorm
    while True:
        drawn = (draw(random, scale) for _ in range(MAX_DRAWS))
        small = (p for p in drawn if p.flops <= MAX_FLOPS * scale**4 and p.x.size <= 2e5 * scale**3)
        if (problem := next((p for p in small if solver.why_not(p, target) is None), None)) is None:
            return
        yield problem


def cases(solver: Solver[Any], target: Target, seed: int, count: int, scale: int = 1) -> Iterator[Case]:
    """`count` problems, each with the solver's default or, more often, a random configuration."""
    random = Random(f"{solver.name} {target.arch} {seed}")
    for problem in islice(problems_for(solver, target, random, scale), count):
        space = solver.space(problem, target)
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
