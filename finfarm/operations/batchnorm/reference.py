"""Batch normalisation in NumPy."""

from collections.abc import Mapping

import numpy as np

from finfarm.core.tensor import Array
from finfarm.operations.batchnorm.problem import BatchNorm, Phase


def reference(
    p: BatchNorm, inputs: Mapping[str, Array], epsilon: float, momentum: float, **slope: float
) -> dict[str, Array]:
    axes = (0, *range(2, 2 + p.dims)) if p.spatial else (0,)
    shape = [1 if axis in axes else size for axis, size in enumerate(p.x.shape)]
    given = {name: a if name in ("x", "dy", "residual") else a.reshape(shape) for name, a in inputs.items()}
    x, scale = given["x"], given["scale"]
    if p.phase is Phase.INFERENCE:
        mean, variance = given["running_mean"], given["running_var"]
    else:
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    inv_std = given.get("saved_inv_std", 1 / np.sqrt(variance + epsilon))
    normal = (x - given.get("saved_mean", mean)) * inv_std
    z = scale * normal + given.get("bias", 0) + given.get("residual", 0)
    if p.phase is Phase.BACKWARD:
        dy = given["dy"] * p.epilogue.derivative(z, **slope)
        dbias, dscale = dy.sum(axes, keepdims=True), (dy * normal).sum(axes, keepdims=True)
        dx = scale * inv_std * (dy - (dbias + normal * dscale) / p.count)
        return {"dx": dx, "dscale": dscale, "dbias": dbias, "dresidual": dy}
    outputs = {"y": p.epilogue.activate(z, **slope), "saved_mean": mean, "saved_inv_std": inv_std}
    if p.running:
        unbiased = variance * p.count / max(p.count - 1, 1)
        outputs["running_mean"] = (1 - momentum) * given["running_mean"] + momentum * mean
        outputs["running_var"] = (1 - momentum) * given["running_var"] + momentum * unbiased
    return outputs
