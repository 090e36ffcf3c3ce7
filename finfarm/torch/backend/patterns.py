"""Finds the blocks of a graph: a convolution or a norm, with the steps after it that one kernel can also do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from finfarm.operations.epilogue import NEGATIVE_SLOPE, Activation
from finfarm.torch import conv, tensors
from finfarm.torch.backend.nodes import Aliases, argument, is_like, name, value, written
from finfarm.torch.conv import Window


class Convolution(NamedTuple):
    x: Node
    w: Node
    bias: Node | None
    window: Any  # a Window; or None if it pads the ends unequally, or is known only at run time


class Norm(NamedTuple):
    x: Node
    scale: Node | None
    bias: Node | None
    epsilon: Any
    groups: Any = 0
    mean: Node | None = None
    var: Node | None = None
    momentum: Any = 0.0
    training: bool = True  # it takes its statistics from x


@dataclass
class Block:
    """activation(head's result, through `folded`, + residual). The first of `nodes` is the head's."""

    head: Convolution | Norm
    nodes: list[Node]
    folded: list[tuple[Any, ...]] = field(default_factory=list)  # per-channel steps, for `parameters.prepare`
    residual: Node | None = None
    activation: str = ""
    slope: float = 0.0

    @property
    def result(self) -> Any:
        return value(self.nodes[-1])

    @property
    def inputs(self) -> list[Node]:
        return [each for node in self.nodes for each in node.all_input_nodes if each not in self.nodes]


def find(graph: Graph) -> list[Block]:
    """In the order of their results. Later heads match first, so a sum goes to the later of its operands."""
    aliases, blocks = Aliases(graph), []
    heads = {node: head for node in graph.nodes if (head := head_of(node))}
    taken: set[Node] = set()
    for node, head in reversed(heads.items()):
        if _is_frozen(head):
            continue
        blocks.append(block := _Matcher(Block(head, [node]), aliases, taken).match())
        taken.update(block.nodes)
    blocks += [Block(head, [node]) for node, head in heads.items() if node not in taken]
    return sorted(blocks, key=lambda block: aliases.order[block.nodes[-1]])


# Heads. Each function has the signature of the call that it reads.


def _convolution(
    input: Node,
    weight: Node,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Convolution:
    w, rest = value(weight), (transposed, output_padding, groups)
    symbolic: list[Node] = []
    torch.fx.map_arg((stride, padding, dilation, rest), symbolic.append)
    if symbolic:
        return Convolution(input, weight, bias, None)
    spelled = Window.of((stride, 0 if isinstance(padding, str) else padding, dilation, *rest), w.ndim - 2)
    if padding != "same":
        return Convolution(input, weight, bias, spelled)
    same = conv.same_padding(w.shape, spelled.dilation) if all(type(n) is int for n in w.shape) else None
    return Convolution(input, weight, bias, same and spelled._replace(padding=same))


def _conv(
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Convolution:
    return _convolution(input, weight, bias, stride, padding, dilation, False, 0, groups)


def _conv_transpose(
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Convolution:
    return _convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _batch_norm(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Norm:
    return Norm(input, weight, bias, eps, 0, running_mean, running_var, momentum, training)


def _torch_batch_norm(
    input: Node, weight: Any, bias: Any, *rest: Any, cudnn_enabled: bool = True, **named: Any
) -> Norm:
    """`torch.batch_norm` takes the same arguments in another order."""
    names = ("running_mean", "running_var", "training", "momentum", "eps")
    return _batch_norm(input, weight=weight, bias=bias, **dict(zip(names, rest, strict=False)), **named)


def _group_norm(
    input: Node,
    num_groups: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enabled: bool = True,
) -> Norm:
    return Norm(input, weight, bias, eps, num_groups)


def _instance_norm(
    input: Node,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Norm | None:
    return Norm(input, weight, bias, eps, value(input).shape[1]) if running_mean is None else None


_HEADS: dict[Any, Callable[..., Convolution | Norm | None]] = {
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _conv),
    **dict.fromkeys(
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), _conv_transpose
    ),
    **dict.fromkeys((torch.convolution, torch.ops.aten.convolution.default), _convolution),
    **dict.fromkeys((functional.group_norm, torch.group_norm), _group_norm),
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    torch.batch_norm: _torch_batch_norm,
}


def head_of(node: Node) -> Convolution | Norm | None:
    if node.op != "call_function" or node.target not in _HEADS or value(node) is None:
        return None
    wrapped = (
        each for each in node.all_input_nodes if isinstance(each.meta.get("example_value"), torch.Tensor)
    )
    if any(value(each) is None for each in wrapped):
        return None
    return _HEADS[node.target](*node.args, **node.kwargs)


def _is_frozen(head: Convolution | Norm | None) -> bool:
    """Whether it is a batch norm in evaluation mode, which is only a per-channel scale and shift."""
    return isinstance(head, Norm) and not head.training


# Steps


class _Matcher:
    def __init__(self, block: Block, aliases: Aliases, taken: set[Node]) -> None:
        self._block, self._aliases, self._taken = block, aliases, taken

    def match(self) -> Block:
        block = self._block
        if isinstance(block.head, Convolution):
            if not block.head.window or block.head.window.transposed:
                return block
            while (user := self._user()) and (step := self._per_channel(user)) and self._extend(user):
                block.folded.append(step)
        if (user := self._user()) and (residual := self._residual(user)) and self._extend(user):
            block.residual = residual
        nodes, activation, slope = self._activation()
        if activation and self._can_differentiate(nodes[-1], activation, slope) and self._extend(*nodes):
            block.activation, block.slope = activation, slope
        return block

    @property
    def _end(self) -> Node:
        return self._block.nodes[-1]

    def _user(self) -> Node | None:
        return next(iter(self._end.users)) if len(self._end.users) == 1 else None

    def _extend(self, *nodes: Node) -> bool:
        """The whole block will run where its last node stands."""
        block = self._block
        fits = is_like(value(nodes[-1]), block.result) and self._taken.isdisjoint(nodes)
        if extends := fits and self._aliases.can_delay(block.inputs, self._end, nodes[-1], nodes):
            block.nodes += nodes
        return extends

    def _other_operand(self, node: Node, *names: str) -> Any:
        """Of a call such as `end + other`. If that is written in place, no one may look at it again."""
        if name(node) not in names or node.kwargs or len(node.args) != 2 or node.args.count(self._end) != 1:
            return None
        other: Any = node.args[node.args[0] is self._end]
        if value(other) is None or (written(node) is other and self._aliases.is_read_after(other, node)):
            return None
        return other

    def _per_channel(self, node: Node) -> tuple[Any, ...] | None:
        if isinstance(norm := head_of(node), Norm) and _is_frozen(norm) and norm.x is self._end:
            return "norm", norm.mean, norm.var, norm.scale, norm.bias, norm.epsilon
        y = self._block.result
        for kind in ("add", "mul"):
            if other := self._other_operand(node, kind, f"{kind}_", f"i{kind}"):
                sizes = [1] * (y.ndim - value(other).ndim) + list(value(other).shape)
                if (
                    str(sizes) == str([1, y.shape[1], *[1] * (y.ndim - 2)])
                    and value(other).device == y.device
                ):
                    return kind, other
        return None

    def _residual(self, node: Node) -> Node | None:
        other: Node | None = self._other_operand(node, "add", "add_", "iadd")
        return other if is_like(value(other), self._block.result) else None

    def _activation(self) -> tuple[list[Node], str, float]:
        """Its nodes, its name and its slope."""
        users = list(self._end.users)
        if [name(user).rstrip("_") for user in users] in (["sigmoid", "mul"], ["mul", "sigmoid"]):
            sigmoid, product = sorted(users, key=self._aliases.order.__getitem__)
            is_swish = name(sigmoid) == "sigmoid" and set(product.args) == {self._end, sigmoid}
            return [sigmoid, product], Activation.SILU.value * (is_swish and len(sigmoid.users) == 1), 0.0
        if not (node := self._user()):
            return [], "", 0.0
        called, slope = name(node).rstrip("_"), argument(node, 1, "negative_slope", NEGATIVE_SLOPE)
        if called == "hardtanh" and (argument(node, 1, "min_val"), argument(node, 2, "max_val")) == (0, 6):
            called = Activation.RELU6.value
        if called == Activation.LEAKY_RELU:
            return ([node], called, float(slope)) if isinstance(slope, int | float) else ([], "", 0.0)
        is_exact = called != Activation.GELU or argument(node, 1, "approximate", "none") == "none"
        return [node], called * (is_exact and called in list(Activation) and "out" not in node.kwargs), 0.0

    def _can_differentiate(self, node: Node, activation: str, slope: float) -> bool:
        """A norm computes its activation's input again. After a convolution, only the output is left."""
        block = self._block
        if not value(node).requires_grad:
            return True
        if isinstance(block.head, Norm) and not block.residual:
            return True
        if tensors.gradient_needs_only_output(activation, slope):
            return not self._aliases.is_written_after(node, node)
        residual = block.residual
        return isinstance(block.head, Norm) and not (
            residual and self._aliases.is_written_after(residual, self._end)
        )
