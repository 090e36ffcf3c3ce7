"""Types, layouts and activations, as PyTorch spells them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from finfarm.core import DType, RefusedError
from finfarm.operations.epilogue import Activation
from finfarm.runtime import internals

aten = torch.ops.aten
Sizes = tuple[int, ...]

DTYPES = {torch.float32: DType.FP32, torch.float16: DType.FP16, torch.bfloat16: DType.BF16}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_GRADIENTS: dict[str, Callable[..., Tensor]] = {
    Activation.RELU: lambda dy, z: aten.threshold_backward(dy, z, 0),
    Activation.RELU6: lambda dy, z: aten.hardtanh_backward(dy, z, 0, 6),
    Activation.SILU: aten.silu_backward,
    Activation.GELU: aten.gelu_backward,
    Activation.HARDSWISH: aten.hardswish_backward,
}


def problem_type(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise RefusedError(f"there are no kernels for {dtype}")
    return DTYPES[dtype]


def memory_format(ndim: int, last: bool) -> torch.memory_format:
    return _CHANNELS_LAST[ndim] if last else torch.contiguous_format


def is_channels_last(*tensors: Tensor) -> bool:
    """PyTorch's rule: a layer works channels-last if any of these is."""
    return any(internals.suggest_memory_format(each) != torch.contiguous_format for each in tensors)


def dense_strides(shape: Sequence[Any], last: bool) -> tuple[Any, ...]:
    axes = list(range(len(shape)))
    strides, stride = [1] * len(shape), 1
    for axis in reversed([0, *axes[2:], 1] if last and len(shape) > 2 else axes):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def empty(shape: Sequence[Any], like: Tensor, last: bool, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, last), dtype=dtype)


def dense(tensor: Tensor, last: bool) -> Tensor:
    """The tensor, or a copy, in the order that a kernel reads. PyTorch has no channels-last format in 1D."""
    if last and tensor.ndim == 3:
        return tensor.transpose(1, 2).contiguous().transpose(1, 2)
    return tensor.contiguous(memory_format=memory_format(tensor.ndim, last and tensor.ndim > 3))


def as_result(tensor: Tensor, last: bool) -> Tensor:
    """The tensor, or a copy, with just the strides that a kernel's output has."""
    tensor = dense(tensor, last)
    return tensor.as_strided(tensor.shape, dense_strides(tensor.shape, last))


def per_channel(vector: Tensor, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along the channels of a tensor with `ndim` axes."""
    return vector.view(-1, *[1] * (ndim - 2))


def all_but_channels(ndim: int) -> list[int]:
    return [0, *range(2, ndim)]


def finish(z: Tensor, residual: Tensor | None, activation: str, slope: float) -> Tensor:
    """The steps of an epilogue that follow the bias. `activation` is "" for none."""
    z = z if residual is None else z + residual
    if activation == Activation.LEAKY_RELU:
        return functional.leaky_relu(z, slope)
    return getattr(functional, activation)(z) if activation else z


def activation_gradient(dy: Tensor, z: Tensor, activation: str, slope: float) -> Tensor:
    """`z` is the activation's input, or its output if `gradient_needs_only_output`."""
    if activation == Activation.LEAKY_RELU:
        return torch.where(z > 0, dy, dy * slope)
    return _GRADIENTS[activation](dy, z) if activation else dy


def gradient_needs_only_output(activation: str, slope: float) -> bool:
    return activation in ("", Activation.RELU, Activation.RELU6) or (
        activation == Activation.LEAKY_RELU and slope >= 0
    )
