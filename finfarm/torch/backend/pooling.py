"""Max pooling in training, written so that Inductor's kernels read whole vectors of channels.

Inductor's own gradient clamps each index and checks each offset, which makes it load one element at a time.
"""

from functools import reduce
from itertools import product
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.nn import functional

from finfarm.torch import tensors
from finfarm.torch.backend import nodes

MAX_TAPS = 9  # each is a load in the forward kernel
MAX_STRIDE = 8  # so that the gradient's tap numbers, which count the skipped rows too, fit in int8

Pair = tuple[int, int]


def replace_max_pools(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=functional.max_pool2d):
        if nodes.value(node) is not None:
            node.target = max_pool2d


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: Any = False,
) -> Any:
    """As PyTorch's. AOTAutograd traces this, and only then is the input's layout known."""
    size, step, pad, gap = map(_pair, (kernel_size, stride or kernel_size, padding, dilation))
    is_fixed = all(isinstance(each, int) for each in (*input.shape, *size, *step, *pad))
    is_small = is_fixed and size[0] * size[1] <= MAX_TAPS and max(step) <= MAX_STRIDE
    is_plain = is_small and gap == (1, 1) and not (ceil_mode or return_indices)
    if is_plain and input.requires_grad and input.ndim == 4 and tensors.is_channels_last(input):
        return _MaxPool.apply(input, size, step, pad)  # type: ignore[no-untyped-call]
    return functional.max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def _pair(given: Any) -> Any:
    return (given[0], given[-1]) if isinstance(given, list | tuple) else (given, given)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: Pair, step: Pair, pad: Pair) -> Tensor:
        """Of equal values the first wins, and NaN beats all, as in PyTorch."""
        padded = functional.pad(x, (pad[1], pad[1], pad[0], pad[0]), value=-torch.inf)
        height, width = (length - taps + 1 for length, taps in zip(padded.shape[2:], size, strict=True))
        values = [
            padded[..., row : row + height : step[0], column : column + width : step[1]]
            for row, column in product(*map(range, size))
        ]
        y = reduce(torch.maximum, values)
        winner = torch.zeros_like(y, dtype=torch.int8)
        for tap, value in reversed(list(enumerate(values))):
            winner = torch.where((value == y) | value.isnan(), tap, winner)
        ctx.save_for_backward(winner)
        ctx.window = (x.shape[2:], size, step, pad)
        return tensors.dense(y.clone(), last=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        """The padded pixel step·i + phase is tap phase + step·back of the window i − back."""
        [winner], (image, size, step, pad) = ctx.saved_tensors, ctx.window
        phases = [(torch.arange(image[axis], device=dy.device) + pad[axis]) % step[axis] for axis in (0, 1)]

        def spread(tensor: Tensor, backs: tuple[int, ...]) -> Tensor:
            """For each pixel of x, the value of the window that is so far back. It is 0 if there is none."""
            for axis, back in enumerate(backs):
                tensor = tensor.repeat_interleave(step[axis], 2 + axis)
                before = back * step[axis] - pad[axis]
                after = image[axis] - tensor.shape[2 + axis] - before
                tensor = functional.pad(tensor, (0, 0) * (1 - axis) + (before, after))
            return tensor

        dx: Any = 0
        for backs in product(*(range(ceil(size[axis] / step[axis])) for axis in (0, 1))):
            row, column = (phases[axis] + step[axis] * backs[axis] for axis in (0, 1))
            tap = torch.where(column < size[1], row[:, None] * size[1] + column, -1).to(torch.int8)
            dx += torch.where(spread(winner, backs) == tap, spread(dy, backs), 0)
        return tensors.dense(dx, last=True), None, None, None
