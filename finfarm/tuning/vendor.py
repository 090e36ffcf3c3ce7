"""A problem as PyTorch computes it: with cuDNN, MIOpen or its own kernels. Importing this imports torch."""

from collections.abc import Mapping

import torch

from finfarm.problems import BatchNorm, Conv, Direction, DType, Phase, Problem, Role, Tensor
from finfarm.problems.batchnorm import SCALARS
from finfarm.problems.conv import output_size

Tensors = Mapping[str, torch.Tensor]

DTYPES = {
    DType.FP32: torch.float32,
    DType.FP16: torch.float16,
    DType.BF16: torch.bfloat16,
    DType.INT8: torch.int8,
    DType.INT32: torch.int32,
}


def why_not(p: Problem) -> str | None:
    if isinstance(p, BatchNorm):
        if not p.spatial:
            return "PyTorch has no per-activation batch norm"
        return (
            "PyTorch's backward pass needs saved statistics"
            if p.phase is Phase.BACKWARD and not p.saved
            else None
        )
    if p.dtype is DType.INT8:
        return "PyTorch has no int8 convolution"
    if p.out != tuple(map(output_size, p.image, p.filter, p.pad, p.stride, p.dilation)):
        return "PyTorch pads both ends alike"
    return None if p.channels_first or p.channels_last else "PyTorch does not mix layouts"


def empty(tensor: Tensor, device: str | torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.strides, dtype=DTYPES[tensor.dtype], device=device)


def compute(p: Problem, tensors: Tensors, library: bool = True) -> dict[str, torch.Tensor]:
    """New tensors for the outputs; running statistics are updated in place.

    `tensors` has the outputs too, for their shapes and layouts. Without `library`, a batch norm runs on
    PyTorch's own kernels and not on the vendor's.
    """
    found = (
        _conv(p, tensors) if isinstance(p, Conv) else _batchnorm(p, tensors, library and tensors["x"].is_cuda)
    )
    return {t.name: found[t.name] for t in p.tensors if t.role is Role.OUT}


def _conv(p: Conv, tensors: Tensors) -> Tensors:
    x, w, y = (tensors[t.name] for t in p.tensors)
    window = (p.stride, p.pad, p.dilation, False, (0,) * p.dims, p.groups)
    if p.direction is Direction.FORWARD:
        return {"y": torch.ops.aten.convolution(x, w, None, *window)}
    data = p.direction is Direction.BACKWARD_DATA
    dx, dw, _ = torch.ops.aten.convolution_backward(y, x, w, None, *window, (data, not data, False))
    return {"dx": dx, "dw": dw}


def _batchnorm(p: BatchNorm, tensors: Tensors, library: bool) -> Tensors:
    aten, rocm = torch.ops.aten, torch.version.hip is not None
    x, scale, epsilon = tensors["x"], tensors["scale"], SCALARS["epsilon"]
    if p.phase is not Phase.BACKWARD:
        forward = (
            (aten.miopen_batch_norm if rocm else aten.cudnn_batch_norm) if library else aten.native_batch_norm
        )
        running = (tensors.get("running_mean"), tensors.get("running_var"))
        found = forward(
            x, scale, tensors["bias"], *running, p.phase is Phase.TRAINING, SCALARS["momentum"], epsilon
        )
        return {"y": found[0], "saved_mean": found[1], "saved_inv_std": found[2]}
    rest = (scale, None, None, tensors["saved_mean"], tensors["saved_inv_std"])
    if not library:
        found = aten.native_batch_norm_backward(tensors["dy"], x, *rest, True, epsilon, (True, True, True))
    elif rocm:
        found = aten.miopen_batch_norm_backward(x, tensors["dy"], *rest, epsilon)
    else:
        found = aten.cudnn_batch_norm_backward(
            x, tensors["dy"], *rest, epsilon, x.new_empty(0, dtype=torch.uint8)
        )
    return {"dx": found[0], "dscale": found[1], "dbias": found[2]}
