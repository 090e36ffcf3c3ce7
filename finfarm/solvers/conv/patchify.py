"""A first layer that cuts its image into patches, respelled so that the general matrix solvers read it in vectors."""

from dataclasses import replace

from finfarm.problems import Conv, Direction

MAX_CHANNELS = 7
MIN_WIDTH = 4


def is_patchify(p: Conv) -> bool:
    """Whether the filters tile each row of a 2D image of few channels exactly."""
    width = p.filter[-1]
    plain = (p.dims, p.groups, max(p.dilation), p.pad[-1], p.x_last) == (2, 1, 1, 0, p.w_last)
    tiled = (p.stride[-1], p.image[-1]) == (width, p.out[-1] * width)
    return plain and tiled and p.c <= MAX_CHANNELS and width >= MIN_WIDTH


def rows_as_channels(p: Conv) -> Conv:
    """The same work on the same bytes, with a patch's row as one pixel. Other problems are left as they are."""
    if not is_patchify(p):
        return p
    (height, _), (rows, width), (down, across), stride = p.image, p.filter, p.out, p.stride[0]
    if not p.x_last:  # the planes become a depth that one filter spans
        sizes = (p.c, height, across), (p.c, rows, 1), (1, down, across), (0, p.pad[0], 0), (p.c, stride, 1)
        return Conv(p.direction, p.dtype, p.n, width, p.k, *sizes, (1, 1, 1), 1, True, True, p.y_last)
    p = replace(p, c=p.c * width, image=(height, across), filter=(rows, 1), stride=(stride, 1))
    stacked = (stride, p.pad[0], height) == (rows, 0, down * rows)
    if stacked and p.y_last and p.direction is not Direction.BACKWARD_DATA:
        # Each row of patches is an image, which leaves no stride. Backward data needs its stride to skip taps.
        return replace(p, n=p.n * down, image=(rows, across), out=(1, across), stride=(1, 1))
    return p
