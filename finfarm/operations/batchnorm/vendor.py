"""A batch norm as PyTorch computes it. Importing this imports torch."""

from collections.abc import Sequence

import torch

from finfarm.operations.batchnorm.problem import SCALARS, BatchNorm, Phase
from finfarm.operations.vendor import Tensors, activation_backward, add_and_activate
from finfarm.runtime import internals

NATIVE = "Native"
BATCH_NORM = {
    NATIVE: torch.ops.aten.native_batch_norm,
    "Cudnn": torch.ops.aten.cudnn_batch_norm,
    "Miopen": torch.ops.aten.miopen_batch_norm,
}


def compute(p: BatchNorm, tensors: Tensors, library: bool = True) -> Tensors:
    """Without `library`, it runs on PyTorch's own kernels even where PyTorch would call the vendor's."""
    x, scale, epsilon = tensors["x"], tensors["scale"], SCALARS["epsilon"]
    backend = batch_norm_backend(x, scale, p.phase is not Phase.INFERENCE) if library else NATIVE
    if p.phase is Phase.BACKWARD:
        saved = (tensors["saved_mean"], tensors["saved_inv_std"])
        dz = activation_backward(p.epilogue, tensors, lambda: normalise(p, tensors))
        dx, dscale, dbias = batch_norm_backward(backend, dz, x, scale, saved, epsilon)
        return {"dx": dx, "dscale": dscale, "dbias": dbias, "dresidual": dz}
    running = (tensors.get("running_mean"), tensors.get("running_var"))
    found = BATCH_NORM[backend](
        x, scale, tensors["bias"], *running, p.phase is Phase.TRAINING, SCALARS["momentum"], epsilon
    )
    return {
        "y": add_and_activate(p.epilogue, found[0], tensors),
        "saved_mean": found[1],
        "saved_inv_std": found[2],
    }


def normalise(p: BatchNorm, tensors: Tensors) -> torch.Tensor:
    """The norm's forward result, from the saved statistics."""
    x, gain = tensors["x"], tensors["scale"] * tensors["saved_inv_std"]
    shift = tensors["bias"] - gain * tensors["saved_mean"]
    shape = (-1, *[1] * p.dims)
    return torch.addcmul(shift.view(shape), x, gain.view(shape)).to(x.dtype)


def batch_norm_backend(x: torch.Tensor, scale: torch.Tensor, training: bool) -> str:
    """What `torch.nn.functional.batch_norm` would choose: a key of BATCH_NORM."""
    if not x.is_cuda:
        return NATIVE
    return internals.batch_norm_backend(x, scale, training, SCALARS["epsilon"])


def batch_norm_backward(
    backend: str,
    dy: torch.Tensor,
    x: torch.Tensor,
    scale: torch.Tensor,
    saved: Sequence[torch.Tensor],
    epsilon: float,
) -> Sequence[torch.Tensor]:
    """dx, dscale and dbias, from the saved mean and inverse deviation."""
    aten, rest = torch.ops.aten, (scale, None, None, *saved)
    if backend == NATIVE:
        found = aten.native_batch_norm_backward(dy, x, *rest, True, epsilon, (True, True, True))
    elif backend == "Miopen":
        found = aten.miopen_batch_norm_backward(x, dy, *rest, epsilon)
    else:
        found = aten.cudnn_batch_norm_backward(x, dy, *rest, epsilon, x.new_empty(0, dtype=torch.uint8))
    return tuple(found)
