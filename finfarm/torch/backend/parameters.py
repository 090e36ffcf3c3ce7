"""Gets weights ready for their kernels, inside the graph: folded with what follows, cast and laid out.

Nothing is cached, so the result is right however the weights are changed, even between the replays of a CUDA
graph. To make that cheap, the weights of several layers go through one kernel, shortly before they are used.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finfarm.runtime import internals
from finfarm.torch import tensors

GROUP_BYTES = (
    8 << 20
)  # of results: enough to hide a launch, and few enough to be in the cache when they are read


class Recipe(NamedTuple):
    """A layer's weight or scale, and its bias. `steps` are per-channel steps after the layer, to fold into both."""

    weight: Any
    bias: Any
    steps: Sequence[Sequence[Any]]
    dtype: torch.dtype
    last: bool


def prepare(*recipes: Sequence[Any]) -> list[Tensor | None]:
    """The weight and then the bias of each recipe. AOTAutograd traces this, and Inductor compiles it."""
    results: list[Any] = []
    copies: dict[bool, list[tuple[int, torch.dtype, bool]]] = {False: [], True: []}
    for weight, bias, steps, dtype, last in recipes:
        for tensor in _folded(weight, bias, steps) if steps else (weight, bias):
            if tensor is not None and (steps or not is_ready(tensor, dtype, last)):
                copies[tensor.requires_grad].append((len(results), dtype, last))
            results.append(tensor)
    for group in filter(None, copies.values()):  # apart, or a frozen weight would be given a gradient
        copied = _Copies.apply([form for _, *form in group], *(results[index] for index, _, _ in group))  # type: ignore[no-untyped-call]
        for (index, _, _), copy in zip(group, copied, strict=True):
            results[index] = copy
    return results


def is_ready(tensor: Tensor, dtype: torch.dtype, last: bool) -> bool:
    wanted = zip(tensor.shape, tensor.stride(), tensors.dense_strides(tensor.shape, last), strict=True)
    return tensor.dtype == dtype and all(size == 1 or stride == dense for size, stride, dense in wanted)


def _folded(
    weight: Tensor, bias: Tensor | None, steps: Sequence[Sequence[Any]]
) -> tuple[Tensor, Tensor | None]:
    """In fp32, so that each is rounded once."""
    gain: Any = None
    shift = None if bias is None else bias.float()

    def multiply(factor: Tensor | None) -> None:
        nonlocal gain, shift
        if factor is not None:
            factor = factor.float().flatten()
            gain, shift = factor if gain is None else gain * factor, None if shift is None else shift * factor

    def add(term: Tensor | None) -> None:
        nonlocal shift
        if term is not None:
            shift = term.float().flatten() if shift is None else shift + term.float().flatten()

    for kind, *operands in steps:
        if kind == "norm":
            mean, var, scale, offset, epsilon = operands
            add(-mean)
            multiply(torch.rsqrt(var.float() + epsilon))
            multiply(scale)
            add(offset)
        else:
            (multiply if kind == "mul" else add)(*operands)
    return weight if gain is None else weight.float() * gain.view(-1, *[1] * (weight.ndim - 1)), shift


def _copy_together(sources: Sequence[Tensor], forms: Sequence[Sequence[Any]]) -> tuple[Tensor, ...]:
    """Inductor makes one kernel of a foreach operator and the pointwise work that feeds it."""
    targets = [
        tensors.empty(each.shape, each, last, dtype)
        for each, (dtype, last) in zip(sources, forms, strict=True)
    ]
    return tuple(internals.FOREACH_COPY(targets, sources))


class _Copies(torch.autograd.Function):
    """Each form is a type, and whether the copy is channels-last."""

    @staticmethod
    def forward(ctx: Any, forms: Sequence[Sequence[Any]], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.forms = [(each.dtype, tensors.is_channels_last(each)) for each in sources]
        return _copy_together(sources, forms)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, *_copy_together(gradients, ctx.forms)
