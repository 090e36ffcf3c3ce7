"""Convolution with small groups, as block-diagonal products on the matrix cores."""

from collections.abc import Iterator
from functools import cached_property
from math import gcd, prod

from finfarm.problems import Conv, Target
from finfarm.solvers.base import Params, ceil_div, combinations, round_up
from finfarm.solvers.conv.estimate import even_lengths
from finfarm.solvers.conv.slabs import MATRIX_BYTES, Jobs, Patch, SlabSolver
from finfarm.solvers.conv.window import axes

SLAB = 16


class GroupJobs(Jobs):
    @staticmethod
    def candidates(problem: Conv) -> Iterator[Params]:
        down, across = axes(problem)
        return combinations(
            slabs=[count for count in (1, 2, 3, 4, 8) if problem.c % (SLAB * count) == 0],
            run=even_lengths(down.steps, (1, 2, 4, 8)),
            runs=(1, 2, 4),
            columns=sorted({min(across.steps, most) for most in (16, 32, 64, 128)}),
            images=(1, 2),
        )

    @property
    def channels(self) -> int:
        return SLAB * self.slabs

    @property
    def strips(self) -> int:
        return self.width

    @property
    def pieces(self) -> int:
        return self.across.taps

    @property
    def whole(self) -> bool:
        """Whole rows need no margin, as the zero column is their padding."""
        return self.counts[2] == 1

    def _grain(self, *lengths: int) -> int:
        return 1 if self.problem.x_last else gcd(4, *lengths)

    @cached_property
    def source_grain(self) -> int:
        return self._grain(self.across.source, 0 if self.whole else self.columns * self.across.down)

    @property
    def corner(self) -> int:
        return 0 if self.whole else self.across.first // self.source_grain * self.source_grain

    def _patch(self, height: int, width: int, rows: int, columns: int, grain: int) -> Patch:
        words = 4 if self.problem.x_last else 8 * ceil_div(grain, 2)
        items = self.images * rows * columns // grain * self.channels // 8
        nbytes = 2 * self.images * rows * (columns + 1) * (self.channels + 8)
        return Patch((height, width, rows, columns, grain), rows * columns, words, items, nbytes)

    @cached_property
    def patches(self) -> tuple[Patch, Patch]:
        down, across, steps, grain = self.down, self.across, self.run * self.runs, self.source_grain
        wide = across.source if self.whole else round_up(across.last(self.columns) + 1 - self.corner, grain)
        return (
            self._patch(down.source, across.source, self.source_rows(steps), wide, grain),
            self._patch(
                down.target,
                across.target,
                steps * down.up,
                self.width,
                self._grain(across.target, self.width),
            ),
        )

    @property
    def filter_bytes(self) -> int:
        if self.gradient:
            return 4 * self.waves * SLAB * self.problem.w.size // self.problem.k
        return self.slabs * prod(self.problem.filter) * MATRIX_BYTES


class ConvSmallGroups(SlabSolver):
    """2, 4, 8 or 16 channels in a group, as in ResNeXt: every direction, either layout.

    The zeros between the groups are multiplied too, so an infinity or a NaN spreads over its 16 channels.
    """

    kernel = "small_groups"
    jobs = GroupJobs

    def wrong_shape(self, problem: Conv) -> str | None:
        if problem.c != problem.k or problem.c // problem.groups not in (2, 4, 8, 16):
            return "it needs 2, 4, 8 or 16 channels in a group, as many out as in"
        return f"it needs a multiple of {SLAB} channels" if problem.c % SLAB else None


def left_to_small_groups(problem: Conv, target: Target) -> str | None:
    """A reason for the solvers that give each group a whole matrix tile to decline."""
    narrow = problem.groups > 1 and ConvSmallGroups().why_not(problem, target) is None
    return "ConvSmallGroups fills the matrix cores with several of these groups" if narrow else None
