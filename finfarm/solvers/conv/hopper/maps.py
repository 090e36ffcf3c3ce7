"""The tensor maps through which TMA fetches panels."""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from operator import mul

from finfarm.core import DType, Tensor
from finfarm.core.plan import Buffer, TensorMap
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.conv.hopper.tile import Operand
from finfarm.solvers.conv.layout import Packed, Staging
from finfarm.solvers.conv.shape import per_axis

MAX_STEP = 8

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """Pixel i of `pixel_grid` reads `source` at lower + step · i, plus up to `reach` for the taps."""

    source: Sizes
    pixel_grid: Sizes
    lower: Sizes
    step: Sizes
    reach: Sizes

    @staticmethod
    def forward(p: Conv) -> "Window":
        reach = tuple((taps - 1) * by for taps, by in zip(p.filter, p.dilation, strict=True))
        return Window(p.image, p.out, tuple(-pad for pad in p.pad), p.stride, reach)

    @property
    def upper(self) -> Sizes:
        axes = zip(self.source, self.pixel_grid, self.lower, self.step, strict=True)
        return tuple(lower + (count - 1) * step + 1 - size for size, count, lower, step in axes)

    @property
    def samples(self) -> bool:
        """Whether it only subsamples the source, with no taps or padding."""
        return not any(self.lower + self.reach) and max(self.upper) <= 0

    @property
    def pointwise(self) -> bool:
        return self.samples and self.source == self.pixel_grid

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
        return None

    def fetch(self, tensor: Tensor, staging: Staging, planar: bool, gather: bool) -> tuple["Window", Operand]:
        """What `load_window` reads. If a copy is needed anyway, it has only the pixels that are read."""
        if self.pointwise:
            return self, Buffer(tensor.name) if gather else plain_map(tensor, staging, planar)
        if self.samples and not tensor.channels_last:
            packed = staging.channels_last(tensor, self.pixel_grid, self.step)
            window = replace(self, source=self.pixel_grid, step=(1,) * len(self.step))
            return window, rows_map(packed, tensor.shape[1], tensor.shape[0] * prod(self.pixel_grid))
        packed = staging.channels_last(tensor)
        shape = (tensor.shape[1], *self.source[::-1], tensor.shape[0])
        strides = tuple(accumulate(self.source[::-1], mul, initial=2 * packed.pitch))
        corners = (self.lower[::-1], self.upper[::-1])
        return self, TensorMap(
            packed.buffer, 2, shape, strides, (64, 64), (1, *self.step[::-1], 1), 128, corners
        )

    def macros(self, p: Conv, planar: bool) -> dict[str, int | str]:
        """What hopper/pixel_grid.h reads."""
        return {
            **per_axis(PIXEL_GRID=(self.pixel_grid, 1), LOWER=(self.lower, 0), STEP=(self.step, 1)),
            "BATCH": p.n,
            "DIMS": p.dims,
            "POINTWISE": self.pointwise,
            "PLANAR": planar,
            "ELEMENT": p.dtype.ctype,
            "ELEMENT_PTX": '"f16"' if p.dtype is DType.FP16 else '"bf16"',
        }


def _box_map(buffer: Buffer, shape: Sizes, pitch: int, box: Sizes) -> TensorMap:
    return TensorMap(buffer, 2, shape, (2 * pitch, 2 * pitch * shape[1]), box, (1, 1, 1), 128)


def rows_map(packed: Packed, channels: int, pixels: int) -> TensorMap:
    return _box_map(packed.buffer, (channels, pixels, 1), packed.pitch, (64, 64, 1))


def filters_map(packed: Packed, p: Conv) -> TensorMap:
    return _box_map(packed.buffer, (p.c, prod(p.filter), p.k), packed.pitch, (64, 1, 64))


def plain_map(tensor: Tensor, staging: Staging, planar: bool) -> TensorMap:
    """The map for `load_plain`."""
    images, channels, plane = *tensor.shape[:2], prod(tensor.shape[2:])
    if planar:
        return _box_map(Buffer(tensor.name), (plane, channels, images), plane, (64, 64, 1))
    return rows_map(staging.channels_last(tensor), channels, images * plane)
