"""Convolution with small groups, as block-diagonal products on the matrix cores."""

from math import gcd, prod

from finfarm.core import Target
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.base import ceil_div, round_up
from finfarm.solvers.conv.estimate import balanced_lengths
from finfarm.solvers.conv.sparse_filter_mma import (
    MATRIX_BYTES,
    Choices,
    Jobs,
    Patch,
    Rows,
    SparseFilterSolver,
)
from finfarm.solvers.conv.window import axes

TILE_CHANNELS = 16


class GroupRows(Rows):
    tile_channels = TILE_CHANNELS

    def __init__(self, problem: Conv, target: Target, columns: int) -> None:
        super().__init__(problem, target, columns)
        across = self.across
        self.strips, self.pieces = self.width, across.taps
        whole = self.count == 1  # whole rows need no margin, as the zero column is their padding
        vector_pixels = self._vector_pixels(across.source, 0 if whole else columns * across.down)
        self.corner = 0 if whole else across.first // vector_pixels * vector_pixels
        self.wide = (
            across.source if whole else round_up(across.last(columns) + 1 - self.corner, vector_pixels)
        )
        self.vector_pixels = vector_pixels, self._vector_pixels(across.target, self.width)

    @staticmethod
    def choices(problem: Conv) -> Choices:
        down, across = axes(problem)
        return Choices(
            channel_tiles=[count for count in (1, 2, 3, 4, 8) if problem.c % (TILE_CHANNELS * count) == 0],
            run=balanced_lengths(down.steps, (1, 2, 4, 8)),
            runs=(1, 2, 4),
            columns=sorted({min(across.steps, most) for most in (16, 32, 64, 128)}),
            images=(1, 2),
        )

    def _vector_pixels(self, *lengths: int) -> int:
        return 1 if self.problem.x_last else gcd(4, *lengths)

    def _patch(
        self, jobs: Jobs, height: int, width: int, rows: int, columns: int, vector_pixels: int
    ) -> Patch:
        words = 4 if self.problem.x_last else 8 * ceil_div(vector_pixels, 2)
        items = jobs.images * rows * columns // vector_pixels * jobs.channels // 8
        nbytes = 2 * jobs.images * rows * (columns + 1) * (jobs.channels + 8)
        return Patch((height, width, rows, columns, vector_pixels), rows * columns, words, items, nbytes)

    def patches(self, jobs: Jobs) -> tuple[Patch, Patch]:
        down, across, steps = self.down, self.across, jobs.run * jobs.runs
        return (
            self._patch(
                jobs, down.source, across.source, down.sources(steps), self.wide, self.vector_pixels[0]
            ),
            self._patch(jobs, down.target, across.target, steps * down.up, self.width, self.vector_pixels[1]),
        )

    def filter_bytes(self, jobs: Jobs) -> int:
        if self.gradient:
            return 4 * jobs.waves * TILE_CHANNELS * self.problem.w.size // self.problem.k
        return jobs.channel_tiles * prod(self.problem.filter) * MATRIX_BYTES


class ConvSmallGroups(SparseFilterSolver):
    """2, 4, 8 or 16 channels in a group, as in ResNeXt: every direction, either layout.

    The zeros between the groups are multiplied too, so an infinity or a NaN spreads over its 16 channels.
    """

    kernel = "small_groups"
    rows = GroupRows

    def wrong_shape(self, problem: Conv) -> str | None:
        if problem.c != problem.k or problem.c // problem.groups not in (2, 4, 8, 16):
            return "it needs 2, 4, 8 or 16 channels in a group, as many out as in"
        return f"it needs a multiple of {TILE_CHANNELS} channels" if problem.c % TILE_CHANNELS else None


def defer_to_small_groups(problem: Conv, target: Target) -> str | None:
    """A reason for the solvers that give each group a whole matrix tile to decline."""
    narrow = problem.groups > 1 and ConvSmallGroups().why_not(problem, target) is None
    return "ConvSmallGroups fills the matrix cores with several of these groups" if narrow else None
