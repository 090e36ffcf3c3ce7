"""Puts the blocks that finfarm takes into a graph."""

import operator
from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch.fx import Graph, Node

from finfarm.runtime import internals
from finfarm.torch.backend import fused, nodes, parameters, pooling
from finfarm.torch.backend.decisions import Decision
from finfarm.torch.backend.nodes import Aliases, name, value
from finfarm.torch.backend.parameters import Recipe
from finfarm.torch.backend.patterns import Block, Convolution

_VIEWS = {"view": "reshape", "view_as": "reshape_as"}  # each with the form that takes any strides
# Each of these gives a view or a copy, depending on its input's strides.
_MAY_COPY = {*_VIEWS, *_VIEWS.values(), "flatten", "unflatten", "ravel", "contiguous", "to"}
_SQUEEZES = {"mean", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"}
_NEED_STRIDES = {"as_strided", "as_strided_", "view_as_complex", "stride", "is_contiguous", "resize_", "set_"}


def rewrite(graph: Graph, decisions: Sequence[Decision], strict: bool) -> None:
    """`decisions` are those of the graph's blocks that are taken."""
    aliases, keep_strides = Aliases(graph), any(map(_changes_layout, decisions))
    pinned = _pinned(graph, aliases, decisions) if keep_strides else []
    prepared = _prepare_parameters(graph, aliases, decisions)
    for decision in decisions:
        _replace(graph, decision, prepared[decision.block.nodes[-1]], strict)
    if keep_strides:
        _restore_strides(graph, pinned)
    _count_batches_together(graph)
    pooling.replace_max_pools(graph)


def _replace(graph: Graph, decision: Decision, prepared: Sequence[Any], strict: bool) -> None:
    """The last node becomes the whole block, so whatever refers to it still can."""
    block, head = decision.block, decision.block.head
    *others, end = block.nodes
    weight, bias, scale = prepared
    activation, place = (block.activation, block.slope), (decision.last, decision.layer, strict)
    end.op, end.kwargs = "call_function", {}
    if isinstance(head, Convolution):
        operands = (head.x, weight, bias, scale, block.residual)
        end.target = fused.convolution
        end.args = (*operands, tuple(head.window), activation, place, decision.forward)
    else:
        running, settings = (head.mean, head.var), (head.momentum, head.epsilon, head.groups)
        end.target = fused.normalisation
        end.args = (
            head.x,
            weight,
            bias,
            block.residual,
            running,
            settings,
            activation,
            place,
            _is_gated(block),
        )
    for node in reversed(others):
        graph.erase_node(node)


def _is_gated(block: Block) -> bool:
    """Whether it learns and feeds only a squeeze-and-excitation gate, whose product would keep the result."""
    users = {name(user) for user in block.nodes[-1].users}
    return block.result.requires_grad and not block.residual and users - _SQUEEZES == {"mul"}


# Parameters


def _recipe(decision: Decision) -> Recipe:
    block, head = decision.block, decision.block.head
    if isinstance(head, Convolution):
        scaled = decision.forward == fused.FUSED and decision.choices[0].epilogue.scale
        return Recipe(head.w, head.bias, tuple(block.folded), block.result.dtype, decision.last, scaled)
    return Recipe(head.scale, head.bias, (), torch.float32, False)


def _prepare_parameters(
    graph: Graph, aliases: Aliases, decisions: Sequence[Decision]
) -> dict[Node, Sequence[Any]]:
    """What `parameters.prepare` gives for each block, by its last node."""
    prepared: dict[Node, Sequence[Any]] = {}
    groups: list[dict[Node, Recipe]] = []
    shared: dict[Node, Recipe] = {}  # the group that is being filled
    for decision in decisions:
        end, recipe = decision.block.nodes[-1], _recipe(decision)
        given = [value(each) for each in recipe[:2] if each]
        if not recipe.steps and all(parameters.is_ready(each, recipe.dtype, recipe.last) for each in given):
            prepared[end] = (recipe.weight, recipe.bias, None)
        elif not _is_known_from_start(recipe):
            groups.append({end: recipe})
        else:
            if not shared or _is_full(shared) or not aliases.can_delay((), next(iter(shared)), end, ()):
                groups.append(shared := {})
            shared[end] = recipe
    for group in groups:
        with graph.inserting_before(next(iter(group))):
            results = graph.call_function(parameters.prepare, tuple(map(tuple, group.values())))
            for index, end in enumerate(group):
                prepared[end] = [
                    graph.call_function(operator.getitem, (results, 3 * index + i)) for i in range(3)
                ]
    return prepared


def _is_known_from_start(recipe: Recipe) -> bool:
    """Whether it needs only inputs of the graph that nothing else uses, and so might change."""
    operands: list[Node] = []
    torch.fx.map_arg(tuple(recipe), operands.append)
    return all(each.op == "placeholder" and len(each.users) == 1 for each in operands)


def _is_full(group: dict[Node, Recipe]) -> bool:
    copied = (each for each in group.values() if not each.scaled)
    sizes = ((internals.size_hint(value(r.weight or r.bias).numel()) or 0) * r.dtype.itemsize for r in copied)
    return sum(sizes) >= parameters.GROUP_BYTES


def _count_batches_together(graph: Graph) -> None:
    """Each batch norm adds 1 to its `num_batches_tracked`, which would be a kernel of its own."""
    counts = [
        node
        for node in graph.nodes
        if name(node) == "add_" and node.args[1:] == (1,) and not node.kwargs and not node.users
        if (counter := node.args[0]).op == "placeholder" and len(counter.users) == 1
        if value(counter) is not None and value(counter).dtype == torch.int64 and value(counter).ndim == 0
    ]
    if len(counts) > 1:
        with graph.inserting_before(counts[-1]):
            graph.call_function(internals.FOREACH_ADD_, ([node.args[0] for node in counts], 1))
        for node in counts:
            graph.erase_node(node)


# Strides. A block's new layout spreads to all that is computed from it. Only a few calls depend on strides.


def _changes_layout(decision: Decision) -> bool:
    result = decision.block.result
    return not parameters.is_ready(result, result.dtype, decision.last)


def _pinned(graph: Graph, aliases: Aliases, decisions: Sequence[Decision]) -> list[Node]:
    """The nodes that make memory whose strides must stay as the model had them."""
    seen: set[int | None] = set()
    for node in graph.nodes:
        first = nodes.argument(node, 0, "input")
        if _needs_strides(node):
            seen.update(map(nodes.storage, node.all_input_nodes))
        elif name(node) in _MAY_COPY and _write_could_tell(aliases, first, node):
            seen.add(nodes.storage(first))
    inner = {node for decision in decisions for node in decision.block.nodes[:-1]}
    ends = {decision.block.nodes[-1] for decision in decisions}
    return [
        node
        for node in graph.nodes
        if value(node) is not None
        and value(node).ndim > 1
        and nodes.storage(node) in seen
        and node not in inner
        if node in ends or (aliases.of(node)[0] is node and node.op not in ("placeholder", "get_attr"))
    ]


def _write_could_tell(aliases: Aliases, source: Any, node: Node) -> bool:
    """Whether a later write to either would show if a view became a copy, or a copy a view."""
    if value(source) is None or value(node) is None or value(source).dtype != value(node).dtype:
        return False
    return aliases.is_written_after(source, node) or aliases.is_written_after(node, node)


def _restore_strides(graph: Graph, pinned: Sequence[Node]) -> None:
    for node in pinned:
        hints = map(internals.size_hint, value(node).stride())
        strides = [inf if hint is None else hint for hint in hints]
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        with graph.inserting_after(node):
            restored = graph.call_function(fused.restrided, (node, order))
        restored.meta = node.meta.copy()
        restored.meta.pop("unbacked_bindings", None)  # a size that depends on data is bound only once
        node.replace_all_uses_with(restored, lambda user: user is not restored)  # noqa: B023
    for node in graph.nodes:
        if node.op == "call_method" and name(node) in _VIEWS and not _needs_strides(node):
            node.target = _VIEWS[name(node)]


def _needs_strides(node: Node) -> bool:
    """A view needs them only if it cannot become a reshape, which takes no type and has other keywords."""
    if name(node) in _VIEWS:
        return bool(node.kwargs) or isinstance(node.args[-1], torch.dtype)
    return node.op == "output" or nodes.is_opaque(node) or name(node) in _NEED_STRIDES
