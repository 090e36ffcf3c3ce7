"""What each problem computes, in NumPy and float64. Arrays have their logical shapes."""

from collections.abc import Mapping

import numpy as np

from finfarm.problems import BatchNorm, Conv, Direction, Phase, Problem, Role
from finfarm.problems.batchnorm import SCALARS
from finfarm.problems.tensor import Array


def reference(
    problem: Problem, inputs: Mapping[str, Array], settings: Mapping[str, float] = SCALARS
) -> dict[str, Array]:
    wide = {name: array.astype(np.float64) for name, array in inputs.items()}
    found = _conv(problem, wide) if isinstance(problem, Conv) else _batchnorm(problem, wide, **settings)
    return {t.name: found[t.name].reshape(t.shape) for t in problem.tensors if t.role is not Role.IN}


def _conv(p: Conv, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """One product for each filter tap, between the outputs that it reaches and the pixels that it reads."""
    x, w, y = (inputs[t.name] if t.role is Role.IN else np.zeros(t.shape) for t in p.tensors)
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
    return {p.x.name: x, p.w.name: w, p.y.name: y}


def _overlap(p: Conv, axis: int, tap: int) -> tuple[slice, slice]:
    stride, origin = p.stride[axis], tap * p.dilation[axis] - p.pad[axis]
    first = max(0, -(origin // stride))
    end = max(first, min(p.out[axis], (p.image[axis] - 1 - origin) // stride + 1))
    return slice(origin + first * stride, origin + end * stride, stride), slice(first, end)


def _batchnorm(
    p: BatchNorm, inputs: Mapping[str, Array], epsilon: float, momentum: float
) -> dict[str, Array]:
    axes = (0, *range(2, 2 + p.dims)) if p.spatial else (0,)
    shape = [1 if axis in axes else size for axis, size in enumerate(p.x.shape)]
    given = {name: a if name in ("x", "dy") else a.reshape(shape) for name, a in inputs.items()}
    x, scale = given["x"], given["scale"]
    if p.phase is Phase.INFERENCE:
        mean, variance = given["running_mean"], given["running_var"]
    else:
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    inv_std = given.get("saved_inv_std", 1 / np.sqrt(variance + epsilon))
    normal = (x - given.get("saved_mean", mean)) * inv_std
    if p.phase is Phase.BACKWARD:
        dy = given["dy"]
        dbias, dscale = dy.sum(axes, keepdims=True), (dy * normal).sum(axes, keepdims=True)
        dx = scale * inv_std * (dy - (dbias + normal * dscale) / p.count)
        return {"dx": dx, "dscale": dscale, "dbias": dbias}
    outputs = {"y": scale * normal + given["bias"], "saved_mean": mean, "saved_inv_std": inv_std}
    if p.running:
        unbiased = variance * p.count / max(p.count - 1, 1)
        outputs["running_mean"] = (1 - momentum) * given["running_mean"] + momentum * mean
        outputs["running_var"] = (1 - momentum) * given["running_var"] + momentum * unbiased
    return outputs
