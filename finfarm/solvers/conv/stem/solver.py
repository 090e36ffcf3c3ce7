"""Which problems are stems, and the configurations to try."""

from collections.abc import Iterator, Sequence

from finfarm.core import DType, Target
from finfarm.core.plan import Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.equivalent import is_patchify
from finfarm.solvers.conv.estimate import shortlist
from finfarm.solvers.conv.stem.block import Block
from finfarm.solvers.conv.stem.data import DataBlock
from finfarm.solvers.conv.stem.window import ForwardBlock, WeightsBlock

MAX_CHANNELS = 7
MAX_TAPS = 32  # along one axis
MAX_CONFIGURATIONS = 12
WIDE_PATCH = 12

# The kind of block for each direction, and the parameters in which the shortlisted configurations should differ.
KINDS: dict[Direction, tuple[type[Block], tuple[str, ...]]] = {
    Direction.FORWARD: (ForwardBlock, ("waves", "tile", "features")),
    Direction.BACKWARD_DATA: (DataBlock, ("waves", "span")),
    Direction.BACKWARD_WEIGHTS: (WeightsBlock, ("waves", "term_waves", "features")),
}


def _blocks(problem: Conv, target: Target) -> Iterator[tuple[Params, Block]]:
    kind, _ = KINDS[problem.direction]
    blocks = ((params, kind(problem, target, **params)) for params in kind.choices(problem))
    return ((params, block) for params, block in blocks if block.fits)


def _too_large(p: Conv) -> bool:
    """Whether an offset within an image or the filters, or the number of a tile or a row, may pass 2³⁰."""
    height, width = (max(x + pad, y) + MAX_TAPS for x, pad, y in zip(p.image, p.pad, p.out, strict=True))
    return max(p.x.size // p.n, p.y.size // p.n, p.w.size, p.n * height * width // 16) >= 2**30


class ConvStem(ConvSolver):
    """A first layer of up to 7 input channels, on matrix cores: fragments are gathered from the image's rows.

    The filter is padded with zeros that are multiplied, so an infinity or a NaN reaches a few more pixels.
    """

    algorithm = "ImplicitGEMM"
    precedence = 2

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if reason := cores.why_not(problem, target):
            return reason
        if problem.dtype is DType.INT8:
            return "it takes fp16 and bf16"
        if problem.c > MAX_CHANNELS or problem.groups > 1:
            return f"it takes one group of up to {MAX_CHANNELS} input channels"
        if problem.dims != 2 or max(problem.dilation) > 1 or max(problem.filter) > MAX_TAPS:
            return f"it takes 2D filters up to {MAX_TAPS} wide, without dilation"
        if is_patchify(problem) and problem.filter[1] >= WIDE_PATCH:
            return "patches this wide are a plain matrix product"
        if _too_large(problem):
            return "an image or the batch is too large for 32-bit indices"
        return (
            None if any(_blocks(problem, target)) else "the filters do not fit in shared memory and registers"
        )

    def space(self, problem: Conv, target: Target) -> Sequence[Params]:
        estimates = ((block.clocks(), params) for params, block in _blocks(problem, target))
        return shortlist(estimates, KINDS[problem.direction][1])[:MAX_CONFIGURATIONS]

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        return KINDS[problem.direction][0](problem, target, **params).plan()
