"""The tensor maps through which TMA fetches panels."""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from operator import mul

from finfarm.core import DType, Role, Tensor
from finfarm.core.plan import Buffer, TensorMap
from finfarm.operations.conv.problem import Direction
from finfarm.solvers.conv.hopper.problem import (
    HopperConv,
    is_planar,
    line,
    pads_images,
    panel_pixels,
    pixel_panels,
)
from finfarm.solvers.conv.hopper.tile import Operand
from finfarm.solvers.conv.layout import MAX_PIXELS, Packed, Staging
from finfarm.solvers.conv.shape import is_pointwise, per_axis
from finfarm.solvers.sizes import Divisor, Macros, Size

MAX_STEP = 8

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """Pixel i of `pixel_grid` reads `source` at lower + step · i, plus up to `reach` for the taps."""

    p: HopperConv
    source: Sizes
    pixel_grid: Sizes
    lower: Sizes
    step: Sizes
    reach: Sizes

    @staticmethod
    def forward(p: HopperConv) -> "Window":
        reach = tuple((taps - 1) * by for taps, by in zip(p.filter, p.dilation, strict=True))
        return Window(p, p.image, p.out, tuple(-pad for pad in p.pad), p.stride, reach)

    def with_padded_rows(self) -> "Window":
        """Without a step, rows so long that each pixel's taps are the pixels behind it in the grid.

        The zeros in front of one row also serve as those behind the row before.
        """
        (*outer, width), lower, reach = self.pixel_grid, self.lower[-1], self.reach[-1]
        shared = max(min(-lower, lower + width + reach - self.source[-1], reach), 0)
        return replace(self, pixel_grid=(*outer, width + reach - shared))

    @property
    def upper(self) -> Sizes:
        axes = zip(self.source, self.pixel_grid, self.lower, self.step, strict=True)
        return tuple(lower + (count - 1) * step + 1 - size for size, count, lower, step in axes)

    @property
    def samples(self) -> bool:
        """Whether it only subsamples the source, with no taps or padding."""
        return not (self.p.dynamic or any(self.lower + self.reach)) and max(self.upper) <= 0

    @property
    def pointwise(self) -> bool:
        return is_pointwise(self.p) or (self.samples and self.source == self.pixel_grid)

    def why_not(self) -> str | None:
        limit = 128 if len(self.source) == 2 else 16
        corners = self.lower + self.upper
        if (
            min(corners) < -limit
            or max(corners) >= limit
            or max(self.reach) >= 2 * limit
            or max(self.step) > MAX_STEP
        ):
            return "the padding, the filter's extent or the stride is too large for an im2col descriptor"
        if self.p.n * prod(self.pixel_grid) >= MAX_PIXELS // 2:
            return "it counts pixels in 30 bits"
        return None

    def fetch(self, tensor: Tensor, staging: Staging, gather: bool, padded: int) -> tuple["Window", Operand]:
        """What `load_window` reads. If a copy is needed anyway, it has only the pixels that are read."""
        p = self.p
        if self.pointwise and gather:
            return self, Buffer(tensor.name)
        if self.pointwise:
            return self, plain_map(p, tensor, staging, is_planar(p), padded)
        if self.samples and not tensor.channels_last:
            packed = staging.channels_last(tensor, self.pixel_grid, self.step, pixel_multiple(padded))
            window = replace(self, source=self.pixel_grid, step=(1,) * len(self.step))
            return window, _pixels_map(p, packed, tensor.shape[0] * prod(self.pixel_grid))
        packed, size = staging.channels_last(tensor, multiple=pixel_multiple(padded)), p.dtype.size
        shape = (packed.pitch, *self.source[::-1], tensor.shape[0])
        strides = tuple(accumulate(self.source[::-1], mul, initial=size * packed.pitch))
        box, steps = (line(p), panel_pixels(p)), (1, *self.step[::-1], 1)
        corners = (self.lower[::-1], self.upper[::-1])
        return self, TensorMap(packed.buffer, size, shape, strides, box, steps, 128, corners, p.tf32)

    def macros(self) -> Macros:
        """What hopper/pixel_grid.h reads, and the type."""
        p, grid = self.p, self.pixel_grid
        return {
            **per_axis(PIXEL_GRID=(tuple(map(Divisor, grid)), 1), LOWER=(self.lower, 0), STEP=(self.step, 1)),
            "PIXEL_GRID_AREA": Divisor(prod(grid[1:])) if p.dims == 3 else 1,
            "PLANE": Divisor(prod(grid)),
            "PIXEL_PANELS": Size(pixel_panels(p, grid)),
            "PIXELS": Size(p.n * prod(grid)),
            "DIMS": p.dims,
            "POINTWISE": self.pointwise,
            "PLANAR": pads_images(p),
            "PIXELS_ARE_TERMS": p.direction is Direction.BACKWARD_WEIGHTS,
            "ELEMENT": p.dtype.ctype,
            "ELEMENT_PTX": {DType.FP16: '"f16"', DType.BF16: '"bf16"', DType.FP32: '"tf32"'}[p.dtype],
            "TF32": p.tf32,
        }


def pixel_multiple(padded: int) -> int:
    """In bytes. TMA needs whole vectors, and is three times as fast on whole lines."""
    return 128 if padded else 16


def _box_map(p: HopperConv, packed: Packed, shape: Sizes, rows: Sizes) -> TensorMap:
    """A 3D map whose box is one line times `rows`. It rounds to TF32 if the problem allows that."""
    size, box = p.dtype.size, (line(p), *rows)
    strides = (size * packed.pitch, size * packed.pitch * shape[1])
    return TensorMap(packed.buffer, size, shape, strides, box, (1, 1, 1), 128, tf32=p.tf32)


def _pixels_map(p: HopperConv, packed: Packed, pixels: int) -> TensorMap:
    return _box_map(p, packed, (packed.pitch, pixels, 1), (panel_pixels(p), 1))


def filters_map(p: HopperConv, packed: Packed, rows: int) -> TensorMap:
    """[k][tap][c]"""
    return _box_map(p, packed, (packed.pitch, prod(p.filter), p.k), (1, rows))


def transposed_filters_map(p: HopperConv, staging: Staging, padded: int, rows: int) -> TensorMap:
    """[c][tap][k], in a copy that has k innermost and the other two axes in w's order."""
    taps = prod(p.filter)
    as_pixels = Tensor(p.w.name, p.dtype, (1, p.k, p.c * taps), Role.IN)
    packed = staging.channels_last(as_pixels, multiple=pixel_multiple(padded))
    found = _box_map(p, packed, (packed.pitch, taps, p.c), (1, rows))
    pitch = found.strides[0]
    return replace(found, strides=(pitch * p.c, pitch)) if p.w_last and taps > 1 else found


def plain_map(
    p: HopperConv, tensor: Tensor, staging: Staging, channels_first: bool, padded: int = 0
) -> TensorMap:
    """The map for `load_plain`, of the tensor or of a copy in the wanted layout."""
    images, channels, plane = *tensor.shape[:2], prod(tensor.shape[2:])
    if not channels_first:
        return _pixels_map(p, staging.channels_last(tensor, multiple=pixel_multiple(padded)), images * plane)
    # Treating the pixels as channels makes the copy put them innermost, and pad each plane to whole vectors.
    as_channels = replace(tensor, shape=(images, plane, channels), channels_last=not tensor.channels_last)
    panel_channels = 64 * line(p) // panel_pixels(p)
    return _box_map(p, staging.channels_last(as_channels), (plane, channels, images), (panel_channels, 1))
