"""What the nodes of one of Dynamo's graphs do. They are calls as the model wrote them, in-place ones included."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from finfarm.runtime import internals

_KNOWN_MODULES = {"torch", "torch.functional", "torch.nn.functional", "_operator", "builtins", "math"}
_WRITING_OPERATORS = {
    "setitem",
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "iand",
    "ior",
    "ixor",
}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
_CONVERSIONS = {"contiguous", "to", "type", "type_as", "float", "half", "bfloat16"}
_IN_PLACE_VIEWS = {"squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_", "detach_"}


def value(node: Any) -> Any:
    """The fake tensor of a node. None for anything else, a tensor subclass and a transform's wrapper included."""
    found = node.meta.get("example_value") if isinstance(node, Node) else None
    return found if type(found) is internals.FakeTensor else None


def storage(node: Any) -> int | None:
    """The same for all nodes whose tensors share memory."""
    tensor = value(node)
    return internals.storage_id(tensor) if tensor is not None and not tensor.is_sparse else None


def is_opaque(node: Node) -> bool:
    """Whether it may do anything, as one of `torch.ops`, a subgraph or a change of autocast or grad mode may."""
    if node.op != "call_function":
        return node.op == "call_module"
    module = getattr(node.target, "__module__", None)
    return module not in _KNOWN_MODULES and not internals.is_native_functional(node.target)


def name(node: Node) -> str:
    """Of the PyTorch function, method or Python operator that a node calls, or else ""."""
    if node.op not in ("call_function", "call_method") or is_opaque(node):
        return ""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def written(node: Node) -> Any:
    """The node of the tensor that a call changes in place, or None."""
    called, first = name(node), argument(node, 0, "input")
    if called and isinstance(out := node.kwargs.get("out"), Node):
        return out
    if not called or value(first) is None:
        return None
    module = getattr(node.target, "__module__", None)
    by_name = called.endswith("_") and not called.endswith("__") and module != "_operator"
    by_flag = module == "torch.nn.functional" and storage(node) == storage(first)  # inplace=True
    return first if by_name or by_flag or called in _WRITING_OPERATORS else None


def layer(node: Node) -> str:
    """The name of the module that made a call, as `named_modules` gives it."""
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    words = [word for word in re.findall(r"\w+", path) if word not in ("getattr", "L", "G", "_modules")]
    return ".".join(words[1:]) or getattr(kind, "__name__", node.name)


def obstacle(node: Node) -> str | None:
    """What it calls, if that rules out rewriting its graph.

    A transform cannot run the blocks' autograd functions. An in-place view changes the fake tensor of
    earlier nodes too, so their shapes are no longer known.
    """
    if internals.starts_transform(node.target):
        return "a torch.func transform or forward-mode differentiation"
    return name(node) if name(node) in _IN_PLACE_VIEWS else None


def simplify(graph: Graph) -> None:
    """Drop the calls that do nothing, and make later users of a changed tensor use the call that changed it."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    for node in list(graph.nodes):
        first: Any = argument(node, 0, "input")
        if value(node) is None or value(first) is None:
            continue
        if _does_nothing(node, first):
            node.replace_all_uses_with(first)
            graph.erase_node(node)
        elif written(node) is first and first.op != "placeholder":
            first.replace_all_uses_with(node, lambda user: order[user] > order[node])  # noqa: B023
    for node in filter(_is_needless_copy, list(graph.nodes)):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)


def _is_needless_copy(node: Node) -> bool:
    """A sum that nothing else uses, multiplied or divided by 1. Diffusion models end each block with one."""
    if name(node) not in ("mul", "truediv", "div") or node.kwargs or node.args[1:] != (1,):
        return False
    first: Any = node.args[0]
    is_own_sum = value(first) is not None and name(first) == "add" and "out" not in first.kwargs
    if not (is_own_sum and len(first.users) == 1 and is_like(value(node), value(first))):
        return False
    return bool(value(node).requires_grad == value(first).requires_grad)  # under no_grad, the copy detaches


def _does_nothing(node: Node, first: Node) -> bool:
    if name(node) in _DROPOUTS:
        return bool(argument(node, 1, "p") == 0 or argument(node, 2, "training") is False)
    return name(node) in _CONVERSIONS and value(node) is value(first)


class Aliases:
    """Which nodes of a graph share memory, and when they are used."""

    def __init__(self, graph: Graph) -> None:
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        self.nodes = list(graph.nodes)
        self._sharing: dict[int | None, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self._sharing[storage(node)].append(node)

    def of(self, node: Node) -> list[Node]:
        """The node and all that share its memory, the earliest first."""
        return self._sharing[storage(node)]

    def is_written_after(self, node: Node, moment: Node) -> bool:
        return any(
            self.order[user] > self.order[moment] and written(user) is alias
            for alias in self.of(node)
            for user in alias.users
        )

    def is_read_after(self, node: Node, moment: Node) -> bool:
        """Through a name that the memory had before `moment`, or by the graph's caller."""
        earlier = [alias for alias in self.of(node) if self.order[alias] < self.order[moment]]
        return earlier[0].op in ("placeholder", "get_attr") or any(
            self.order[user] > self.order[moment] for alias in earlier for user in alias.users
        )

    def can_delay(self, inputs: Iterable[Any], start: Node, end: Node, ignored: Iterable[Node]) -> bool:
        """Whether a call on these inputs gives the same at `end` as at `start`: nothing between touches them."""
        memory = {storage(each) for each in inputs} - {None}
        between = set(self.nodes[self.order[start] + 1 : self.order[end]]) - set(ignored)
        return not any(is_opaque(node) or memory & {*map(storage, node.all_input_nodes)} for node in between)


def depends_on_data(*tensors: Tensor) -> bool:
    """Whether one of their sizes does, as that of `x[mask]` does."""
    return any(internals.size_hint(size) is None for each in tensors for size in each.shape)


def is_like(tensor: Tensor | None, other: Tensor) -> bool:
    """Of the same type, device and shape. Symbolic sizes are compared as expressions, which adds no guard."""
    return (
        tensor is not None
        and (tensor.dtype, tensor.device) == (other.dtype, other.device)
        and str(tuple(tensor.shape)) == str(tuple(other.shape))
    )
