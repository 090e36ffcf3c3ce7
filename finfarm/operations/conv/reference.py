"""Convolution in NumPy."""

from collections.abc import Mapping

import numpy as np

from finfarm.core import Role
from finfarm.core.tensor import Array
from finfarm.operations.conv.problem import Conv, Direction


def reference(p: Conv, inputs: Mapping[str, Array], **slope: float) -> dict[str, Array]:
    """One product for each filter tap, between the outputs that it reaches and the pixels that it reads."""
    x, w, y = (inputs[t.name] if t.role is Role.IN else np.zeros(t.shape) for t in (p.x, p.w, p.y))
    x = x.reshape(p.n, p.groups, -1, *p.image)
    w = w.reshape(p.groups, p.k // p.groups, -1, *p.filter)
    y = y.reshape(p.n, p.groups, -1, *p.out)
    s = "dhw"[-p.dims :]
    for tap in np.ndindex(p.filter):
        pixels, outputs = zip(*(_overlap(p, axis, f) for axis, f in enumerate(tap)), strict=True)
        xs, ws, ys = x[..., *pixels], w[..., *tap], y[..., *outputs]
        match p.direction:
            case Direction.FORWARD:
                ys += np.einsum(f"ngc{s},gkc->ngk{s}", xs, ws)
            case Direction.BACKWARD_DATA:
                xs += np.einsum(f"ngk{s},gkc->ngc{s}", ys, ws)
            case Direction.BACKWARD_WEIGHTS:
                ws += np.einsum(f"ngk{s},ngc{s}->gkc", ys, xs)
    if p.epilogue:
        channels = (-1, *[1] * p.dims)
        scale, bias = (
            np.reshape(inputs.get("scale", 1), channels),
            np.reshape(inputs.get("bias", 0), channels),
        )
        y = p.epilogue.activate(y.reshape(p.y.shape) * scale + bias + inputs.get("residual", 0), **slope)
    return {p.x.name: x, p.w.name: w, p.y.name: y}


def _overlap(p: Conv, axis: int, tap: int) -> tuple[slice, slice]:
    stride, origin = p.stride[axis], tap * p.dilation[axis] - p.pad[axis]
    first = max(0, -(origin // stride))
    end = max(first, min(p.out[axis], (p.image[axis] - 1 - origin) // stride + 1))
    return slice(origin + first * stride, origin + end * stride, stride), slice(first, end)
