"""The sizes on which a dynamic convolution kernel is most likely to go wrong."""

from dataclasses import replace

from finfarm.operations.conv.problem import Conv, output_size

# A batch, an output's depth, height and width, and whether pixels are left over behind the last stride.
_EDGES = (
    (1, (1, 1, 1), False),
    (3, (3, 5, 7), True),
    (2, (1, 8, 16), False),  # 256 pixels are whole tiles of any size
    (1, (1, 1, 257), True),
)


def resized(p: Conv, n: int, image: tuple[int, ...]) -> Conv:
    """The convolution on another batch and image, with the same padding at both ends."""
    out = tuple(_outputs(p, axis, size) for axis, size in enumerate(image))
    return replace(p, n=n, image=image, out=out)


def edge_sizes(p: Conv) -> list[Conv]:
    """Sizes of 1, odd sizes, whole tiles, and one pixel more than whole tiles."""
    return [
        resized(p, n, tuple(_inputs(p, axis, size, spare) for axis, size in enumerate(out[-p.dims :])))
        for n, out, spare in _EDGES
    ]


def _outputs(p: Conv, axis: int, size: int) -> int:
    window = (p.filter[axis], p.pad[axis], p.stride[axis], p.dilation[axis])
    return output_size(size, *window) + p.out[axis] - output_size(p.image[axis], *window)


def _inputs(p: Conv, axis: int, outputs: int, spare: bool) -> int:
    """The shortest length that gives at least this many outputs, or with `spare` the longest that gives no more."""
    stride, reach = p.stride[axis], p.dilation[axis] * (p.filter[axis] - 1) + 1 - 2 * p.pad[axis]
    return max(reach + (outputs - _outputs(p, axis, reach)) * stride + spare * (stride - 1), 1)
