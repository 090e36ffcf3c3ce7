"""Channels-last 1×1 layers with few channels, which are bound by memory bandwidth."""

from collections.abc import Iterator
from math import hypot, prod

from finfarm.core import DType, Target
from finfarm.core.plan import Buffer, Launch, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, combinations, kernel_build, round_up
from finfarm.solvers.buffer_loads import buffer_loads
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.estimate import BYTES_PER_CLOCK, LATENCY, balanced_length, shortlist
from finfarm.solvers.conv.shape import is_pointwise, source_and_target

WORD, LINE = 8, 64  # elements in 16 bytes, and in a line of the cache
MAX_WEIGHTS = 128 * 128  # with more, the products take longer than memory does
MAX_FRAGMENTS = 4  # of features, that a wave sums at once


class Configuration:
    """One configuration: its resource use, estimated time and plan. The kernel's opening comment has the terms."""

    def __init__(self, problem: Conv, target: Target, rows: int, waves: int, stages: int) -> None:
        self.problem, self.target, self.rows, self.waves, self.stages = problem, target, rows, waves, stages
        self.backward = problem.direction is Direction.BACKWARD_DATA
        self.terms, self.features = (side.shape[1] for side in source_and_target(problem))
        self.fragments = balanced_length(ceil_div(self.features, 16), MAX_FRAGMENTS)
        self.depth = depth = round_up(self.terms, cores.fragment_bytes(target) // 2)
        self.columns = columns = round_up(self.features, 16 * self.fragments)
        weights = depth * (columns + WORD) if self.backward else columns * (depth + WORD)
        self.shared_stages = stages if target.has("async_copy") else 1
        outputs = (self.shared_stages if problem.epilogue.add else 1) * (columns + WORD)
        self.shared_bytes = 2 * (weights + waves * rows * (self.shared_stages * (depth + WORD) + outputs))
        operands = 2 * (rows // 16 + self.fragments) * cores.fragment_words(target)
        loaded = rows * (depth + columns * problem.epilogue.add) // WORD
        prefetched = 0 if target.has("async_copy") else 6 * ceil_div(loaded, target.wave)
        registers = 64 + rows * 16 * self.fragments // target.wave + operands + prefetched
        self.fits = self.shared_bytes <= target.shared_per_block and registers <= cores.MAX_REGISTERS
        self.resident = cores.resident_blocks(target, waves * target.wave, registers, self.shared_bytes)
        self.pixels = problem.n * prod(problem.out)
        self.rounds = ceil_div(self.pixels, rows * waves)  # in each, every wave of a block takes a tile
        self.blocks = min(self.rounds, self.resident * target.num_cu)

    def clocks(self) -> float:
        """An estimate for ranking, from the bandwidth of memory and of shared memory, and one wave's latency."""
        rows, units, iterations = self.rows, self.target.num_cu, ceil_div(self.rounds, self.blocks)
        moved = 2 * rows * (self.depth + self.columns)
        operands = 2 * self.depth * self.columns * (1 + rows / (16 * self.fragments))
        shared = ceil_div(self.rounds, units) * self.waves * (2 * moved + operands) / cores.SHARED_RATE
        work = moved / 16 + operands / 32 + rows * self.depth * self.columns / 256
        latency = LATENCY + iterations * hypot(work, LATENCY / (self.stages - 1))
        weights = ceil_div(self.blocks, units) * self.problem.w.nbytes / cores.L2_RATE
        total = weights + cores.overlapped(self.problem.traffic / (BYTES_PER_CLOCK * units), shared, latency)
        return total * cores.lone_wave_slowdown(self.target, self.resident * self.waves)

    def plan(self) -> Plan:
        macros: dict[str, int | str] = {
            **epilogue_macros(self.problem),
            **cores.subnormal_macros(self.problem, self.target),
            "ELEMENT": self.problem.dtype.ctype,
            "BACKWARD_DATA": self.backward,
            "PIXELS": self.pixels,
            "TERMS": self.terms,
            "FEATURES": self.features,
            "ROWS": self.rows,
            "FRAGMENTS": self.fragments,
            "WAVES": self.waves,
            "STAGES": self.stages,
            "SHARED_STAGES": self.shared_stages,
            "BUFFER_LOADS": buffer_loads(self.target),  # each tile is a buffer of its own
            "BLOCKS": self.blocks,
            "BLOCKS_PER_CU": cores.min_blocks_per_cu(self.target, self.resident),
            "SHARED_BYTES": self.shared_bytes,
        }
        source, result = source_and_target(self.problem)
        build = kernel_build("conv/thin/kernel.hip", macros)
        args = (Buffer(source.name), Buffer("w"), Buffer(result.name), *epilogue_arguments(self.problem))
        grid, threads = (self.blocks, 1, 1), self.waves * self.target.wave
        launch = Launch(
            build, "finfarm_conv_thin_pointwise", grid, threads, args, self.shared_bytes, early=True
        )
        return Plan((launch,))


def _configurations(problem: Conv, target: Target) -> Iterator[tuple[Params, Configuration]]:
    stages = (2, 3) if target.has("async_copy") else (2,)
    for params in combinations(rows=(16, 32), waves=(4, 8), stages=stages):
        if (configuration := Configuration(problem, target, **params)).fits:
            yield params, configuration


class ConvThinPointwise(ConvSolver):
    """Channels-last 1×1 layers with few channels, forward and backward data: the weights stay in shared memory."""

    algorithm = "ImplicitGEMM"
    precedence = 2

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return "it computes y and dx"
        if not (problem.x_last and problem.y_last and is_pointwise(problem)) or problem.groups > 1:
            return "it is for channels-last 1×1 layers of one group, without stride or padding"
        if problem.dtype not in (DType.FP16, DType.BF16):
            return "it takes fp16 and bf16"
        if reason := cores.why_not(problem, target):
            return reason
        if problem.c % WORD or problem.k % WORD or problem.w.size > MAX_WEIGHTS:
            return f"it takes up to {MAX_WEIGHTS} weights, and channels in multiples of {WORD}"
        if problem.c % LINE == problem.k % LINE == 0:
            return f"with channels in multiples of {LINE}, ordinary tiles move whole lines of the cache too"
        if problem.n * prod(problem.out) >= 2**31:
            return "it counts pixels in 32 bits"
        return None if any(_configurations(problem, target)) else "its tiles do not fit in shared memory"

    def space(self, problem: Conv, target: Target) -> list[Params]:
        estimates = (
            (configuration.clocks(), params) for params, configuration in _configurations(problem, target)
        )
        return shortlist(estimates, ("rows",))

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        return Configuration(problem, target, **params).plan()
