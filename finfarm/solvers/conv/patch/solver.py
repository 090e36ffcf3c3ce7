"""Which problems suit patches, and the configurations to try."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod

from finfarm.core import Role, Target
from finfarm.core.plan import Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, round_up
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.estimate import shortlist
from finfarm.solvers.conv.patch.block import Block, TargetRates
from finfarm.solvers.conv.patch.data import DataBlock
from finfarm.solvers.conv.patch.tiling import Folded, Tiling
from finfarm.solvers.conv.patch.weights import WeightsBlock
from finfarm.solvers.conv.small_groups.solver import defer_to_small_groups

MAX_FOLDED_CHANNELS = 64

_folded = lru_cache(Folded)


def _kind(problem: Conv) -> type[DataBlock | WeightsBlock]:
    return WeightsBlock if problem.direction is Direction.BACKWARD_WEIGHTS else DataBlock


def _widths_and_depths(folded: Folded) -> tuple[list[int], list[int]]:
    """The values of `features` and of `chunks`: powers of two, and others that pad less."""
    (patched, tiled), size = folded.widths, folded.problem.dtype.size
    widths = [count for count in (16, 32, 64, 128) if count < 2 * tiled or count == 16]
    depths = [count for count in (1, 2, 4, 8) if 8 * count < patched * size or count == 1]
    # A gather takes up to 32 channels at once, so a box that is gathered has at most those, or a multiple.
    if folded.sides[1].role is Role.OUT or folded.is_copied(folded.sides[1]):
        widths += [
            count for count in (48, 96) if round_up(tiled, count) < round_up(tiled, 64) and tiled > count - 16
        ]
    exact = ceil_div(patched * size, 16)
    if exact < 8 and exact not in depths and (folded.is_copied(folded.sides[0]) or exact <= 2 * size):
        depths.append(exact)
    return widths, depths


def _blocks(problem: Conv, target: Target) -> Iterator[tuple[Params, Block]]:
    folded = _folded(problem)
    (widths, depths), kind, rates = _widths_and_depths(folded), _kind(problem), TargetRates(folded, target)
    for box in folded.boxes(rates.layers):
        tiling = Tiling(folded, box)
        tile = dict(zip(("images", "depth", "height", "width"), box, strict=True))
        for features, chunks, waves in product(widths, depths, (4, 8)):
            if (block := kind(tiling, rates, features, chunks, waves)).fits:
                yield {**tile, "features": features, "chunks": chunks, "waves": waves}, block


class ConvPatchGemm(ConvSolver):
    """Filters with several taps, on matrix cores: a patch of the image stays in shared memory for all of them."""

    algorithm = "ImplicitGEMM"

    def why_not(self, problem: Conv, target: Target) -> str | None:
        tf32 = problem.direction is not Direction.BACKWARD_WEIGHTS
        if reason := cores.why_not(problem, target, tf32=tf32) or defer_to_small_groups(problem, target):
            return reason
        wide = problem.groups == 1 and min(problem.c, problem.k) >= 128 and problem.dtype.size > 1
        if wide and (problem.channels_last or problem.tf32) and target.has("wgmma"):
            return "wgmma is over twice as fast on this many channels"
        folded = _folded(problem)
        if any(span.stride > 1 and span.dilation > 1 for span in folded.spans):
            return "an axis has both a stride and a dilation"
        if all(span.filter <= span.stride for span in folded.spans):
            return "no pixel is read by two taps"
        if (
            max(problem.stride) > 1
            and problem.c // problem.groups * prod(problem.stride) > MAX_FOLDED_CHANNELS
        ):
            return "strides are folded only into a few channels"
        if problem.w.size >= 2**27:
            return "the filters are too large to pack with 32-bit indices"
        return (
            None
            if any(_blocks(problem, target))
            else "the patch or the filter does not fit in shared memory and registers"
        )

    def space(self, problem: Conv, target: Target) -> Sequence[Params]:
        estimates = ((block.clocks(), params) for params, block in _blocks(problem, target))
        return cores.with_choices(shortlist(estimates, ("features", "chunks", "waves")), target)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        tiling = Tiling(
            _folded(problem), (params["images"], params["depth"], params["height"], params["width"])
        )
        rates = TargetRates(tiling.folded, target)
        block = _kind(problem)(tiling, rates, params["features"], params["chunks"], params["waves"])
        return block.plan(cores.choice_macros(params))
