"""What a block becomes. AOTAutograd traces these functions, so all but finfarm's operators is Inductor's to fuse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from finfarm.torch import conv, norm, tensors
from finfarm.torch.backend import nodes
from finfarm.torch.tensors import dense, gradient_needs_only_output

FUSED, PLAIN, PYTORCH = "fused", "plain", "pytorch"
"""Whose forward convolution runs: finfarm's with the epilogue, finfarm's without, or PyTorch's."""


def convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    residual: Tensor | None,
    window: Sequence[Any],
    activation: tuple[str, float],
    place: tuple[bool, str, bool],
    forward: str,
) -> Tensor:
    """`scale` is for a fused kernel whose result needs no gradient."""
    x = dense(x.to(w.dtype), place[0])
    y: Tensor
    if forward == FUSED:
        residual = None if residual is None else dense(residual, place[0])
        y = _Convolution.apply(x, w, bias, residual, scale, window, activation, place, forward)  # type: ignore[no-untyped-call]
        return y
    y = _Convolution.apply(x, w, None, None, None, window, ("", 0.0), place, forward)  # type: ignore[no-untyped-call]
    return tensors.finish(y if bias is None else y + tensors.per_channel(bias, y.ndim), residual, *activation)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Any, residual: Any, *rest: Any) -> Any:
        scale, ctx.window, ctx.activation, ctx.place, forward = rest
        if forward == PYTORCH:
            y = torch.convolution(x, w, None, *ctx.window)
        else:
            y = conv.fused(x, w, scale, bias, residual, *ctx.window, *ctx.activation, *ctx.place)
        ctx.save_for_backward(x, w, y if ctx.activation[0] else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, w, y), (*wanted, wants_bias, wants_residual) = ctx.saved_tensors, ctx.needs_input_grad[:4]
        dz = dense(tensors.activation_gradient(dy, y, *ctx.activation), ctx.place[0])
        found = iter(conv.gradients(dz, x, w, wanted, *ctx.window, *ctx.place) if any(wanted) else ())
        dx, dw = (next(found) if want else None for want in wanted)
        dbias = dz.sum(tensors.all_but_channels(dz.ndim)).to(dz.dtype) if wants_bias else None
        return dx, dw, dbias, dz if wants_residual else None, *[None] * 5


def normalisation(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: Sequence[Tensor | None],
    settings: tuple[float, float, int],
    activation: tuple[str, float],
    place: tuple[bool, str, bool],
    recompute: bool,
) -> Tensor:
    """`settings` are the momentum, epsilon and the groups.

    With `recompute` the result is an expression in x, so the backward pass of its users need not keep it.
    """
    if not settings[2] or scale is not None or bias is not None:
        scale = x.new_ones(x.shape[1], dtype=torch.float32) if scale is None else scale
        bias = torch.zeros_like(scale) if bias is None else bias
    residual = None if residual is None else dense(residual, place[0])
    wide = [None if each is None else each.float() for each in running]
    y: Tensor = _Norm.apply(
        dense(x, place[0]), scale, bias, residual, wide, settings, activation, place, recompute
    )  # type: ignore[no-untyped-call]
    with torch.no_grad():
        for statistic, updated in zip(running, wide, strict=True):
            if statistic is not None and updated is not None and updated is not statistic:
                statistic.copy_(updated)
    return y


def backward_takes_activation(adds: bool, activation: str, slope: float) -> bool:
    """Whether a norm's backward kernel goes back through the activation, from x and any residual.

    After a residual, a ReLU is better left to Inductor. It reads the output, which the next layer keeps anyway,
    in the kernel that sums the gradients of the next block's two branches.
    """
    return bool(activation) and not (adds and gradient_needs_only_output(activation, slope))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Any, bias: Any, residual: Any, running: Any, *rest: Any) -> Any:
        settings, ctx.activation, ctx.place, recompute = rest
        y, *saved = norm.fused(x, scale, bias, *running, residual, *settings, *ctx.activation, *ctx.place)
        ctx.groups = settings[2]
        ctx.in_kernel = backward_takes_activation(residual is not None, *ctx.activation)
        extras = (bias, residual, None) if ctx.in_kernel else (None, None, y if ctx.activation[0] else None)
        ctx.save_for_backward(x, scale, *saved, *extras)
        if recompute:
            z = norm.normalised(x, scale, bias, saved[0], saved[1], ctx.groups)
            return tensors.finish(z, residual, *ctx.activation).to(y.dtype)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, scale, mean, inv_std, bias, residual, y = ctx.saved_tensors
        activation = ctx.activation if ctx.in_kernel else ("", 0.0)
        dz = dense(dy if ctx.in_kernel else tensors.activation_gradient(dy, y, *ctx.activation), ctx.place[0])
        dx, *rest = norm.gradients(
            dz, x, scale, bias, mean, inv_std, residual, ctx.groups, *activation, *ctx.place
        )
        dscale, dbias = (None, None) if scale is None else rest[:2]
        dresidual = (dz if residual is None else rest[-1]) if ctx.needs_input_grad[3] else None
        return dx, dscale, dbias, dresidual, None, None, None, None, None


def restrided(tensor: Tensor, order: list[int]) -> Tensor:
    """The tensor, or a copy, with its axes in this order in memory, the outermost first."""
    if not nodes.depends_on_data(tensor):  # such sizes cannot be compared
        strides = [tensor.stride(axis) for axis in order if tensor.shape[axis] != 1]
        if strides == sorted(strides, reverse=True):
            return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
