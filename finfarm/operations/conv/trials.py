"""A convolution's trials: random values within a statistical bound, and ±1, where the result is exact."""

from dataclasses import replace
from math import prod, sqrt

import numpy as np

from finfarm.core import DType, Role, Tensor
from finfarm.core.plan import Build
from finfarm.core.registry import reference
from finfarm.operations.buffers import DOUBLE, DeviceBuffers, code, confirm
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.operations.trials import Trial, Trials

FP32_UNIT = 2.0**-24
MATRIX_ALLOWANCE = {DType.FP16: 2.0**-13, DType.BF16: 2.0**-13}


def slack(p: Conv) -> float:
    """The error that honest fp32 accumulation may have, as a share of sqrt(Σ term²).

    Rounding errors in a sum of K terms add up like a random walk, to under u·sqrt(K). Matrix cores truncate
    where they should round, so 16-bit types also get a quarter of fp16's unit. Integers are exact.
    """
    if p.dtype is DType.INT8:
        return 0.0
    terms = {
        Direction.FORWARD: p.w.size // p.k,
        Direction.BACKWARD_DATA: p.w.size // p.c,
        Direction.BACKWARD_WEIGHTS: p.n * prod(p.out),
    }[p.direction]
    return FP32_UNIT * (2 + sqrt(terms)) + MATRIX_ALLOWANCE.get(p.dtype, 0.0)


class ConvTrials(Trials[Conv]):
    @property
    def builds(self) -> tuple[Build, ...]:
        return (Build.of("reference.hip", {"ELEMENT": self.problem.dtype.ctype}, "finfarm.operations.conv"),)

    @property
    def footprint(self) -> int:
        return sum(2 * t.nbytes if t.role is Role.IN else 20 * t.size for t in self.problem.tensors)

    def make(self, buffers: DeviceBuffers) -> list[Trial]:
        return _trials(buffers, self.problem)


def _trials(buffers: DeviceBuffers, p: Conv) -> list[Trial]:
    sources = [t for t in p.tensors if t.role is Role.IN]
    (result,) = (t for t in p.tensors if t.role is Role.OUT)

    spread = np.array([[0, 128 if p.dtype is DType.INT8 else 1, 0]])
    noise = {t.name: buffers.random(t, seed, spread) for seed, t in enumerate(sources, 1)}
    expected, variance = _convolve(buffers, p, noise, result)
    _confirm(buffers, p, noise, expected, position=1.0)

    signs = {t.name: buffers.allocate(t.nbytes) for t in sources}
    for seed, t in enumerate(sources, 3):
        buffers.launch("fill_signs", t.size, signs[t.name], code(t.dtype), t.size, seed)
    integers, unused = _convolve(buffers, p, signs, result)
    _confirm(buffers, p, signs, integers, position=0.4)
    buffers.release(unused)

    def exact(report: int, output: int, _: float) -> None:
        buffers.launch(
            "compare_exact", result.size, report, output, code(result.dtype), result.size, integers
        )

    return [
        Trial("random values", noise, {result.name: buffers.comparison(result, expected, variance)}),
        Trial("small integers", signs, {result.name: exact}),
    ]


def _convolve(buffers: DeviceBuffers, p: Conv, inputs: dict[str, int], result: Tensor) -> tuple[int, int]:
    def in_3d(values: tuple[int, ...], at: int, missing: int) -> tuple[int, ...]:
        return (*values[:at], *[missing] * (3 - p.dims), *values[at:])

    layouts = [n for t in p.tensors for n in (*in_3d(t.shape, 2, 1), *in_3d(t.strides, 2, 1))]
    window = (*in_3d(p.pad, 0, 0), *in_3d(p.stride, 0, 1), *in_3d(p.dilation, 0, 1))
    shape = buffers.upload(np.array([*layouts, *window, p.k // p.groups], np.int64))

    # Neighbouring threads share a sum where its terms are neighbours in memory, and there are enough of them.
    weights = p.direction is Direction.BACKWARD_WEIGHTS
    if weights:
        run = 1 if p.x_last else p.out[-1]
    else:
        run = p.c // p.groups if p.w_last and p.direction is Direction.FORWARD else 1
    lanes = 1 if buffers.device.info.target.platform == "cpu" else min(8, max(1, run // 7))
    slices = min(p.n, 1 + 4 * buffers.threads // (result.size * lanes)) if weights else 1

    expected, variance = buffers.allocate(8 * result.size, 0), buffers.allocate(4 * result.size, 0)
    operands = (shape, *inputs.values(), ord(p.direction), lanes, slices, slack(p) ** 2)
    buffers.launch("convolve", result.size * lanes * slices, expected, variance, result.size, *operands)
    return expected, variance


def _confirm(buffers: DeviceBuffers, p: Conv, inputs: dict[str, int], expected: int, position: float) -> None:
    """Cut out a problem with one output plane or filter, at `position` from 0 to 1, and solve it in NumPy."""
    group_c, group_k = p.c // p.groups, p.k // p.groups
    n, group, c, k = (round(position * (size - 1)) for size in (p.n, p.groups, group_c, group_k))
    ns = range(p.n) if p.direction is Direction.BACKWARD_WEIGHTS else range(n, n + 1)
    cs = range(group_c) if p.direction is Direction.FORWARD else range(c, c + 1)
    ks = range(group_k) if p.direction is Direction.BACKWARD_DATA else range(k, k + 1)

    def part(span: range, first: int = 0) -> slice:
        return slice(first + span.start, first + span.stop)

    images, filters = part(ns), part(ks, group * group_k)
    boxes = ((images, part(cs, group * group_c)), (filters, part(cs)), (images, filters))
    found = {
        t.name: buffers.gather(inputs[t.name], code(t.dtype), t, box)
        if t.role is Role.IN
        else buffers.gather(expected, DOUBLE, t, box)
        for t, box in zip(p.tensors, boxes, strict=True)
    }
    small = replace(p, n=len(ns), c=len(cs), k=len(ks), groups=1)
    for name, values in reference(small, {name: found[name] for name in inputs}).items():
        confirm(name, found[name], values)
