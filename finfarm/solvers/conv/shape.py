"""A convolution's sizes as macros, for kernels that are specialised on the shape."""

from finfarm.problems import Conv, Direction


def in_3d(values: tuple[int, ...], missing: int) -> tuple[int, ...]:
    return (missing, *values)[-3:]


def is_pointwise(p: Conv) -> bool:
    """Whether each pixel of y takes just the same pixel of x."""
    return max(*p.filter, *p.stride) == 1 and not any(p.pad) and p.image == p.out


def shape_macros(p: Conv) -> dict[str, int | str]:
    """A 2D problem is a 3D one of depth 1."""
    axes = {
        "IMAGE": in_3d(p.image, 1),
        "FILTER": in_3d(p.filter, 1),
        "OUT": in_3d(p.out, 1),
        "PAD": in_3d(p.pad, 0),
        "STRIDE": in_3d(p.stride, 1),
        "DILATION": in_3d(p.dilation, 1),
    }
    return {
        **{
            f"{name}_{axis}": size
            for name, sizes in axes.items()
            for axis, size in zip("DHW", sizes, strict=True)
        },
        **{direction.name: p.direction is direction for direction in Direction},
        "ELEMENT": p.dtype.ctype,
        "BATCH": p.n,
        "GROUPS": p.groups,
        "GROUP_C": p.c // p.groups,
        "GROUP_K": p.k // p.groups,
    }
