"""A convolution as a matrix product. gemm_view.h describes the view and uses these macros."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import takewhile
from math import gcd, prod
from typing import NamedTuple

from finfarm.core import DType, Role, Tensor
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import ceil_div, round_up
from finfarm.solvers.conv.equivalent import as_equivalent_conv
from finfarm.solvers.conv.shape import comma_separated, source_and_target
from finfarm.solvers.sizes import DIVISOR_ONE, Bits, Divisor, Macros, Size


class Axis(IntEnum):
    PIXELS = 0
    TAPS = 1
    FEATURES = 2


class Span(NamedTuple):
    """One spatial axis."""

    pixels: int  # in a phase
    taps: int
    source: int
    dest: int
    stride: int
    pad: int
    dilation: int

    @property
    def pointwise(self) -> bool:
        return (self.taps, self.stride, self.pad, self.source) == (1, 1, 0, self.dest)


class Matrix(NamedTuple):
    """A tensor as a matrix. Aligned runs of `vector` elements are contiguous along its `inner` axis."""

    tensor: Tensor
    outer: Axis
    inner: Axis
    vector: int


def simplified(p: Conv, dynamic: bool = False) -> Conv:
    """The equivalent convolution on the same memory that has the widest vectors; if `dynamic`, at any size."""
    p = p if dynamic else as_equivalent_conv(p)
    ones = (1,) * p.dims
    x_last = p.x_last or (not dynamic and p.image == ones)
    y_last = p.y_last or (not dynamic and p.out == ones)
    w_last = p.w_last or p.filter == ones or p.c == p.groups
    if (x_last, w_last, y_last) == (p.x_last, p.w_last, p.y_last):
        return p
    return replace(p, x_last=x_last, w_last=w_last, y_last=y_last)


@dataclass(frozen=True)
class GemmView:
    """With `staged`, the inputs are copies as layout.py makes them: channels last, in whole vectors.

    A `dynamic` view assumes nothing about the batch or the image, so no vector runs along the pixels.
    """

    problem: Conv
    staged: bool = False
    dynamic: bool = False

    @cached_property
    def backward_data(self) -> bool:
        return self.problem.direction is Direction.BACKWARD_DATA

    def _stored(self, tensor: Tensor) -> Tensor:
        if not self.staged or tensor.role is Role.OUT:
            return tensor
        outer, channels, *size = tensor.shape
        return replace(
            tensor, shape=(outer, round_up(channels, 16 // tensor.dtype.size), *size), channels_last=True
        )

    @cached_property
    def source(self) -> Tensor:
        return self._stored(source_and_target(self.problem)[0])

    @cached_property
    def filters(self) -> Tensor:
        return self._stored(self.problem.w)

    @cached_property
    def dest(self) -> Tensor:
        return self._stored(source_and_target(self.problem)[1])

    @property
    def real_channels(self) -> int:
        return (self.problem.k if self.backward_data else self.problem.c) // self.problem.groups

    @property
    def channels(self) -> int:
        """Of one group in the source. With a single group, this includes the padding channels."""
        return self.source.shape[1] if self.problem.groups == 1 else self.real_channels

    @property
    def features(self) -> int:
        return (self.problem.c if self.backward_data else self.problem.k) // self.problem.groups

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        """Always three: a 2D problem is a 3D one of depth 1."""
        p = self.problem
        axes = zip(
            p.filter, self.source.shape[2:], self.dest.shape[2:], p.stride, p.pad, p.dilation, strict=True
        )
        spans = [
            Span(ceil_div(dest, stride) if self.backward_data else dest, taps, source, dest, stride, pad, gap)
            for taps, source, dest, stride, pad, gap in axes
        ]
        return (Span(1, 1, 1, 1, 1, 0, 1), *spans)[-3:]

    @cached_property
    def phases(self) -> int:
        return prod(self.problem.stride) if self.backward_data else 1

    @cached_property
    def lengths(self) -> tuple[int, int, int]:
        """By Axis. With phases, TAPS is the sum of theirs."""
        pixels = self.problem.n * prod(span.pixels for span in self.spans)
        return pixels, prod(self.problem.filter) * self.channels, self.features

    @property
    def tap_major(self) -> bool:
        """Whether the channel varies fastest along TAPS."""
        return self.source.channels_last or self.filters.channels_last or self.backward_data

    @property
    def _source_matrix(self) -> Matrix:
        if self.source.channels_last:
            return self._matrix(self.source, Axis.PIXELS, Axis.TAPS, self.channels)
        if self.source.dtype is DType.INT8:  # the matrix cores cannot load int8 transposed
            return self._matrix(self.source, Axis.PIXELS, Axis.TAPS, 1)
        untouched = takewhile(lambda span: span.pointwise, reversed(self.spans))
        return self._matrix(self.source, Axis.TAPS, Axis.PIXELS, prod(span.dest for span in untouched))

    @property
    def _filter_matrix(self) -> Matrix:
        w, width = self.filters, self.filters.shape[1]
        if self.backward_data and w.channels_last:
            return self._matrix(w, Axis.TAPS, Axis.FEATURES, width)
        if self.backward_data or self.tap_major != w.channels_last:
            return self._matrix(w, Axis.FEATURES, Axis.TAPS, 1)
        run = self.lengths[Axis.TAPS] if width == self.channels else gcd(width, self.channels)
        return self._matrix(w, Axis.FEATURES, Axis.TAPS, run)

    @property
    def _dest_matrix(self) -> Matrix:
        if self.dest.channels_last:
            run = self.dest.shape[1] if self.problem.groups == 1 else self.features
            return self._matrix(self.dest, Axis.PIXELS, Axis.FEATURES, run)
        return self._matrix(
            self.dest, Axis.FEATURES, Axis.PIXELS, 1 if self.phases > 1 else prod(self.dest.shape[2:])
        )

    def _matrix(self, tensor: Tensor, outer: Axis, inner: Axis, run: int) -> Matrix:
        run = 1 if self.dynamic and inner is Axis.PIXELS else run
        return Matrix(tensor, outer, inner, gcd(run, 16 // tensor.dtype.size))

    @cached_property
    def operands(self) -> tuple[Matrix, Matrix, Matrix]:
        """a, b and out, where a has out's outer axis and b its inner one."""
        source, filters, dest = self._source_matrix, self._filter_matrix, self._dest_matrix
        wrw = self.problem.direction is Direction.BACKWARD_WEIGHTS
        a, b, out = (source, dest, filters) if wrw else (source, filters, dest)
        return (a, b, out) if out.outer in (a.outer, a.inner) else (b, a, out)

    @cached_property
    def depth_axis(self) -> Axis:
        return Axis.PIXELS if self.problem.direction is Direction.BACKWARD_WEIGHTS else Axis.TAPS

    @cached_property
    def field_bits(self) -> tuple[int, ...]:
        """The width of each axis's field in a packed position; 0 where positions never leave the source."""
        widths = []
        for span in self.spans:
            reach = (span.taps - 1) * span.dilation
            if self.backward_data:
                low, high = (
                    (span.pad - reach) // span.stride,
                    span.pixels - 1 + ceil_div(span.pad, span.stride),
                )
            else:
                low, high = -span.pad, (span.pixels - 1) * span.stride + reach - span.pad
            leaves = not span.pointwise if self.dynamic else low < 0 or high >= span.source
            widths.append(max(span.source - min(low, 0), high).bit_length() + 1 if leaves else 0)
        return tuple(widths)

    @cached_property
    def wide(self) -> bool:
        """Whether offsets need 64 bits."""
        return (
            max(*self.lengths, *(tensor.size for tensor in (self.source, self.filters, self.dest))) >= 2**30
        )

    def _evenly_spaced(self, tensor: Tensor, plane: int) -> bool:
        """Whether the distance from one pixel to the next is the same between images as within them."""
        return tensor.channels_last if self.dynamic else tensor.strides[0] == plane * tensor.strides[-1]

    @cached_property
    def macros(self) -> Macros:
        p, plane = self.problem, prod(span.pixels for span in self.spans)
        macros: Macros = {}
        shift = guards = limits = 0
        for axis, (span, bits) in enumerate(zip(self.spans, self.field_bits, strict=True)):
            unit = 0 if not bits else Bits(1 << shift) if shift else 1
            sizes: tuple[int | str, ...] = (
                Divisor(span.pixels),
                span.taps,
                Size(span.source),
                Size(span.dest),
            )
            if axis < 3 - p.dims:
                sizes = (DIVISOR_ONE, 1, 1, 1)
            steps = (span.stride, span.pad, span.dilation, gcd(span.stride, span.dilation))
            macros[f"SPAN_{axis}"] = (*sizes, *steps, unit)
            guards, limits, shift = guards + (unit << bits) // 2, limits + unit * span.source, shift + bits
        outer, channel, *_, position = self.filters.strides
        filter_strides = (channel, outer) if self.backward_data else (outer, channel)
        return macros | {
            "ELEMENT": p.dtype.ctype,
            "RESULT": p.y.dtype.ctype,
            "OFFSET": "i64" if self.wide else "int",
            "UNSIGNED_OFFSET": "u64" if self.wide else "u32",
            "PACKED": "u64" if shift > 32 else "u32",
            "GUARDS": Bits(guards) if self.dynamic and guards else f"{guards}ull",
            "LIMITS": Bits(limits) if self.dynamic and guards else f"{limits}ull",
            "BACKWARD_DATA": self.backward_data,
            "POINTWISE": all(span.pointwise for span in self.spans),
            "TAP_MAJOR": self.tap_major,
            "PLANE": Divisor(plane),
            "PIXEL_COUNT": Size(p.n * plane),
            "MAX_PIXELS": 2**31 - 1 if self.dynamic else p.n * plane,
            "EVEN_SOURCE": self._evenly_spaced(self.source, plane),
            "EVEN_DEST": self._evenly_spaced(self.dest, plane),
            "FILTER_SIZE": f"Count({prod(p.filter)})",
            "PHASES": f"Count({self.phases})",
            "GROUPS": p.groups,
            "CHANNELS": self.channels,
            "FILTER_CHANNELS": self.real_channels if self.backward_data else self.filters.shape[1],
            "FEATURE_COUNT": self.features,
            "SOURCE_STRIDES": _image_strides(self.source, self.real_channels),
            "DEST_STRIDES": _image_strides(self.dest, self.features),
            "FILTER_STRIDES": comma_separated(self.filters.size // p.groups, *filter_strides, position),
        }


def _image_strides(tensor: Tensor, group_channels: int) -> tuple[int, ...]:
    image, channel, *_, position = tensor.strides
    if tensor.channels_last:
        return group_channels, Size(image), channel, position
    return Size(group_channels * channel), Size(image), Size(channel), position
