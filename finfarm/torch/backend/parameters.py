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

GROUP_BYTES = 8 << 20  # of results: enough to hide a launch, and few enough to stay in the cache


class Recipe(NamedTuple):
    """A layer's weight or scale, and its bias. `steps` are per-channel steps after the layer, to fold into both.

    With `scaled`, the kernel's epilogue applies the steps' factor, so the weight stays as it is.
    """

    weight: Any
    bias: Any
    steps: Sequence[Sequence[Any]]
    dtype: torch.dtype
    last: bool
    scaled: bool = False


def prepare(*recipes: Sequence[Any]) -> list[Tensor | None]:
    """The weight, the bias and the scale of each recipe. AOTAutograd traces this, and Inductor compiles it."""
    results: list[Any] = []
    copies: dict[bool, list[tuple[int, torch.dtype, bool]]] = {False: [], True: []}

    def add(tensor: Tensor | None, dtype: torch.dtype, last: bool, is_new: bool) -> None:
        if tensor is not None and (is_new or not is_ready(tensor, dtype, last)):
            copies[tensor.requires_grad].append((len(results), dtype, last))
        results.append(tensor)

    for weight, bias, steps, dtype, last, scaled in recipes:
        gain, shift = _folded(bias, steps) if steps else (None, bias)
        if gain is None or scaled:
            add(weight, dtype, last, False)
        else:
            add(weight.float() * gain.view(-1, *[1] * (weight.ndim - 1)), dtype, last, True)
        add(shift, dtype, last, bool(steps))
        add(gain if scaled else None, torch.float32, last, True)
    for group in filter(None, copies.values()):  # apart, or a frozen weight would be given a gradient
        copied = _Copies.apply([form for _, *form in group], *(results[index] for index, _, _ in group))  # type: ignore[no-untyped-call]
        for (index, _, _), copy in zip(group, copied, strict=True):
            results[index] = copy
    return results


def is_ready(tensor: Tensor, dtype: torch.dtype, last: bool) -> bool:
    wanted = zip(tensor.shape, tensor.stride(), tensors.dense_strides(tensor.shape, last), strict=True)
    return tensor.dtype == dtype and all(size == 1 or stride == dense for size, stride, dense in wanted)


def _folded(bias: Tensor | None, steps: Sequence[Sequence[Any]]) -> tuple[Tensor | None, Tensor | None]:
    """The factor and the term that the steps come to, each None if there is none. In fp32, to round only once."""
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
    return gain, shift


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
        ctx.set_materialize_grads(False)
        return _copy_together(sources, forms)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        """A weight that the loss does not depend on gets None. Zeros would let an optimiser decay it."""
        present = [each for each in gradients if each is not None]
        forms = [form for form, each in zip(ctx.forms, gradients, strict=True) if each is not None]
        copies = iter(_copy_together(present, forms) if present else ())
        return None, *(None if each is None else next(copies) for each in gradients)
