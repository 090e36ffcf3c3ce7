"""The public operators in `torch.ops.finfarm`: a convolution and a training batch norm, with their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finfarm.torch import conv, norm, tensors
from finfarm.torch.conv import WINDOW
from finfarm.torch.tensors import DTYPES, is_channels_last

_NO_ACTIVATION = ("", 0.0)


def _place(*operands: Tensor) -> tuple[bool, str, bool]:
    return is_channels_last(*operands), "", False


@torch.library.custom_op(
    "finfarm::convolution", mutates_args=(), schema=f"(Tensor x, Tensor w, {WINDOW}) -> Tensor"
)
def convolution(x: Tensor, w: Tensor, *window: Any) -> Any:
    return _convolve(x, w, *window).detach()  # autograd would forbid writing to a view


@convolution.register_fake
def _convolve(x: Tensor, w: Tensor, *window: Any) -> Tensor:
    y: Tensor = conv.fused(x, w, None, None, None, *window, *_NO_ACTIVATION, *_place(x, w))
    return y


@torch.library.custom_op(
    "finfarm::convolution_backward",
    mutates_args=(),
    schema=f"(Tensor dy, Tensor x, Tensor w, bool[] wanted, {WINDOW}) -> Tensor[]",
)
def convolution_backward(dy: Tensor, x: Tensor, w: Tensor, wanted: list[bool], *window: Any) -> Any:
    """Those of dx and dw that are wanted."""
    return _convolution_gradients(dy, x, w, wanted, *window)


@convolution_backward.register_fake
def _convolution_gradients(dy: Tensor, x: Tensor, w: Tensor, wanted: list[bool], *window: Any) -> Any:
    return conv.gradients(dy, x, w, wanted, *window, *_place(x, w))


def _save_convolution(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.window = inputs[2:]


def _differentiate_convolution(ctx: Any, dy: Tensor) -> Any:
    (x, w), wanted = ctx.saved_tensors, ctx.needs_input_grad[:2]
    found = iter(convolution_backward(dy, x, w, wanted, *ctx.window))
    return *(next(found) if needed else None for needed in wanted), *[None] * len(ctx.window)


def autocast(x: Tensor, w: Tensor, device_type: str) -> tuple[torch.dtype, torch.dtype]:
    """The types that a convolution takes these tensors in."""
    if not torch.is_autocast_enabled(device_type):
        return x.dtype, w.dtype
    cast = torch.get_autocast_dtype(device_type)
    return cast if x.dtype in DTYPES else x.dtype, cast if w.dtype in DTYPES else w.dtype


def _cast(device_type: str, x: Tensor, w: Tensor, *window: Any) -> Any:
    x_type, w_type = autocast(x, w, device_type)
    x, w = x.to(x_type), w.to(w_type)
    with torch.autocast(device_type, enabled=False):
        return convolution(x, w, *window)


convolution.register_autograd(_differentiate_convolution, setup_context=_save_convolution)
torch.library.impl("finfarm::convolution", "AutocastCPU", partial(_cast, "cpu"))
torch.library.impl("finfarm::convolution", "AutocastCUDA", partial(_cast, "cuda"))


@torch.library.custom_op("finfarm::batch_norm", mutates_args=())
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """In training: y, the mean, the inverse deviation, and new running statistics, empty if none were given.

    An operator with a gradient may not change its inputs, so the caller copies those back.
    """
    running = [None if each is None else each.clone() for each in (running_mean, running_var)]
    settings = (momentum, epsilon, 0, *_NO_ACTIVATION, *_place(x))
    y, *saved = norm.fused(x, scale, bias, *running, None, *settings)
    mean, inv_std = (each.to(scale.dtype) for each in saved)
    new_mean, new_var = (scale.new_empty(0) if each is None else each for each in running)
    return y.detach(), mean, inv_std, new_mean, new_var


@torch.library.custom_op("finfarm::batch_norm_backward", mutates_args=())
def batch_norm_backward(
    dy: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inv_std: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dscale, dbias = norm.gradients(
        dy, x, scale, None, mean, inv_std, None, 0, *_NO_ACTIVATION, *_place(x)
    )
    return dx, dscale.to(scale.dtype), dbias.to(scale.dtype)


def _like(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (
        tensors.empty(x.shape, x, is_channels_last(x)),
        scale.new_empty(scale.shape),
        scale.new_empty(scale.shape),
    )


@batch_norm.register_fake
def _(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor | None, var: Tensor | None, *_: float) -> Any:
    return *_like(x, scale), *(scale.new_empty(0 if each is None else each.shape) for each in (mean, var))


@batch_norm_backward.register_fake
def _(dy: Tensor, x: Tensor, scale: Tensor, *_: Any) -> Any:
    return _like(x, scale)


def _save_batch_norm(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:3])
    ctx.mark_non_differentiable(*output[1:])
    ctx.epsilon = inputs[-1]


def _differentiate_batch_norm(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
    return *batch_norm_backward(dy, *ctx.saved_tensors, ctx.epsilon), None, None, None, None


batch_norm.register_autograd(_differentiate_batch_norm, setup_context=_save_batch_norm)
