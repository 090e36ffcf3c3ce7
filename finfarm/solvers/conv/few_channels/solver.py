"""Direct convolution for groups with very few channels on one side."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd, hypot, prod

from finfarm.core import DType, Target
from finfarm.core.plan import Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, combinations
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.depthwise.solver import ConvDepthwise
from finfarm.solvers.conv.estimate import LATENCY, REGISTER_FILE, balanced_length, first_applicable, shortlist
from finfarm.solvers.conv.shape import source_and_target
from finfarm.solvers.conv.small_groups.solver import ConvSmallGroups
from finfarm.solvers.conv.splits import filtering_plan
from finfarm.solvers.conv.stem.solver import ConvStem
from finfarm.solvers.conv.toeplitz.solver import ConvDepthwiseToeplitz
from finfarm.solvers.conv.window import Strip, axes_3d, stride_macros

THREADS = 256
MAX_REGISTERS = 200
MAX_SPAN = 256
MAX_CONFIGURATIONS = 8
CODE_BUDGET = 1024  # multiply-adds in the loop


def _channels(problem: Conv) -> tuple[int, int]:
    """A group's source and target channels."""
    source, target = source_and_target(problem)
    return source.shape[1] // problem.groups, target.shape[1] // problem.groups


@dataclass(frozen=True)
class Configuration:
    """One configuration: its resource use and estimated time. The kernel's opening comment defines the terms."""

    problem: Conv
    target: Target
    outs: int
    strip: int
    vec: int

    @property
    def gradient(self) -> bool:
        return self.problem.direction is Direction.BACKWARD_WEIGHTS

    @cached_property
    def across(self) -> Strip:
        target_vec = (
            gcd(self.outs, 16 // self.problem.dtype.size)
            if source_and_target(self.problem)[1].channels_last
            else 1
        )
        return Strip(self.problem, self.strip, self.vec, target_vec)

    @cached_property
    def units(self) -> int:
        deep, down, _ = axes_3d(self.problem)
        return self.problem.n * deep.target * down.steps * self.across.count

    @property
    def count(self) -> int:
        return source_and_target(self.problem)[1].shape[1] // self.outs

    @property
    def filter_rows(self) -> int:
        return _channels(self.problem)[0] // self.vec * prod(self.problem.filter[:-1])

    @property
    def row_weights(self) -> int:
        return self.problem.filter[-1] * self.vec * self.outs

    @property
    def row_pitch(self) -> int:
        """An odd number of 16-byte words, which puts the lanes' rows in different banks."""
        return 4 * (ceil_div(self.row_weights, 4) | 1)

    @cached_property
    def lanes(self) -> int:
        most = 32 if self.problem.x_last else THREADS // self.units
        fitting = (
            most
            if self.gradient
            else self.target.shared_per_block // 2 // (4 * self.filter_rows * self.row_pitch)
        )
        return balanced_length(self.count, max(1, min(most, fitting)))

    @property
    def shared_bytes(self) -> int:
        if self.gradient:
            return 4 * (THREADS + 1) * self.row_weights // self.outs
        return 4 * self.filter_rows * self.lanes * self.row_pitch

    @cached_property
    def registers(self) -> int:
        window, strips = self.across.reached * self.vec, self.across.targets * self.outs
        if self.gradient:
            return self.row_weights + window + strips + 40
        return strips * axes_3d(self.problem)[1].up + 2 * window + 48

    @cached_property
    def grid(self) -> tuple[int, int]:
        """The blocks of one split of the units, and the splits."""
        chunks, iterations = ceil_div(self.count, self.lanes), ceil_div(self.units, THREADS // self.lanes)
        if not self.gradient:
            return chunks, iterations
        blocks = chunks * self.filter_rows
        return blocks, max(1, min(iterations // 4, 8 * self.target.num_cu // blocks))

    @property
    def valid(self) -> bool:
        return (
            self.across.span <= MAX_SPAN
            and self.registers <= MAX_REGISTERS
            and self.row_weights * self.strip * axes_3d(self.problem)[1].up <= CODE_BUDGET
            and self.shared_bytes <= self.target.shared_per_block
            and prod(self.grid) < 2**31
        )

    @property
    def clocks(self) -> float:
        """An estimate for ranking."""
        across, size, up = self.across, self.problem.dtype.size, axes_3d(self.problem)[1].up
        source, target = source_and_target(self.problem)

        def transfers(last: bool, elements: int, vector_pixels: int, spread: int) -> float:
            """The cache lines that a wave touches as each lane moves `elements`, `vector_pixels` at a time."""
            return (
                elements
                / vector_pixels
                * (ceil_div(32, self.lanes) if last else max(1, min(32, spread * size / 4)))
            )

        window = across.reached * self.vec, across.vector_pixels[0] * self.vec, self.strip * across.axis.down
        strips = across.targets * self.outs, across.vector_pixels[1] * across.target_vec, across.targets
        storing = transfers(target.channels_last, *strips)
        lines = transfers(source.channels_last, *window) / up + (
            storing if self.gradient else self.row_weights / 2
        )
        instructions = self.row_weights * (self.strip + 0.25) + (window[0] * (1 + 3 / window[1]) + 25) / up
        rows = (
            ceil_div(self.units, self.grid[1] * (THREADS // self.lanes))
            if self.gradient
            else self.filter_rows
        )
        ends = (
            30 * self.row_weights * (1 if self.gradient else self.filter_rows * self.lanes / THREADS)
            + 4 * storing
        )
        blocks = ceil_div(prod(self.grid), self.target.num_cu)
        resident = min(
            REGISTER_FILE // self.registers // THREADS, self.target.shared_per_cu // self.shared_bytes
        )
        busy = blocks * THREADS / 128 * (rows * hypot(instructions, 4 * lines) + ends)
        return hypot(busy, ceil_div(blocks, resident) * (rows / 2 + 2) * LATENCY)


def _configurations(problem: Conv, target: Target) -> Iterator[tuple[Params, Configuration]]:
    sources, targets = _channels(problem)
    widest = gcd(sources, 16 // problem.dtype.size) if source_and_target(problem)[0].channels_last else 1
    candidates = combinations(
        outs=[count for count in range(1, 17) if targets % count == 0],
        strip=[steps for steps in (1, 2, 4, 8, 16) if steps < 2 * axes_3d(problem)[2].steps],
        vec=[vec for vec in (1, 2, 4, 8) if vec <= widest],
    )
    for params in candidates:
        if (config := Configuration(problem, target, **params)).valid:
            yield params, config


@lru_cache(maxsize=64)
def _ranked(problem: Conv, target: Target) -> list[Params]:
    estimates = ((config.clocks, params) for params, config in _configurations(problem, target))
    return shortlist(estimates, ("outs",))[:MAX_CONFIGURATIONS]


class ConvFewChannels(ConvSolver):
    """Stems, small groups, and the depthwise filters that are large, dilated, 3D or multiplied."""

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.dtype is DType.INT8:
            return "it is for floating-point types"
        if min(_channels(problem)) > 4 and max(_channels(problem)) > 16:
            return "it is for groups with at most 4 channels on one side, or 16 on both"
        if problem.n * max(prod(problem.image), prod(problem.out)) >= 2**31:
            return "it counts a channel's pixels in 32 bits"
        if faster := first_applicable(
            problem, target, ConvDepthwise(), ConvDepthwiseToeplitz(), ConvSmallGroups(), ConvStem()
        ):
            return f"{faster} is faster"
        if not any(_configurations(problem, target)):
            return "a filter does not fit in shared memory, or its row in registers"
        return None

    def space(self, problem: Conv, target: Target) -> list[Params]:
        return _ranked(problem, target)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        config = Configuration(problem, target, **params)
        deep, down, _ = axes_3d(problem)
        defines: dict[str, int | str] = {
            **config.across.defines,
            **stride_macros(problem),
            "WEIGHT_GRADIENT": config.gradient,
            "CHANNELS_LAST": problem.x_last,
            "N": problem.n,
            "AXIS_D": deep.arguments(0),
            "SOURCE_D": deep.source,
            "TARGET_D": deep.target,
            "AXIS_H": down.arguments(down.first),
            "CORNER_H": down.first,
            "SOURCE_H": down.source,
            "TARGET_H": down.target,
            "WINDOW_ROWS": down.sources(1),
            "FILTER_TAP": problem.w.strides[-1],
            "OUTS": config.outs,
            "ROW_PITCH": config.row_pitch,
            "LANES": config.lanes,
            "PARTS": THREADS // config.lanes,
            "SPLITS": config.grid[1],
        }
        return filtering_plan(
            problem, target, "few_channels", defines, config.grid, THREADS, config.shared_bytes
        )
