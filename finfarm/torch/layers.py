"""PyTorch's layers as an applied model has them. They add no state, so a layer can change class and back.

Compiled code runs no hooks, and so has no scopes. For every backend but finfarm's own, these layers put
`torch.ops.finfarm` into the graph instead. Outside a compiler they are PyTorch's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from finfarm.runtime import internals
from finfarm.torch import conv, operators


@internals.constant_while_tracing
def _backend_finds_layers_itself() -> bool:
    return internals.tracing_backend() == "finfarm"


def _uses_operators() -> bool:
    return torch.compiler.is_compiling() and not (
        torch.compiler.is_dynamo_compiling() and _backend_finds_layers_itself()
    )


def _convolve(layer: Any, x: Tensor) -> Any:
    """None if the layer is left to the compiler."""
    w, padding = layer.weight, layer.padding
    dtype, w_dtype = operators.autocast(x, w, x.device.type)
    if isinstance(padding, str):
        padding = conv.same_padding(w.shape, layer.dilation) if padding == "same" else (0,) * (w.ndim - 2)
    sizes = (layer.stride, padding, layer.dilation)
    if x.ndim != w.ndim or dtype != w_dtype or not all(isinstance(each, tuple) for each in sizes):
        return None
    if layer.padding_mode != "zeros":
        x = nn.functional.pad(
            x, [end for size in reversed(padding) for end in (size, size)], layer.padding_mode
        )
        sizes = (layer.stride, (0,) * len(padding), layer.dilation)
    y: Tensor = torch.ops.finfarm.convolution(
        x, w, *sizes, layer.transposed, layer.output_padding, layer.groups
    )
    return y if layer.bias is None else y + layer.bias.to(dtype).view(-1, *[1] * (w.ndim - 2))


def _normalise(layer: Any, x: Tensor, ndim: int) -> Any:
    """None if the layer is left to the compiler, which fuses one in evaluation mode into its neighbours."""
    scale, bias, running = layer.weight, layer.bias, (layer.running_mean, layer.running_var)
    if x.ndim != ndim or scale is None or bias is None or scale.dtype != torch.float32:
        return None
    if not layer.training and running[0] is not None:
        return None
    momentum = layer.momentum or 0.0
    if not (layer.training and layer.track_running_stats):
        running = (None, None)
    elif layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        if layer.momentum is None:  # all batches weigh alike
            momentum = 1 / float(layer.num_batches_tracked)
    y: Tensor
    y, _, _, *updated = torch.ops.finfarm.batch_norm(x, scale, bias, *running, momentum, layer.eps)
    for old, new in zip(running, updated, strict=True):
        if old is not None:
            old.copy_(new)
    return y


class _Conv(nn.Module):
    def forward(self, input: Tensor) -> Any:
        y = _convolve(self, input) if _uses_operators() else None
        return super().forward(input) if y is None else y


class _ConvTranspose(nn.Module):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Any:
        y = _convolve(self, input) if output_size is None and _uses_operators() else None
        return super().forward(input, output_size) if y is None else y


class _BatchNorm(nn.Module):
    def forward(self, input: Tensor) -> Any:
        y = (
            _normalise(self, input, 4 if isinstance(self, nn.BatchNorm2d) else 5)
            if _uses_operators()
            else None
        )
        return super().forward(input) if y is None else y


class Conv2d(_Conv, nn.Conv2d): ...


class Conv3d(_Conv, nn.Conv3d): ...


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d): ...


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d): ...


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d): ...


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d): ...


CONVOLUTIONS: dict[type, type] = {
    nn.Conv2d: Conv2d,
    nn.Conv3d: Conv3d,
    nn.ConvTranspose2d: ConvTranspose2d,
    nn.ConvTranspose3d: ConvTranspose3d,
}
BATCH_NORMS: dict[type, type] = {nn.BatchNorm2d: BatchNorm2d, nn.BatchNorm3d: BatchNorm3d}
