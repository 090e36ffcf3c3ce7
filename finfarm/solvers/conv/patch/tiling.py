"""The geometry of patch.h: folded strides, tiles of outputs and patches of inputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from math import gcd, prod
from typing import NamedTuple

from finfarm.core import Role, Tensor
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import ceil_div, round_up
from finfarm.solvers.conv.estimate import balanced_length
from finfarm.solvers.conv.shape import comma_separated, in_3d, source_and_target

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
        """The tensor that is divided into patches, and the one that is divided into tiles."""
        return source_and_target(self.problem)

    @cached_property
    def loaded(self) -> tuple[Tensor, ...]:
        return tuple(side for side in self.sides if side.role is Role.IN)

    @cached_property
    def widths(self) -> tuple[int, int]:
        """The channels of a group, on each of the sides."""
        return self.channels(self.sides[0]), self.channels(self.sides[1])

    def fold(self, side: Tensor) -> int:
        return prod(self.problem.stride) if side.name == self.problem.x.name else 1

    def channels(self, side: Tensor) -> int:
        return side.shape[1] // self.problem.groups * self.fold(side)

    def is_copied(self, side: Tensor) -> bool:
        """Whether it is read in whole chunks, or else gathered."""
        return side.channels_last and side.shape[1] // self.problem.groups * side.dtype.size % 16 == 0

    def boxes(self, layers: int) -> Iterable[Box]:
        """The tiles worth trying, each once, for a block that takes `layers` at a time."""
        sizes = (pixels // layers for pixels in (64, 128, 256, 512))
        return dict.fromkeys(box for pixels in sizes for box in self._boxes(pixels, overhang=layers > 1))

    def _boxes(self, pixels: int, *, overhang: bool) -> Iterator[Box]:
        """Tiles of up to this many pixels that divide each axis as evenly as they can.

        With `overhang`, a tile may be wider than the image.
        """
        images, depth, height, width = self.tiled
        widths = {balanced_length(width, most) for most in (8, 16, 32, 64, 128)}
        widths |= {round_up(w, step) for w in widths for step in (2, 8) if w < width or overhang}
        for w in sorted(w for w in widths if w <= pixels):
            for d in sorted({balanced_length(depth, min(most, pixels // w)) for most in (1, 2, 4, 8, 16)}):
                h = balanced_length(height, pixels // (w * d))
                yield balanced_length(images, pixels // (w * d * h)), d, h, w


class LoadCost(NamedTuple):
    """The cost of loading a box into shared memory."""

    nbytes: float  # read from the L2 cache
    clocks: float  # of the load units
    loads: float = 0  # that threads wait for
    trips: float = 0  # additional round trips to memory


class Tiling:
    """A folded problem divided into tiles of one size."""

    def __init__(self, folded: Folded, tile: Box) -> None:
        self.folded, self.tile, self.pixels = folded, tile, prod(tile)
        self.tiles = prod(map(ceil_div, folded.tiled, tile))
        self.runs = self.run(folded.sides[0]), self.run(folded.sides[1])
        self.gathers = not all(map(folded.is_copied, folded.loaded))
        # A patch's rows are widened to whole runs, and for that they begin `skew` pixels early.
        run = 1 if folded.sides[0].channels_last else self.runs[0]
        *outer, width = (size + span.reach for size, span in zip(tile, folded.spans, strict=True))
        self.skew = -folded.spans[3].lead % run
        self.patch = (*outer, round_up(width + self.skew, run))
        self.patch_pixels = prod(self.patch)
        # How much slower eight of a tile's pixels are read from the patch, because they span rows.
        aligned = (self.patch[3] - tile[3]) % 8 == 0
        self.bank_conflicts = 1 if aligned else 1 + min((8 - gcd(tile[3], 8)) / tile[3], 1.5)
        self.load_cost = cache(self._load_cost)

    def run(self, side: Tensor) -> int:
        """The elements that move at once: channels if they are last, else pixels of a row."""
        whole = 16 // side.dtype.size
        written = side.role is Role.OUT
        if side.channels_last:
            run = gcd(side.shape[1] // self.folded.problem.groups, whole)
            return run if written or run == whole else 1
        widest = whole if written else min(2, 4 // side.dtype.size)  # a gathered run is at most one word
        return 1 if self.folded.fold(side) > 1 else gcd(side.shape[-1], self.tile[3], widest)

    def prefetched(self, which: int, chunks: int, threads: int) -> int:
        """The registers for a thread's share of this many chunks of the patch (0) or the tile (1), with addresses."""
        side, pixels = self.folded.sides[which], (self.patch_pixels, self.pixels)[which]
        words = 4 if self.folded.is_copied(side) else 16 // side.dtype.size
        addresses = 4 if self.folded.is_copied(side) or self.folded.fold(side) == 1 else 2 * words
        run = 1 if side.channels_last else self.runs[which]
        return ceil_div(pixels // run * chunks, threads) * (words + addresses)

    def _load_cost(self, which: int, chunks: int) -> LoadCost:
        """For this many 16-byte chunks of channels of the patch (0) or the tile (1)."""
        side, box = self.folded.sides[which], (self.patch, self.tile)[which]
        pixels, width = prod(box), box[3]
        nbytes = 16 * chunks * pixels
        if self.folded.is_copied(side):
            return LoadCost(max(nbytes, 32 * pixels), nbytes / 64)
        size, run = side.dtype.size, 1 if side.channels_last else self.runs[which]
        channels = min(16 * chunks // size, self.folded.widths[which])
        loads = pixels * channels / run
        lines = 8 if side.channels_last else 1.3 + 32 * run / width  # of the cache, that 32 lanes touch
        waste = 1 + 24 / (width * size * self.folded.fold(side))
        return LoadCost(pixels * channels * size * waste, loads / 32 * lines + nbytes / 64, loads, 0.5)

    @property
    def macros(self) -> dict[str, int | str]:
        folded, p = self.folded, self.folded.problem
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
            "X_RUN": self.run(p.x),
            "Y_RUN": self.run(p.y),
        }
        for axis, (span, early) in enumerate(zip(folded.spans, (0, 0, 0, self.skew), strict=True)):
            widened = span._replace(lead=span.lead + early)
            macros[f"SPAN_{axis}"] = comma_separated(*widened, early, self.tile[axis], self.patch[axis])
        return macros
