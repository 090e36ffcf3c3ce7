"""Which blocks go to finfarm's kernels, and in which layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from finfarm.operations.epilogue import NO_EPILOGUE, Activation, Epilogue
from finfarm.runtime import internals
from finfarm.torch import conv, norm, tensors, winners
from finfarm.torch.backend import fused, nodes, parameters
from finfarm.torch.backend.nodes import value
from finfarm.torch.backend.patterns import Block, Convolution, Norm
from finfarm.torch.conv import ConvCall, Window
from finfarm.torch.norm import NormCall
from finfarm.torch.winners import Choice


@dataclass(frozen=True)
class Decision:
    """`forward` is fused.py's FUSED, PLAIN or PYTORCH, or None if the whole block stays as it is."""

    block: Block
    layer: str
    last: bool
    choices: Sequence[Choice]  # the forward pass first
    forward: str | None = None
    fallback: Choice | None = None  # the plain convolution, which would do if the fused one has no kernel

    @property
    def is_symbolic(self) -> bool:
        """Whether the graph runs it on other sizes than those of `choices`."""
        return not all(isinstance(size, int) for size in self.block.result.shape)

    @property
    def left(self) -> Sequence[Choice]:
        """The passes that no operator of finfarm's will see."""
        if self.forward is None:
            return self.choices
        return self.choices[:1] if self.forward == fused.PYTORCH else []


_taken: dict[object, str] = {}  # the forward pass of each block that a graph has taken, whatever its sizes


def channels_last_ranks(blocks: Sequence[Block], force: bool) -> set[int]:
    """The ranks of the tensors to make channels-last, which tensor cores prefer.

    A lone convolution would gain less than converting its input and its output costs.
    """
    results = [value(block.nodes[0]) for block in blocks if isinstance(block.head, Convolution)]
    ranks = [y.ndim for y in results if y.element_size() == 2 or conv.uses_tf32(y.dtype, y.device)]
    return {y.ndim for y in results} if force else {rank for rank in ranks if ranks.count(rank) > 1}


def decide(block: Block, last_ranks: set[int]) -> Decision:
    head, y = block.head, value(block.nodes[0])
    last = y.ndim in last_ranks or tensors.is_channels_last(
        y if isinstance(head, Convolution) else value(head.x)
    )
    blank = Decision(block, nodes.layer(block.nodes[0]), last, [])
    decision = _convolution(blank, head) if isinstance(head, Convolution) else _norm(blank, head)

    # When shapes become symbolic, Dynamo's new graph also serves the shapes that the old one was tuned for.
    identity = (decision.layer, _epilogue(block), y.dtype, y.ndim, last, y.requires_grad)
    if decision.forward:
        _taken[identity] = decision.forward
    elif decision.is_symbolic and all(choice.problem for choice in decision.choices):
        return replace(decision, forward=_taken.get(identity))
    return decision


def _convolution(blank: Decision, head: Convolution) -> Decision:
    x, w, y = value(head.x), value(head.w), value(blank.block.nodes[0])
    window = head.window or Window.of((1, 0, 1, False, 0, 1), w.ndim - 2)
    x_shape = (1,) * (w.ndim - x.ndim) + _hints(x)
    call = ConvCall(x_shape, _hints(w), y.dtype, window, blank.last, conv.uses_tf32(y.dtype, y.device))
    if x.ndim != w.ndim or not head.window or nodes.depends_on_data(x, w):
        why = _IRREGULAR if x.ndim == w.ndim else "its input has no batch"
        return replace(blank, choices=[winners.left(call, conv.FORWARD, why)])

    gains = [each for step in blank.block.folded for each in _factors(step)]
    learns = any(value(each).requires_grad for each in (head.w, *gains) if each)
    wanted = {conv.DATA: x.requires_grad, conv.WEIGHTS: learns} if blank.block.result.requires_grad else {}
    epilogue = NO_EPILOGUE if window.transposed else _epilogue(blank.block)
    # Folding a factor into the weights is free if they are copied anyway. Otherwise the epilogue applies it,
    # unless there are gradients, whose kernels need the folded weights.
    scales = any(gains) and not wanted and parameters.is_ready(w, y.dtype, blank.last)
    epilogues = [replace(epilogue, scale=True), epilogue] if scales else [epilogue]
    forward = winners.choose(call, conv.FORWARD, y.device, *epilogues)
    plain = winners.choose(call, conv.FORWARD, y.device) if forward.epilogue and not forward.found else None
    gradients = [winners.choose(call, part, y.device) for part, want in wanted.items() if want]
    if forward:
        return replace(
            blank, choices=[forward, *gradients], forward=fused.FUSED if forward.epilogue else fused.PLAIN
        )
    if plain:
        return replace(blank, choices=[plain, *gradients], forward=fused.PLAIN, fallback=forward)
    kind = fused.PYTORCH if any(gradients) else None
    return replace(blank, choices=[forward, *gradients], forward=kind, fallback=plain)


def _norm(blank: Decision, head: Norm) -> Decision:
    """Inductor's kernels beat PyTorch's own, so a norm is finfarm's in both directions or in neither."""
    block, x = blank.block, value(head.x)
    affine, groups = bool(head.scale or head.bias), head.groups if isinstance(head.groups, int) else 1
    call = NormCall(_hints(x), x.dtype, groups, blank.last, affine, head.mean is not None)
    why = None
    if not head.training:
        why = "in evaluation mode, Inductor fuses it with its neighbours"
    elif nodes.depends_on_data(x) or not isinstance(head.groups, int):
        why = "its sizes are known only at run time"
    elif block.result.dtype != x.dtype and (block.residual or not _feeds_only_convolutions(block, x.dtype)):
        why = f"autocast gives it a result in {block.result.dtype}"
    if why:
        return replace(blank, choices=[winners.left(call, norm.FORWARD, why)])

    epilogue = _epilogue(block)
    choices = [winners.choose(call, norm.FORWARD, x.device, epilogue)]
    if block.result.requires_grad:
        in_kernel = fused.backward_takes_activation(epilogue.add, block.activation, block.slope)
        choices.append(winners.choose(call, norm.BACKWARD, x.device, epilogue if in_kernel else NO_EPILOGUE))
    if all(choices):
        return replace(blank, choices=choices, forward=fused.FUSED)
    return replace(blank, choices=[replace(each, reason=each.reason or _OTHER_PASS) for each in choices])


_IRREGULAR = "it pads the ends unequally, or its sizes are known only at run time"
_OTHER_PASS = "its other pass is not finfarm's"


def _epilogue(block: Block) -> Epilogue:
    head = block.head
    bias = isinstance(head, Convolution) and bool(head.bias or any(step[0] != "mul" for step in block.folded))
    return Epilogue(
        bias, block.residual is not None, Activation(block.activation) if block.activation else None
    )


def _factors(step: Sequence[Any]) -> Sequence[Any]:
    """The operands of a folded step that multiply the weights."""
    return {"norm": step[2:4], "mul": step[1:], "add": ()}[step[0]]


def _feeds_only_convolutions(block: Block, dtype: torch.dtype) -> bool:
    """Under autocast a group norm gives fp32. If convolutions round that straight back, the kernel may instead."""
    end = block.nodes[-1]
    return all(
        nodes.name(user).startswith("conv") and user.args[:1] == (end,) and value(user).dtype == dtype
        for user in end.users
    )


def _hints(tensor: Tensor) -> tuple[int, ...]:
    return tuple(1 if (hint := internals.size_hint(size)) is None else hint for size in tensor.shape)
