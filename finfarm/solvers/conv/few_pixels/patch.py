"""A tile's box of pixels, and the patch of the source that it reads. patch.h has the terms."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import ceil_div
from finfarm.solvers.conv.estimate import balanced_length
from finfarm.solvers.conv.shape import comma_separated, in_3d, is_pointwise

BANK_WORDS = 8  # words of 16 bytes in one row of shared memory's banks


class Axis(NamedTuple):
    sources: int
    targets: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0

    def extent(self, tile: int, phases: int) -> int:
        return phases * (tile + (self.taps - 1) // phases * (phases * self.dilation // self.stride))

    def phases(self, tile: int) -> int:
        """Taps share a run if they are whole strides apart, unless a run for each is smaller."""
        shared = min(self.taps, self.stride // gcd(self.stride, self.dilation))
        return min(shared, self.taps, key=lambda phases: self.extent(tile, phases))


def axes_of(p: Conv) -> tuple[Axis, ...]:
    """W, H, D and N. Backward data, which has no stride here, filters dy with the flipped taps."""
    if is_pointwise(p):
        pixels = p.n * prod(p.out)
        return Axis(pixels, pixels), *[Axis(1, 1)] * 3
    sizes = (in_3d(each, 1) for each in (p.image, p.out, p.filter, p.stride, p.dilation))
    axes = [Axis(*each) for each in zip(*sizes, in_3d(p.pad, 0), strict=True)]
    if p.direction is Direction.BACKWARD_DATA:
        axes = [
            a._replace(sources=a.targets, targets=a.sources, pad=(a.taps - 1) * a.dilation - a.pad)
            for a in axes
        ]
    return *axes[::-1], Axis(p.n, p.n)


@dataclass(frozen=True)
class Patch:
    axes: tuple[Axis, ...]
    box: tuple[int, ...]
    extents: tuple[int, ...]
    tiles: int

    @staticmethod
    def of(axes: tuple[Axis, ...], box: tuple[int, ...]) -> "Patch":
        pairs = list(zip(axes, box, strict=True))
        extents = tuple(axis.extent(tile, axis.phases(tile)) for axis, tile in pairs)
        return Patch(axes, box, extents, prod(ceil_div(axis.targets, tile) for axis, tile in pairs))

    def pitches(self, pixel_words: int) -> list[int]:
        """Each axis's pitch and then the patch's size, in words.

        They are padded so that any eight consecutive pixels of the box lie in different banks.
        """
        pitches = [pixel_words | 1]
        for tile, extent in zip(self.box, self.extents, strict=True):
            pitches.append(pitches[-1] * extent + pitches[-1] * (tile - extent) % BANK_WORDS)
        return pitches

    def macros(self, pixel_words: int, word: int) -> dict[str, int | str]:
        *pitches, size = (word * pitch for pitch in self.pitches(pixel_words))
        return {
            "TILE_PIXELS": prod(self.box),
            "PATCH_PIXELS": prod(self.extents),
            "PATCH_SIZE": size,
            **{
                f"AXIS_{name}": comma_separated(*axis, tile, axis.phases(tile), pitch)
                for name, axis, tile, pitch in zip("WHDN", self.axes, self.box, pitches, strict=True)
            },
        }


def _boxes(axes: tuple[Axis, ...], rows: int) -> Iterator[tuple[int, ...]]:
    first, *rest = axes
    if all(axis.targets == 1 for axis in rest):
        yield balanced_length(first.targets, rows), *[1] * len(rest)
        return
    for tile in {balanced_length(first.targets, most) for most in range(1, min(rows, first.targets) + 1)}:
        yield from ((tile, *box) for box in _boxes(tuple(rest), rows // tile))


@lru_cache
def best_patch(axes: tuple[Axis, ...], rows: int) -> Patch:
    """Of the boxes of up to `rows` pixels, one that needs few tiles and then loads few pixels."""
    patches = (Patch.of(axes, box) for box in _boxes(axes, rows))
    return min(patches, key=lambda patch: (patch.tiles * (4 * rows + prod(patch.extents)), patch.box[::-1]))
