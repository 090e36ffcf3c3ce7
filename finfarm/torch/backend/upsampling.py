"""Turns nearest-neighbour upsampling and the convolution after it into one transposed convolution.

Taps that read copies of one pixel are added up beforehand. Upsampling by 2 before a 3×3 filter gives a 4×4 filter
with a stride of 2, which takes 4 products for each output in place of 9, and the large image is never stored.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from finfarm.torch import tensors
from finfarm.torch.backend import patterns
from finfarm.torch.backend.nodes import Aliases, argument, value
from finfarm.torch.backend.patterns import Convolution

MIN_PIXELS = 1024  # with fewer, making the larger filters takes longer than the products that it saves

# By the number of spatial axes. Autocast on the CPU would pass over `torch.convolution`.
_TRANSPOSED = {1: torch.conv_transpose1d, 2: torch.conv_transpose2d, 3: torch.conv_transpose3d}


def merge(graph: Graph) -> None:
    for upsampling in graph.find_nodes(op="call_function", target=functional.interpolate):
        x, node = argument(upsampling, 0, "input"), next(iter(upsampling.users), upsampling)
        conv, factors = patterns.head_of(node), _factors(upsampling)
        if not (factors and isinstance(conv, Convolution) and _is_plain(conv) and conv.x is upsampling):
            continue
        if len(upsampling.users) > 1 or not Aliases(graph).can_delay([x], upsampling, node, ()):
            continue
        with graph.inserting_before(node):
            w = graph.call_function(merged_filters, (conv.w, factors))
        with value(conv.w).fake_mode, torch.enable_grad():
            w.meta["example_value"] = merged_filters(value(conv.w), factors)
        padding = [
            taps - 1 - pad for taps, pad in zip(value(conv.w).shape[2:], conv.window.padding, strict=True)
        ]
        node.target, node.kwargs = _TRANSPOSED[len(factors)], {}
        node.args = (x, w, conv.bias, factors, padding)
        graph.erase_node(upsampling)


def merged_filters(w: Tensor, factors: Sequence[int]) -> Tensor:
    """In fp32, so that each sum is rounded once."""
    merged: Any = w.float().transpose(0, 1).flip(list(range(2, w.ndim)))
    for axis, factor in enumerate(reversed(factors)):
        shifts = ((0, 0) * axis + (shift, factor - 1 - shift) for shift in range(factor))
        merged = sum(functional.pad(merged, ends) for ends in shifts)
    return tensors.dense(merged.to(w.dtype), tensors.is_channels_last(w))


def _factors(upsampling: Node) -> list[int] | None:
    """How often it repeats each pixel along each axis, if that is all that it does."""
    x, y = value(argument(upsampling, 0, "input")), value(upsampling)
    if x is None or argument(upsampling, 3, "mode", "nearest") not in ("nearest", "nearest-exact"):
        return None
    if (
        not all(isinstance(size, int) for size in (*x.shape, *y.shape))
        or prod(x.shape) < MIN_PIXELS * x.shape[1]
    ):
        return None
    given = argument(upsampling, 2, "scale_factor") or []
    ratios = [large / small for large, small in zip(y.shape[2:], x.shape[2:], strict=True)]
    are_whole = all(
        isinstance(each, int | float) and each == int(each)
        for each in (*ratios, *(given if isinstance(given, Sequence) else [given]))
    )
    keeps_layout = tensors.is_channels_last(x) == tensors.is_channels_last(y)
    return [int(each) for each in ratios] if are_whole and keeps_layout and max(ratios) > 1 else None


def _is_plain(conv: Convolution) -> bool:
    """Dense, of stride 1, with several taps, and padded by less than its filter."""
    w, window = value(conv.w), conv.window
    if not window or window.transposed or {*window.stride, *window.dilation, window.groups} != {1}:
        return False
    is_fixed = all(isinstance(size, int) for size in w.shape)
    if w.dtype not in tensors.DTYPES or w.ndim != value(conv.x).ndim or not is_fixed:
        return False
    return prod(w.shape[2:]) > 1 and all(
        pad < taps for pad, taps in zip(window.padding, w.shape[2:], strict=True)
    )
