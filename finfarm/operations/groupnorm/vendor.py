"""A group norm as PyTorch computes it. Importing this imports torch."""

import torch

from finfarm.operations.groupnorm.problem import EPSILON, GroupNorm
from finfarm.operations.vendor import Tensors, activation_backward, add_and_activate


def compute(p: GroupNorm, tensors: Tensors) -> Tensors:
    """PyTorch's kernels take contiguous tensors, all of one type, so the conversions are part of the call."""
    x = tensors["x"].contiguous()
    scale, bias = (tensors[name].to(x.dtype) if name in tensors else None for name in ("scale", "bias"))
    sizes = (p.n, p.c, p.pixels, p.groups)
    if not p.backward:
        y, mean, inv_std = torch.ops.aten.native_group_norm(x, scale, bias, *sizes, EPSILON)
        y = _like(tensors["x"], add_and_activate(p.epilogue, y, tensors))
        return {"y": y, "saved_mean": mean.float(), "saved_inv_std": inv_std.float()}
    dz = activation_backward(p.epilogue, tensors, lambda: normalise(p, tensors))
    saved = (tensors[name].to(x.dtype) for name in ("saved_mean", "saved_inv_std"))
    dx, dscale, dbias = torch.ops.aten.native_group_norm_backward(
        dz.contiguous(), x, *saved, scale, *sizes, (True, p.affine, p.affine)
    )
    parameters = {"dscale": dscale.float(), "dbias": dbias.float()} if p.affine else {}
    return {"dx": _like(tensors["x"], dx), "dresidual": dz, **parameters}


def normalise(p: GroupNorm, tensors: Tensors) -> torch.Tensor:
    """The norm's forward result, from the saved statistics."""
    mean, gain = (
        tensors[name].repeat_interleave(p.group_size, 1) for name in ("saved_mean", "saved_inv_std")
    )
    gain = gain * tensors.get("scale", 1)
    shift = tensors.get("bias", 0) - gain * mean
    shape = (p.n, p.c, *[1] * p.dims)
    return torch.addcmul(shift.view(shape), tensors["x"], gain.view(shape)).to(tensors["x"].dtype)


def _like(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return result if result.stride() == x.stride() else torch.empty_like(x).copy_(result)
