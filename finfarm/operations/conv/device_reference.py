"""A convolution's float64 reference on the device."""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from finfarm.core import Role, Tensor
from finfarm.core.plan import Build
from finfarm.core.registry import reference
from finfarm.operations.buffers import DOUBLE, DeviceBuffers, activation_code, code, confirm
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.operations.epilogue import NEGATIVE_SLOPE, Activation

PIXELS = 4  # as in reference.hip
SMOOTH = (Activation.SILU, Activation.GELU, Activation.HARDSWISH)  # no derivative is above 1.5


class Expected(NamedTuple):
    """Addresses of each output element's float64 value, and of the float32 square of its slack."""

    values: int
    variances: int


def result_of(p: Conv) -> Tensor:
    return next(t for t in p.tensors if t.role is Role.OUT)


def build(p: Conv) -> Build:
    return Build.of("reference.hip", {"ELEMENT": p.dtype.ctype, "TILE": _tile(p)}, "finfarm.operations.conv")


def convolve(
    buffers: DeviceBuffers, p: Conv, inputs: Mapping[str, int], slack: float, slope: float = NEGATIVE_SLOPE
) -> Expected:
    """`slack` is an element's allowed error as a share of sqrt(Σ term²)."""
    result, weights = result_of(p), p.direction is Direction.BACKWARD_WEIGHTS
    expected = Expected(*(buffers.allocate(size * result.size, 0 if weights else None) for size in (8, 4)))
    with buffers.temporary():
        (_weights if weights else _image)(buffers, p, inputs, expected, slack**2)
    if p.epilogue:
        activation = p.epilogue.activation
        operands = (
            inputs.get("scale", 0),
            inputs.get("bias", 0),
            p.k,
            p.y.strides[1],
            inputs.get("residual", 0),
        )
        steepness = 1.5 if activation in SMOOTH else max(1.0, abs(slope))
        function = (activation_code(activation), float(slope), steepness)
        buffers.launch("finish", result.size, *expected, result.size, *operands, *function, slack**2)
    return expected


def confirm_in_numpy(buffers: DeviceBuffers, p: Conv) -> None:
    """Hold the device's reference against NumPy's, on a corner of the problem."""
    groups = min(p.groups, 2)
    c, k = (groups * min(size // p.groups, 5) for size in (p.c, p.k))
    small = replace(cropped(p, 5), n=min(p.n, 2), c=c, k=k, groups=groups)
    sources, result = [t for t in small.tensors if t.role is Role.IN], result_of(small)
    with buffers.temporary():
        inputs = {t.name: buffers.random(t, seed, np.array([[0, 2]])) for seed, t in enumerate(sources, 1)}
        values = {t.name: buffers.gather(inputs[t.name], code(t.dtype), t) for t in sources}
        found = buffers.gather(convolve(buffers, small, inputs, 0.0).values, DOUBLE, result)
    confirm(result.name, found, reference(small, values)[result.name])


def cropped(p: Conv, most: int) -> Conv:
    """With at most so many outputs along each spatial axis, and the same padding at both ends where possible."""
    out = tuple(min(size, most) for size in p.out)
    axes = zip(p.image, p.out, out, p.stride, strict=True)
    return replace(
        p, out=out, image=tuple(max(size - (old - new) * step, 1) for size, old, new, step in axes)
    )


def _tile(p: Conv) -> int:
    written = {Direction.FORWARD: p.k, Direction.BACKWARD_DATA: p.c}.get(p.direction, min(p.c, p.k))
    return 4 if written // p.groups >= 3 else 1


def _image(buffers: DeviceBuffers, p: Conv, inputs: Mapping[str, int], to: Expected, weight: float) -> None:
    forward, result = p.direction is Direction.FORWARD, result_of(p)
    filters, strides = inputs["w"], p.w.strides
    if forward and p.y_last:  # neighbouring threads have neighbouring filters
        filters, strides = buffers.allocate(p.w.nbytes, None), (1, *(p.k * each for each in strides[1:]))
        buffers.launch("transpose", p.w.size, filters, inputs["w"], p.k, p.w.size // p.k)
    operands = (_shape(buffers, p, strides), inputs["x" if forward else "dy"], filters)
    buffers.launch("convolve_image", ceil(result.size / (PIXELS * _tile(p))), *to, *operands, forward, weight)


def _weights(buffers: DeviceBuffers, p: Conv, inputs: Mapping[str, int], to: Expected, weight: float) -> None:
    on_cpu = buffers.device.info.target.platform == "cpu"
    lanes = 1 if p.x_last else min(2 if on_cpu else 8, max(1, p.out[-1] // 7))
    items = lanes * ceil(p.w.size / _tile(p) ** 2)
    slices = min(p.n * prod(p.out[:-1]), 2 if on_cpu else 1 + buffers.threads // items)
    operands = (_shape(buffers, p, p.w.strides), inputs["x"], inputs["dy"])
    buffers.launch("convolve_weights", items * slices, *to, *operands, lanes, slices, weight)


def _shape(buffers: DeviceBuffers, p: Conv, filter_strides: tuple[int, ...]) -> int:
    """reference.hip's Shape."""

    def in_3d(values: tuple[int, ...], at: int, missing: int) -> tuple[int, ...]:
        return (*values[:at], *[missing] * (3 - p.dims), *values[at:])

    layouts = (p.x.shape, p.x.strides, p.w.shape, filter_strides, p.y.shape, p.y.strides)
    window = (*in_3d(p.pad, 0, 0), *in_3d(p.stride, 0, 1), *in_3d(p.dilation, 0, 1))
    sizes = [size for values in layouts for size in in_3d(values, 2, 1)]
    return buffers.upload(np.array([*sizes, *window, p.groups, p.c // p.groups, p.k // p.groups], np.int64))
