"""What the operations' PyTorch calls share. Importing this imports torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from finfarm.operations.epilogue import NEGATIVE_SLOPE, Activation, Epilogue

Tensors = Mapping[str, torch.Tensor]


def scaled_convolution(
    x: torch.Tensor,
    w: torch.Tensor,
    scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    window: Sequence[Any],
) -> torch.Tensor:
    """`window` is the other arguments of `aten::convolution`. The scale and the bias take one pass together."""
    if scale is None:
        return torch.convolution(x, w, bias, *window)
    y, channels = torch.convolution(x, w, None, *window), (-1, *[1] * (x.ndim - 2))
    if bias is None:
        return y.mul_(scale.view(channels))
    return torch.addcmul(bias.view(channels), y, scale.view(channels), out=y)


def add_and_activate(epilogue: Epilogue, value: torch.Tensor, tensors: Tensors) -> torch.Tensor:
    value = value + tensors["residual"] if epilogue.add else value
    return getattr(functional, epilogue.activation)(value) if epilogue.activation else value


_BACKWARD: dict[Activation, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    Activation.RELU: lambda dy, z: torch.ops.aten.threshold_backward(dy, z, 0),
    Activation.RELU6: lambda dy, z: torch.ops.aten.hardtanh_backward(dy, z, 0, 6),
    Activation.LEAKY_RELU: lambda dy, z: torch.ops.aten.leaky_relu_backward(dy, z, NEGATIVE_SLOPE, False),
    Activation.SILU: torch.ops.aten.silu_backward,
    Activation.GELU: torch.ops.aten.gelu_backward,
    Activation.HARDSWISH: torch.ops.aten.hardswish_backward,
}


def activation_backward(
    epilogue: Epilogue, tensors: Tensors, normalise: Callable[[], torch.Tensor]
) -> torch.Tensor:
    """dy, taken back through a norm's epilogue.

    A model keeps the activation's input from its forward pass, and a caller that has it gives it as
    "activation_input". Otherwise it is computed again, from what `normalise` returns.
    """
    if not epilogue.activation:
        return tensors["dy"]
    z = tensors.get("activation_input")
    if z is None:
        z = normalise() + tensors["residual"] if epilogue.add else normalise()
    return _BACKWARD[epilogue.activation](tensors["dy"], z)
