"""Depthwise convolution with large filters, as products with band matrices on the matrix cores."""

from collections.abc import Iterator
from functools import cached_property
from math import gcd, prod

from finfarm.problems import Conv
from finfarm.solvers.base import Params, ceil_div, combinations, round_up
from finfarm.solvers.conv.slabs import MATRIX_BYTES, Jobs, Patch, SlabSolver
from finfarm.solvers.conv.window import axes

WORD = 8  # elements in 16 bytes
FEWEST_TAPS = 16  # with fewer, plain multiply-adds keep up with memory


def _odd_words(elements: int) -> int:
    """Lines that are this far apart lie in different banks."""
    return WORD * (ceil_div(elements, WORD) | 1)


def _moved(corner: int, length: int, size: int, grain: int, patches: int) -> tuple[int, int]:
    """The start and length of the part of a window that is moved. A lone window leaves out its padding."""
    if patches > 1:
        return 0, round_up(length, grain)
    start = min(max(0, -corner), round_up(length, grain) - grain)
    return start, max(grain, round_up(min(length, size - corner) - start, grain))


class BandJobs(Jobs):
    @staticmethod
    def candidates(problem: Conv) -> Iterator[Params]:
        down, across = axes(problem)
        pair, counts = (2, (4, 8, 16)) if problem.x_last else (1, (1, 2, 4))
        return combinations(
            slabs=[count for count in counts if problem.c % (pair * count) == 0],
            run=sorted({min(down.steps, rows) for rows in (3, 5, 7, 9, 14)}),
            runs=(1, 2, 4, 8),
            columns=sorted({min(across.steps, most) for most in (32, 64, 128)}),
            images=(1, 2, 4, 8, 16),
        )

    @property
    def pair(self) -> int:
        return 2 if self.problem.x_last else 1

    @property
    def channels(self) -> int:
        return self.pair * self.slabs

    @property
    def strip(self) -> int:
        return 16 // self.pair

    @property
    def strips(self) -> int:
        return ceil_div(self.width, self.strip)

    def _grain(self, size: int) -> int:
        return 1 if self.problem.x_last else gcd(WORD, size)

    @property
    def lone(self) -> bool:
        """One strip covers a row, so its padding can be left out of the matrices."""
        return self.across.target <= self.strip

    @property
    def corner(self) -> int:
        grain = self._grain(self.across.source)
        first = self.across.first // grain * grain
        return max(first, 0) if self.lone else first

    @cached_property
    def pieces(self) -> int:
        last = self.across.last(min(self.strip, self.across.target))
        return max(
            1,
            ceil_div(
                (min(last, self.across.source - 1) if self.lone else last) + 1 - self.corner, self.strip
            ),
        )

    @property
    def conflicts(self) -> int:
        return 2 if self.runs * self.images == 1 else min(gcd(self.run, WORD), self.runs * self.images)

    def _patch(
        self, size: tuple[int, int], corner: tuple[int, int], rows: int, used: int, strips: int
    ) -> Patch:
        """A window of `rows` × `strips`, of which `used` columns matter."""
        grain = self._grain(size[1])
        top, high = _moved(corner[0], rows, size[0], 1, self.counts[1])
        left, wide = _moved(corner[1], min(used, strips * self.strip), size[1], grain, self.counts[2])
        row = _odd_words(16 * strips)
        # Banks go on from one image to the next as they do from run to run.
        image = rows * row + (self.runs * self.run - rows) * row % (8 * WORD)
        slab = _odd_words(self.images * image)
        moved = WORD if self.problem.x_last else grain
        arguments = (*size, top, left, high, wide, grain, row, image, slab)
        items = self.images * high * wide * self.channels // moved
        return Patch(arguments, high * wide, ceil_div(moved, 2), items, 2 * self.slabs * slab)

    @cached_property
    def patches(self) -> tuple[Patch, Patch]:
        down, across, rows = self.down, self.across, self.run * self.runs
        reached = max(1, across.last(self.width) + 1 - self.corner)
        source = (down.source, across.source), (down.first, self.corner), self.source_rows(rows), reached
        spare = self.units % self.wave_units > 0
        return (
            self._patch(*source, self.strips + self.pieces - 1),
            self._patch((down.target, across.target), (0, 0), rows, self.width, self.strips + spare),
        )

    @property
    def filter_bytes(self) -> int:
        return self.waves * (4 * 16 * (16 * self.pieces + 1) if self.gradient else MATRIX_BYTES)


class ConvDepthwiseToeplitz(SlabSolver):
    """Depthwise filters from 5×5 up, without a stride: every direction, either layout.

    The zeros beside the band are multiplied too, so an infinity or a NaN spreads along its rows by up to a few
    strips of 16 columns, and with channels last to the other channel of its pair.
    """

    precedence = 3  # ahead of ConvDepthwise
    kernel = "toeplitz"
    jobs = BandJobs

    def wrong_shape(self, problem: Conv) -> str | None:
        if not problem.groups == problem.c == problem.k:
            return "it needs one input and one output channel in each group"
        if max(problem.stride) > 1:
            return "it takes no stride"
        if prod(problem.filter) < FEWEST_TAPS:
            return f"it pays only from {FEWEST_TAPS} taps up"
        return "with channels last, it needs a multiple of 8" if problem.x_last and problem.c % 8 else None
