"""The geometry of kernels/conv/patch.h: folded strides, tiles of outputs and patches of inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

from finfarm.problems import Conv, Direction, Role, Tensor
from finfarm.solvers.base import ceil_div, round_up
from finfarm.solvers.conv.matrix_cores import listed
from finfarm.solvers.conv.shape import in_3d

Box = tuple[int, int, int, int]  # images, depth, height, width


class Span(NamedTuple):
    x: int
    y: int
    filter: int = 1
    stride: int = 1
    shift: int = 0
    taps: int = 1
    dilation: int = 1
    lead: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation


@dataclass(frozen=True)
class Folded:
    """A problem with its strides folded into x's channels."""

    problem: Conv

    @cached_property
    def backward_data(self) -> bool:
        return self.problem.direction is Direction.BACKWARD_DATA

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        p = self.problem
        spans = [Span(p.n, p.n)]
        sizes = (in_3d(values, 1) for values in (p.image, p.out, p.filter, p.stride, p.dilation))
        for x, y, size, stride, dilation, pad in zip(*sizes, in_3d(p.pad, 0), strict=True):
            shift = -pad % stride
            span = Span(x, y, size, stride, shift, ceil_div(size + shift, stride), dilation)
            folded_pad = ceil_div(pad, stride)
            spans.append(span._replace(lead=span.reach - folded_pad if self.backward_data else folded_pad))
        return tuple(spans)

    @cached_property
    def taps(self) -> int:
        return prod(span.taps for span in self.spans)

    @cached_property
    def tiled(self) -> tuple[int, ...]:
        """The size of what the tiles cover: dx in backward data, else y or dy."""
        return tuple(ceil_div(s.x, s.stride) if self.backward_data else s.y for s in self.spans)

    @cached_property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The tensor that is cut into patches, and the one that is cut into tiles."""
        p = self.problem
        return (p.y, p.x) if self.backward_data else (p.x, p.y)

    @cached_property
    def widths(self) -> tuple[int, int]:
        """The channels of a group, on each of the sides."""
        return self.channels(self.sides[0]), self.channels(self.sides[1])

    def fold(self, side: Tensor) -> int:
        return prod(self.problem.stride) if side is self.sides[self.backward_data] else 1

    def channels(self, side: Tensor) -> int:
        return side.shape[1] // self.problem.groups * self.fold(side)

    def boxes(self, pixels: int) -> Iterator[Box]:
        """Tiles of up to this many pixels that divide each axis as evenly as they can."""
        images, depth, height, width = self.tiled
        widths = {_even_part(width, most) for most in (8, 16, 32, 64, 128)}
        widths |= {round_up(w, step) for w in widths for step in (2, 8) if w < width}
        for w in sorted(w for w in widths if w <= pixels):
            for d in sorted({_even_part(depth, min(most, pixels // w)) for most in (1, 2, 4, 8, 16)}):
                h = _even_part(height, pixels // (w * d))
                yield _even_part(images, pixels // (w * d * h)), d, h, w


def _even_part(size: int, most: int) -> int:
    return ceil_div(size, ceil_div(size, most))


@dataclass(frozen=True)
class Cut:
    """A folded problem cut into tiles of one size."""

    folded: Folded
    tile: Box

    @cached_property
    def tiles(self) -> int:
        return prod(map(ceil_div, self.folded.tiled, self.tile))

    def run(self, side: Tensor) -> int:
        """The elements that move at once: channels if they are last, else pixels of a row."""
        whole = 16 // side.dtype.size
        written = side.role is Role.OUT
        if side.channels_last:
            run = gcd(side.shape[1] // self.folded.problem.groups, whole)
            return run if written or run == whole else 1
        return 1 if self.folded.fold(side) > 1 else gcd(side.shape[-1], self.tile[3], whole if written else 2)

    def is_copied(self, side: Tensor) -> bool:
        """Whether it is read in whole chunks, or else gathered."""
        return side.channels_last and self.run(side) > 1

    @cached_property
    def gathers(self) -> bool:
        return not all(self.is_copied(side) for side in self.folded.sides if side.role is Role.IN)

    @cached_property
    def runs(self) -> tuple[int, int]:
        """Of each of the sides."""
        return self.run(self.folded.sides[0]), self.run(self.folded.sides[1])

    @cached_property
    def patch(self) -> tuple[tuple[int, ...], int]:
        """Its size, with rows widened to whole runs, and by how much they begin early for that."""
        source, spans = self.folded.sides[0], self.folded.spans
        run = 1 if source.channels_last else self.run(source)
        *outer, width = (size + span.reach for size, span in zip(self.tile, spans, strict=True))
        skew = -spans[3].lead % run
        return (*outer, round_up(width + skew, run)), skew

    @cached_property
    def bank_conflicts(self) -> float:
        """How much slower eight of a tile's pixels are read from the patch, because they span rows."""
        width = self.tile[3]
        return 1 if (self.patch[0][3] - width) % 8 == 0 else 1 + min((8 - gcd(width, 8)) / width, 1.5)

    @cached_property
    def macros(self) -> dict[str, int | str]:
        folded, p = self.folded, self.folded.problem
        x, y = folded.sides[:: -1 if folded.backward_data else 1]
        patch, skew = self.patch
        macros: dict[str, int | str] = {
            "ELEMENT": p.dtype.ctype,
            "RESULT": p.y.dtype.ctype,
            "OFFSET": "i64" if max(tensor.size for tensor in p.tensors) >= 2**30 else "int",
            "BACKWARD_DATA": folded.backward_data,
            "GROUPS": p.groups,
            "GROUP_C": p.c // p.groups,
            "GROUP_K": p.k // p.groups,
            "X_LAST": p.x_last,
            "W_LAST": p.w_last,
            "Y_LAST": p.y_last,
            "X_RUN": self.run(x),
            "Y_RUN": self.run(y),
        }
        for axis, (span, early) in enumerate(zip(folded.spans, (0, 0, 0, skew), strict=True)):
            widened = span._replace(lead=span.lead + early)
            macros[f"SPAN_{axis}"] = listed(*widened, early, self.tile[axis], patch[axis])
        return macros


def box_bytes(slots: int, chunks: int) -> int:
    return 16 * chunks * (round_up(slots, 8) + max(8 // chunks, 1))
