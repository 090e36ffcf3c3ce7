"""Depthwise convolution with large filters, as products with band matrices on the matrix cores."""

from math import gcd, prod
from typing import NamedTuple

from finfarm.core import Target
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.base import ceil_div, round_up
from finfarm.solvers.conv.sparse_filter_mma import (
    MATRIX_BYTES,
    Choices,
    Jobs,
    Patch,
    Rows,
    SparseFilterSolver,
)
from finfarm.solvers.conv.window import axes

WORD = 8  # elements in 16 bytes
MIN_TAPS = 16  # with fewer, plain multiply-adds keep up with memory


class Line(NamedTuple):
    """A patch's row. Of a tensor's `width`, `wide` columns from `left` on are moved, `vector_pixels` at a time."""

    width: int
    left: int
    wide: int
    vector_pixels: int
    pitch: int  # in shared memory


def _odd_words(elements: int) -> int:
    """Lines that are this far apart lie in different banks."""
    return WORD * (ceil_div(elements, WORD) | 1)


def _moved(corner: int, length: int, size: int, vector_pixels: int, patches: int) -> tuple[int, int]:
    """The start and length of the part of a window that is moved. A single window skips its padding."""
    if patches > 1:
        return 0, round_up(length, vector_pixels)
    start = min(max(0, -corner), round_up(length, vector_pixels) - vector_pixels)
    return start, max(vector_pixels, round_up(min(length, size - corner) - start, vector_pixels))


class BandRows(Rows):
    def __init__(self, problem: Conv, target: Target, columns: int) -> None:
        super().__init__(problem, target, columns)
        across = self.across
        self.tile_channels = 2 if problem.x_last else 1
        self.strip = 16 // self.tile_channels
        self.strips = ceil_div(self.width, self.strip)
        vector_pixels = self._vector_pixels(across.source)
        self.corner = across.first // vector_pixels * vector_pixels
        last = across.last(min(self.strip, across.target))
        if across.target <= self.strip:  # one strip covers a row, so its padding is left out of the matrices
            self.corner, last = max(self.corner, 0), min(last, across.source - 1)
        self.pieces = max(1, ceil_div(last + 1 - self.corner, self.strip))
        reached = max(1, across.last(self.width) + 1 - self.corner)
        self.source = self._line(across.source, self.corner, reached, self.strips + self.pieces - 1)
        # A wave's unused units write to an extra strip of the target.
        self.targets = [self._line(across.target, 0, self.width, self.strips + spare) for spare in (0, 1)]

    @staticmethod
    def choices(problem: Conv) -> Choices:
        down, across = axes(problem)
        pair, counts = (2, (4, 8, 16)) if problem.x_last else (1, (1, 2, 4))
        return Choices(
            channel_tiles=[count for count in counts if problem.c % (pair * count) == 0],
            run=sorted({min(down.steps, rows) for rows in (3, 5, 7, 9, 14)}),
            runs=(1, 2, 4, 8),
            columns=sorted({min(across.steps, most) for most in (32, 64, 128)}),
            images=(1, 2, 4, 8, 16),
        )

    def _vector_pixels(self, width: int) -> int:
        return 1 if self.problem.x_last else gcd(WORD, width)

    def _line(self, width: int, corner: int, used: int, strips: int) -> Line:
        """A row of `strips`, of which `used` columns matter."""
        vector_pixels = self._vector_pixels(width)
        left, wide = _moved(corner, min(used, strips * self.strip), width, vector_pixels, self.count)
        return Line(width, left, wide, vector_pixels, _odd_words(16 * strips))

    def _patch(self, jobs: Jobs, line: Line, height: int, corner: int, rows: int) -> Patch:
        width, left, wide, vector_pixels, pitch = line
        top, high = _moved(corner, rows, height, 1, jobs.counts[1])
        # Pad each image so that the bank pattern of its runs continues into the next image.
        image = rows * pitch + (jobs.runs * jobs.run - rows) * pitch % (8 * WORD)
        tile_pitch = _odd_words(jobs.images * image)
        moved = WORD if self.problem.x_last else vector_pixels
        arguments = (height, width, top, left, high, wide, vector_pixels, pitch, image, tile_pitch)
        items = jobs.images * high * wide * jobs.channels // moved
        words = moved // 2 if moved > 1 else 2  # a single element needs a second register
        return Patch(arguments, high * wide, words, items, 2 * jobs.channel_tiles * tile_pitch)

    def patches(self, jobs: Jobs) -> tuple[Patch, Patch]:
        down, rows = self.down, jobs.run * jobs.runs
        spare = jobs.images * jobs.runs * self.strips % self.wave_units > 0
        return (
            self._patch(jobs, self.source, down.source, down.first, down.sources(rows)),
            self._patch(jobs, self.targets[spare], down.target, 0, rows),
        )

    def filter_bytes(self, jobs: Jobs) -> int:
        return jobs.waves * (4 * 16 * (16 * self.pieces + 1) if self.gradient else MATRIX_BYTES)

    def extra_registers(self, jobs: Jobs) -> int:
        return 20 if self.gradient or jobs.patches[0].items > 16 * jobs.threads else 0

    def conflicts(self, jobs: Jobs) -> int:
        runs = jobs.runs * jobs.images
        return 2 if runs == 1 else min(gcd(jobs.run, WORD), runs)


class ConvDepthwiseToeplitz(SparseFilterSolver):
    """Depthwise filters from 5×5 up, without a stride: every direction, either layout.

    The zeros beside the band are multiplied too, so an infinity or a NaN spreads along its rows by up to a few
    strips of 16 columns, and with channels last to the other channel of its pair.
    """

    precedence = 3  # ahead of ConvDepthwise
    kernel = "toeplitz"
    rows = BandRows

    def wrong_shape(self, problem: Conv) -> str | None:
        if not problem.groups == problem.c == problem.k:
            return "it needs one input and one output channel in each group"
        if max(problem.stride) > 1:
            return "it takes no stride"
        if prod(problem.filter) < MIN_TAPS:
            return f"it is faster only with {MIN_TAPS} taps or more"
        return "with channels last, it needs a multiple of 8" if problem.x_last and problem.c % 8 else None
