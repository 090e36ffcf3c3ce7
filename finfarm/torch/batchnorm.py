"""Batch norm: its passes, each on a winner or on PyTorch's kernel, and the operators over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from finfarm.operations.batchnorm import vendor
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.runtime import native
from finfarm.torch import winners
from finfarm.torch.winners import DTYPES, ROUTES, Pass, Table, Terms, declined, layout, must_repeat, outline


@dataclass(frozen=True)
class Route:
    """The passes of one layer on one shape of input. y and dx are dense, in `layout`."""

    layout: torch.memory_format
    training: Pass = declined
    gradients: Pass = declined
    inference: Pass = declined

    @cached_property
    def eager(self) -> Callable[..., Tensor] | None:
        """From `forward`'s arguments to y with its gradient: in C++ where that can be. None if nothing is tuned."""
        if self.training is self.gradients is declined:
            return None
        passes = winners.launchers(self.training, self.gradients)
        apply: Callable[..., Tensor] = partial(_Eager.apply, self)
        if passes and all(passes):
            apply = native.module().BatchNorm(*passes).apply
        return apply

    def forward(
        self, x: Tensor, scale: Tensor, bias: Tensor, mean: Any, var: Any, momentum: float, epsilon: float
    ) -> Sequence[Tensor]:
        """y, the mean and the inverse deviation. `mean` and `var` are running statistics to update, or None."""
        kept = {} if mean is None else {"running_mean": mean, "running_var": var}
        if found := self.training(x=x, scale=scale, bias=bias, momentum=momentum, epsilon=epsilon, **kept):
            return found["y"], found["saved_mean"], found["saved_inv_std"]
        normalise = vendor.BATCH_NORM[vendor.batch_norm_backend(x, scale, True)]
        y, *saved = normalise(self._dense(x), scale, bias, mean, var, True, momentum, epsilon)[:3]
        return self._dense(y), *saved

    def backward(
        self, dy: Tensor, x: Tensor, scale: Tensor, saved: Sequence[Tensor], epsilon: float
    ) -> Sequence[Tensor]:
        if found := self.gradients(x=x, dy=dy, scale=scale, saved_mean=saved[0], saved_inv_std=saved[1]):
            return found["dx"], found["dscale"], found["dbias"]
        backend = vendor.batch_norm_backend(x, scale, True)
        dx, *rest = vendor.batch_norm_backward(
            backend, self._dense(dy), self._dense(x), scale, saved, epsilon
        )
        return self._dense(dx), *rest

    def _dense(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=self.layout)


def route(x: Tensor, scale: Tensor, running: bool) -> Route:
    return _route(winners.table, x.shape, x.stride(), x.dtype, scale.dtype, x.device, running, must_repeat())


@lru_cache(ROUTES)
def _route(
    table: Table,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    scale_dtype: torch.dtype,
    device: torch.device,
    running: bool,
    repeat: bool,
) -> Route:
    find = partial(table.find, place=device, terms=Terms(repeat))
    order = layout(outline(shape, strides))
    if dtype not in DTYPES or scale_dtype != torch.float32 or len(shape) not in (4, 5) or not shape.numel():
        return Route(order)
    n, c, *image = shape
    p = BatchNorm(Phase.INFERENCE, DTYPES[dtype], n, c, tuple(image), True, order != torch.contiguous_format)
    if p.count == 1:  # PyTorch refuses to train on one value a channel
        return Route(order, inference=find(p))
    training = replace(p, phase=Phase.TRAINING, saved=True, running=running)
    return Route(order, find(training), find(replace(p, phase=Phase.BACKWARD, saved=True)), find(p))


class _Eager(torch.autograd.Function):
    """The operator without the dispatcher. It updates the running statistics in place."""

    @staticmethod
    def forward(ctx: Any, route: Route, x: Tensor, scale: Tensor, *rest: Any) -> Tensor:
        y, mean, inv_std = route.forward(x, scale, *rest)
        ctx.route, ctx.epsilon = route, rest[-1]
        ctx.save_for_backward(x, scale, mean, inv_std)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, scale, *saved = ctx.saved_tensors
        if winners.needs_pytorch(dy):
            found = vendor.batch_norm_backward(vendor.NATIVE, dy, x, scale, saved, ctx.epsilon)
        else:
            found = ctx.route.backward(dy, x, scale, saved, ctx.epsilon)
        return None, *found, None, None, None, None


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
    y, mean, inv_std = route(x, scale, running_mean is not None).forward(
        x, scale, bias, running[0], running[1], momentum, epsilon
    )
    new_mean, new_var = (scale.new_empty(0) if each is None else each for each in running)
    return y, mean, inv_std, new_mean, new_var


@torch.library.custom_op("finfarm::batch_norm_backward", mutates_args=())
def batch_norm_backward(
    dy: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inv_std: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dscale, dbias = route(x, scale, False).backward(dy, x, scale, (mean, inv_std), epsilon)
    return dx, dscale, dbias


def _like(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (
        torch.empty_like(x, memory_format=layout(x)),
        scale.new_empty(scale.shape),
        scale.new_empty(scale.shape),
    )


@batch_norm.register_fake
def _(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor | None, var: Tensor | None, *_: float) -> Any:
    return *_like(x, scale), *(scale.new_empty(0 if each is None else each.shape) for each in (mean, var))


@batch_norm_backward.register_fake
def _(dy: Tensor, x: Tensor, scale: Tensor, *_: Any) -> Any:
    return _like(x, scale)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:3])
    ctx.mark_non_differentiable(*output[1:])
    ctx.epsilon = inputs[-1]


def _differentiate(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
    return *batch_norm_backward(dy, *ctx.saved_tensors, ctx.epsilon), None, None, None, None


batch_norm.register_autograd(_differentiate, setup_context=_save)
