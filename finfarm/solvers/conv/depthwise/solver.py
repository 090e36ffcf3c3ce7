"""Which problems are depthwise, and the configurations to try."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

from finfarm.core import DType, Target
from finfarm.core.plan import Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.depthwise.block import Block, Thread
from finfarm.solvers.conv.depthwise.schedule import Schedule, fits
from finfarm.solvers.conv.estimate import balanced_lengths, shortlist
from finfarm.solvers.conv.window import axes

MAX_DILATION = 4

Choices = Sequence[int]


def _families(problem: Conv) -> list[tuple[Choices, ...]]:
    """Values of vec, strip, run, staged, threads and ahead. Those of a family are combined in every way."""
    down, across = axes(problem)
    runs = balanced_lengths(down.steps, (2, 4, 8, 16, 32, 64))
    if problem.x_last:
        vecs = [vec for vec in (1, 2, 4, 8) if problem.c % vec == 0 and vec * problem.dtype.size <= 16]
        strips = balanced_lengths(across.steps, (1, 2, 4, 8))
        return [
            (vecs[-3:], strips, runs, [0], (128, 256), (1, 2, 3, 4)),
            ([1], [1], runs[-1:], [0], [128], [1]),
        ]
    strips = sorted(
        {*(s for s in (1, 2, 4, 8) if s <= across.steps), *balanced_lengths(across.steps, (8, 16))}
    )
    streamed = (0, 1) if problem.direction is Direction.BACKWARD_WEIGHTS else (0,)  # some rows are not staged
    return [
        ([1], strips, runs, (1, 2), (64, 128, 256), [1]),
        ([1], strips, runs, streamed, [128], (2, 4)),
        ([1], strips, runs, [0], [128], [1]),
    ]


def _schedules(problem: Conv, target: Target) -> Iterator[tuple[Params, Schedule]]:
    for vecs, strips, runs, stagings, sizes, aheads in _families(problem):
        for vec, strip in product(vecs, strips):
            thread = Thread(problem, vec, strip)
            if not (fitting := [ahead for ahead in aheads if fits(thread, target, ahead)]):
                continue
            for run, staged, threads in product(runs, stagings, sizes):
                if (block := Block(thread, target, run, staged, threads)).fits:
                    params = {"vec": vec, "strip": strip, "run": run, "staged": staged, "threads": threads}
                    for ahead in fitting:
                        yield {**params, "ahead": ahead}, Schedule(block, ahead)


@lru_cache(maxsize=64)
def _ranked(problem: Conv, target: Target) -> list[Params]:
    estimates = [(schedule.clocks(), params) for params, schedule in _schedules(problem, target)]
    return shortlist(estimates, ("vec", "strip", "staged"))


class ConvDepthwise(ConvSolver):
    """One filter for each channel, in 2D: every direction, either layout."""

    precedence = 2

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if not problem.groups == problem.c == problem.k:
            return "it needs one input and one output channel in each group"
        if problem.dims != 2:
            return "it is for 2D"
        if max(problem.dilation) > MAX_DILATION:
            return f"past a dilation of {MAX_DILATION}, its window is mostly gaps"
        if problem.dtype is DType.INT8:
            return "it is for floating-point types"
        if problem.x_last != problem.y_last:
            return "x and y have different layouts"
        if max(problem.x.size, problem.y.size) // problem.c >= 2**30:
            return "it counts a channel's pixels in 32 bits"
        if not any(_schedules(problem, target)):
            return "the filter's window does not fit in registers"
        return None

    def space(self, problem: Conv, target: Target) -> list[Params]:
        return _ranked(problem, target)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        thread = Thread(problem, params["vec"], params["strip"])
        block = Block(thread, target, params["run"], params["staged"], params["threads"])
        return Schedule(block, params["ahead"]).plan()
