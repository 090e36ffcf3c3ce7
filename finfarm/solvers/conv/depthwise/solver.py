"""Which problems are depthwise, and the configurations to try."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

from finfarm.core import DType, RefusedError, Target
from finfarm.core.plan import Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.depthwise.block import Block, Thread
from finfarm.solvers.conv.depthwise.schedule import Schedule, fits
from finfarm.solvers.conv.estimate import balanced_lengths, shortlist
from finfarm.solvers.conv.window import axes, index_type

MAX_DILATION = 4

Choices = Sequence[int]


def _families(problem: Conv) -> list[tuple[Choices, ...]]:
    """Values of vec, strip, run, staged, threads and ahead. Those of a family are combined in every way."""
    down, across = axes(problem)
    runs = balanced_lengths(down.steps, (2, 4, 8, 16, 32, 64))
    if problem.x_last:
        strips = balanced_lengths(across.steps, (1, 2, 4, 8))
        return [
            (_vecs(problem), strips, runs, [0], (128, 256), (1, 2, 3, 4)),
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


def _dynamic_families(problem: Conv) -> list[tuple[Choices, ...]]:
    """None is fitted to one size. Strips of an odd number of words spread a wave's accesses over the banks."""
    longest, gradient = (8, 16, 32, 64), problem.direction is Direction.BACKWARD_WEIGHTS
    smallest = ([1], [1], [16], [0], [128], [1])
    if problem.x_last:
        return [(_vecs(problem), (1, 2, 4), longest, [0], (128, 256), (1, 2, 3, 4)), smallest]
    runs = sorted({min(run, axes(problem)[0].steps) for run in (3, 7, 9, 13)})
    strips = (2, 6, 10) if problem.dtype.size == 2 and problem.stride[-1] == 1 else (1, 3, 5, 7)
    return [
        ([1], strips, runs, (1, 2) if gradient else [2], (64, 128, 256), [1]),
        ([1], (1, 2, 4), longest, [0], [128], (2, 4)),
        smallest,
    ]


def _vecs(problem: Conv) -> list[int]:
    return [vec for vec in (1, 2, 4, 8) if problem.c % vec == 0 and vec * problem.dtype.size <= 16][-3:]


def _schedules(problem: Conv, target: Target, dynamic: bool) -> Iterator[tuple[Params, Schedule]]:
    for vecs, strips, runs, stagings, sizes, aheads in (_dynamic_families if dynamic else _families)(problem):
        for vec, strip in product(vecs, strips):
            thread = Thread(problem, vec, strip, dynamic)
            if not (fitting := [ahead for ahead in aheads if fits(thread, target, ahead)]):
                continue
            for run, staged, threads in product(runs, stagings, sizes):
                if dynamic and staged and 2 * thread.across.count > threads:
                    continue  # a block must hold a row, even one that is twice as long
                if (block := Block(thread, target, run, staged, threads)).fits:
                    params = {"vec": vec, "strip": strip, "run": run, "staged": staged, "threads": threads}
                    for ahead in fitting:
                        schedule = Schedule(block, ahead)
                        fixed = {"splits": schedule.splits} if dynamic and thread.gradient else {}
                        yield {**params, "ahead": ahead, **fixed}, schedule


@lru_cache(maxsize=64)
def _ranked(problem: Conv, target: Target, dynamic: bool) -> list[Params]:
    estimates = [(schedule.clocks(), params) for params, schedule in _schedules(problem, target, dynamic)]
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
        if self.dynamic and index_type(problem) != "int":
            return "its dynamic form has 32-bit offsets"
        if not self._fits(problem, target):
            return "the filter's window does not fit in registers"
        return None

    def _fits(self, problem: Conv, target: Target) -> bool:
        return any(_schedules(problem, target, False))

    def space(self, problem: Conv, target: Target) -> list[Params]:
        return _ranked(problem, target, self.dynamic)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        thread = Thread(problem, params["vec"], params["strip"], self.dynamic)
        block = Block(thread, target, params["run"], params["staged"], params["threads"])
        if not block.fits:
            raise RefusedError("a block cannot hold a row of this image")
        return Schedule(block, params["ahead"], params.get("splits")).plan()


class ConvDepthwiseDynamic(ConvDepthwise):
    """ConvDepthwise with the batch and the image's sizes as arguments."""

    dynamic = True

    def _fits(self, problem: Conv, target: Target) -> bool:
        thread = Thread(problem, 1, 1, True)
        return fits(thread, target, 1) and Block(thread, target, 1, 0, 128).fits
