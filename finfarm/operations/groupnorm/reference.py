"""Group normalisation in NumPy."""

from collections.abc import Mapping

import numpy as np

from finfarm.core.tensor import Array
from finfarm.operations.groupnorm.problem import GroupNorm

WITHIN_GROUP, WITHIN_CHANNEL = (2, 3), (0, 3)


def reference(p: GroupNorm, inputs: Mapping[str, Array], epsilon: float, **slope: float) -> dict[str, Array]:
    """Every array is reshaped to broadcast against x as (image, group, channel of the group, pixel)."""
    shapes = dict.fromkeys(("scale", "bias"), (1, p.groups, p.group_size, 1))
    shapes |= dict.fromkeys(("saved_mean", "saved_inv_std"), (p.n, p.groups, 1, 1))
    whole = (p.n, p.groups, p.group_size, p.pixels)
    given = {name: array.reshape(shapes.get(name, whole)) for name, array in inputs.items()}
    x, scale = given["x"], given.get("scale", 1)
    if p.backward:
        mean, inv_std = given["saved_mean"], given["saved_inv_std"]
    else:
        mean = x.mean(WITHIN_GROUP, keepdims=True)
        inv_std = 1 / np.sqrt(x.var(WITHIN_GROUP, keepdims=True) + epsilon)
    normal = (x - mean) * inv_std
    z = scale * normal + given.get("bias", 0) + given.get("residual", 0)
    if not p.backward:
        return {"y": p.epilogue.activate(z, **slope), "saved_mean": mean, "saved_inv_std": inv_std}
    dz = given["dy"] * p.epilogue.derivative(z, **slope)
    dnormal = scale * dz
    offset, slope_in_x = (each.mean(WITHIN_GROUP, keepdims=True) for each in (dnormal, dnormal * normal))
    return {
        "dx": inv_std * (dnormal - offset - normal * slope_in_x),
        "dscale": (dz * normal).sum(WITHIN_CHANNEL),
        "dbias": dz.sum(WITHIN_CHANNEL),
        "dresidual": dz,
    }
