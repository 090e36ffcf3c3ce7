"""Properties of a convolution's shape, and its sizes as macros."""

from finfarm.core import Role, Tensor
from finfarm.operations.conv.problem import Conv, Direction


def in_3d(values: tuple[int, ...], missing: int) -> tuple[int, ...]:
    return (missing, *values)[-3:]


def is_pointwise(p: Conv) -> bool:
    """Whether each pixel of y reads only the same pixel of x."""
    return max(*p.filter, *p.stride) == 1 and not any(p.pad) and p.image == p.out


def source_and_target(p: Conv) -> tuple[Tensor, Tensor]:
    """(dy, dx) in backward data, (x, y) forward, and (x, dy) in backward weights."""
    return (p.y, p.x) if p.direction is Direction.BACKWARD_DATA else (p.x, p.y)


def inputs_and_result(p: Conv) -> tuple[Tensor, Tensor, Tensor]:
    """The two of x, w and y that are read, in that order, and the one that is written."""
    first, second, result = sorted((p.x, p.w, p.y), key=lambda tensor: tensor.role is Role.OUT)
    return first, second, result


def comma_separated(*numbers: int) -> str:
    """The value of a macro that initializes a struct or gives a template's arguments."""
    return ", ".join(map(str, numbers))


def per_axis(**sizes: tuple[tuple[int, ...], int]) -> dict[str, int]:
    """NAME_D, NAME_H and NAME_W, from each name's values and the default for a missing depth."""
    return {
        f"{name}_{axis}": n
        for name, pair in sizes.items()
        for axis, n in zip("DHW", in_3d(*pair), strict=True)
    }


def shape_macros(p: Conv) -> dict[str, int | str]:
    """A 2D problem is a 3D one of depth 1."""
    return {
        **per_axis(IMAGE=(p.image, 1), FILTER=(p.filter, 1), OUT=(p.out, 1)),
        **per_axis(PAD=(p.pad, 0), STRIDE=(p.stride, 1), DILATION=(p.dilation, 1)),
        **{direction.name: p.direction is direction for direction in Direction},
        "ELEMENT": p.dtype.ctype,
        "BATCH": p.n,
        "GROUPS": p.groups,
        "GROUP_C": p.c // p.groups,
        "GROUP_K": p.k // p.groups,
    }
