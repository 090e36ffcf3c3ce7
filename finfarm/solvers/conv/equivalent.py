"""Rewrites a convolution as an equivalent one on the same memory, which GEMM kernels can read in wider vectors."""

from dataclasses import replace
from math import prod

from finfarm.operations.conv.problem import Conv, Direction

MAX_CHANNELS = 7
MIN_WIDTH = 4


def is_patchify(p: Conv) -> bool:
    """Whether the filters tile each row of a 2D image of few channels exactly."""
    width = p.filter[-1]
    plain = (p.dims, p.groups, max(p.dilation), p.pad[-1], p.x_last) == (2, 1, 1, 0, p.w_last)
    tiled = (p.stride[-1], p.image[-1]) == (width, p.out[-1] * width)
    return plain and tiled and p.c <= MAX_CHANNELS and width >= MIN_WIDTH


def rows_as_channels(p: Conv) -> Conv:
    """If the filters tile the image, treat each row of a patch as one pixel. Other problems are unchanged."""
    if not is_patchify(p):
        return p
    (height, _), (rows, width), (down, across), stride = p.image, p.filter, p.out, p.stride[0]
    if not p.x_last:  # the channel planes become a depth axis that the filter covers
        sizes = (p.c, height, across), (p.c, rows, 1), (1, down, across), (0, p.pad[0], 0), (p.c, stride, 1)
        layouts = True, True, p.y_last
        return Conv(p.direction, p.dtype, p.n, width, p.k, *sizes, (1, 1, 1), 1, *layouts, p.epilogue, p.tf32)
    p = replace(p, c=p.c * width, image=(height, across), filter=(rows, 1), stride=(stride, 1))
    stacked = (stride, p.pad[0], height) == (rows, 0, down * rows)
    if stacked and p.y_last and p.direction is not Direction.BACKWARD_DATA:
        # Treating each row of patches as an image removes the stride. Backward data keeps it, to skip taps.
        return replace(p, n=p.n * down, image=(rows, across), out=(1, across), stride=(1, 1))
    return p


def as_equivalent_conv(p: Conv) -> Conv:
    """Apply `rows_as_channels`, and turn a filter that covers the whole image into a 1×1 convolution."""
    p = rows_as_channels(p)
    ones = (1,) * p.dims
    covers = (p.filter, p.out, p.dilation) == (p.image, ones, ones) and not any(p.pad)
    if covers and p.x_last == p.w_last and (p.groups == 1 or not p.x_last):
        return replace(p, c=p.c * prod(p.image), image=ones, filter=ones, stride=ones)
    return p
