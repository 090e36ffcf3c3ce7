"""`torch.compile(model, backend="finfarm")`: Inductor, with finfarm's tuned and fused kernels.

It works on Dynamo's graph, before AOTAutograd. patterns.py finds the blocks, decisions.py looks up their
winners, and rewrite.py replaces those that have some with the functions in fused.py.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, TypeGuard

import torch
from torch.fx import Graph, GraphModule

from finfarm.runtime import internals
from finfarm.torch import conv, coverage, norm, router, winners
from finfarm.torch.backend import nodes, patterns, upsampling
from finfarm.torch.backend.decisions import Decision, channels_last_ranks, decide
from finfarm.torch.backend.options import Options
from finfarm.torch.backend.rewrite import rewrite
from finfarm.torch.coverage import Coverage, Row, Tally, ledger
from finfarm.torch.winners import Choice


class Backend:
    __name__ = "finfarm"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours, theirs = Options.split(options or {}, mode)
        settings = internals.inductor_settings(mode) | theirs
        decisions = take_blocks(
            module, ours, settings["layout_optimization"], settings["force_layout_optimization"]
        )
        if taken := [decision for decision in decisions if decision.forward]:
            # Inductor would make the convolutions that it keeps channels-last, whatever ours are.
            theirs["layout_optimization"] = settings["layout_optimization"] and all(
                each.last for each in taken
            )
            internals.share_inputs([conv.fused, conv.gradients, norm.fused, norm.gradients])
        compiled = internals.compile_with_inductor(module, inputs, mode, theirs)
        return _counted(compiled, [choice.row(each.layer) for each in decisions for choice in each.left])

    def reset(self) -> None:
        """For `torch.compiler.reset`."""
        internals.reset_cuda_graphs()


backend = Backend()


def take_blocks(
    module: GraphModule, options: Options, choose_layout: bool, force_layout: bool
) -> list[Decision]:
    """Rewrite a graph to use finfarm's kernels, after tuning those that are missing."""
    graphs = [each.graph for each in _with_checkpoints(module)]
    calls = [node for graph in graphs for node in graph.nodes]
    if obstacle := next(filter(None, map(nodes.obstacle, calls)), None):
        if any(map(patterns.head_of, calls)):
            coverage.complain(f"a graph that uses {obstacle} is left to Inductor", options.strict)
        return []
    for graph in graphs:
        nodes.simplify(graph)
        upsampling.merge(graph)
    blocks = [block for graph in graphs for block in patterns.find(graph)]
    ranks = channels_last_ranks(blocks, force_layout) if choose_layout else set()

    by_device: dict[torch.device, list[patterns.Block]] = defaultdict(list)
    for block in blocks:
        by_device[block.result.device].append(block)
    decisions = [each for place, some in by_device.items() for each in _decided(some, ranks, place, options)]
    rows = [replace(choice.row(each.layer), calls=1) for each in decisions for choice in each.choices]
    if rows and (text := coverage.complaint(Coverage(rows))):
        ledger.warned = True
        coverage.complain(text, options.strict)

    for graph in graphs:
        if taken := _taken_in_order(graph, decisions):
            rewrite(graph, taken, options.strict)
            router.routing()  # from now on, the graph's operators run winners
    for each in _with_checkpoints(module):
        each.recompile()
    return decisions


def _decided(
    blocks: Sequence[patterns.Block], ranks: set[int], place: torch.device, options: Options
) -> list[Decision]:
    """Tunes in up to three rounds.

    The first finds dynamic kernels for blocks with symbolic sizes, and the second static kernels for what is still
    missing. The third tunes the plain convolution where the fused one got no kernel.
    """
    if place.type not in ("cpu", "cuda"):
        return [decide(block, ranks) for block in blocks]
    options.serve_winners(place)
    decisions, tried = [decide(block, ranks) for block in blocks], set[str]()
    for dynamic in (True, False, False) * options.tunes:
        wanted = (_without_dynamic(each, place) if dynamic else _missing(each, tried) for each in decisions)
        if missing := [command for commands in wanted for command in commands]:
            count, sizes = len(set(missing)), " for sizes that change" * dynamic
            print(f"finfarm: tuning {count} problem{'s' * (count > 1)}{sizes}, once", file=sys.stderr)
            options.tune(missing, place, dynamic)
            tried.update(() if dynamic else missing)
            decisions = [decide(block, ranks) for block in blocks]
    return decisions


def _without_dynamic(decision: Decision, place: torch.device) -> list[str]:
    """The commands of a symbolic block's passes that have no dynamic winner."""
    if not decision.is_symbolic:
        return []
    device = winners.device_info(winners.device_name(place))
    return [
        choice.what
        for choice in decision.choices
        if choice.problem and not any(each.find_resized(choice.problem, device) for each in winners.sources)
    ]


def _missing(decision: Decision, tried: set[str]) -> list[str]:
    """The commands to tune next: one forward pass, the fused one first, and the gradients."""

    def is_missing(choice: Choice | None) -> TypeGuard[Choice]:
        """Where sizes are fixed, another size's dynamic winner is not good enough."""
        if choice is None or choice.problem is None or choice.what in tried:
            return False
        return not choice.found or (bool(choice.found[0].tuned_as) and not decision.is_symbolic)

    forward, *gradients = decision.choices
    fused_first = sorted(filter(is_missing, (forward, decision.fallback)), key=lambda each: not each.epilogue)
    return [each.what for each in (*fused_first[:1], *filter(is_missing, gradients))]


def _with_checkpoints(module: GraphModule) -> Iterator[GraphModule]:
    """The module, and the subgraphs that it runs under activation checkpointing."""
    yield module
    for node in module.graph.nodes:
        if internals.is_checkpoint(node.target):
            yield from _with_checkpoints(getattr(module, node.args[0].target))


def _taken_in_order(graph: Graph, decisions: Sequence[Decision]) -> list[Decision]:
    by_end = {each.block.nodes[-1]: each for each in decisions if each.forward}
    return [by_end[node] for node in graph.nodes if node in by_end]


def _counted(compiled: Callable[..., Any], rows: Sequence[Row]) -> Callable[..., Any]:
    """The report counts what is left to Inductor by the runs of its graph."""
    if not rows:
        return compiled
    runs = 0

    def take() -> int:
        nonlocal runs
        taken, runs = runs, 0
        return taken

    @wraps(compiled)
    def run(*inputs: Any) -> Any:
        nonlocal runs
        runs += 1
        return compiled(*inputs)

    ledger.graphs.append(Tally(rows, take))
    return run
