"""The base of every direction's configurations: resource use and estimated time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from finfarm.core import Target
from finfarm.core.plan import Build, Plan
from finfarm.operations.conv.problem import Direction
from finfarm.solvers.base import ceil_div, kernel_build, round_up
from finfarm.solvers.buffer_loads import buffer_loads
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.estimate import BYTES_PER_CLOCK, LATENCY
from finfarm.solvers.conv.patch.tiling import Folded, LoadCost, Tiling

MAX_COLUMN_FRAGMENTS = 8
ROUND_INSTRUCTIONS = 20
SCALING_INSTRUCTIONS = 16  # for a fragment


class TargetRates:
    """The target's rates and limits for one problem, which do not depend on the tiling."""

    def __init__(self, folded: Folded, target: Target) -> None:
        problem, self.target = folded.problem, target
        self.depth = cores.fragment_bytes(target)
        self.fragment_words = cores.fragment_words(target)
        self.base_registers = 36 if target.has("mma") else 66  # LLVM reads fragments far ahead
        self.matrix_rate = cores.matrix_rate(target, problem.dtype) / cores.products(problem, target)
        transposing_reads = target.has("mma") or target.has("lds_transpose")
        self.layers = 2 if problem.direction is Direction.BACKWARD_WEIGHTS and not transposing_reads else 1
        self.memory_clocks = problem.traffic / (BYTES_PER_CLOCK * target.num_cu)


class Block(ABC):
    """A block takes `features` channels of the tiled side and `chunks` of the patched one, in rounds."""

    def __init__(self, tiling: Tiling, rates: TargetRates, features: int, chunks: int, waves: int) -> None:
        self.tiling, self.rates = tiling, rates
        self.target, self.problem = rates.target, tiling.folded.problem
        self.features, self.chunks, self.waves = features, chunks, waves
        self.threads, self.feature_waves = waves * self.target.wave, ceil_div(features, 64)
        self.columns = self._columns()
        # A wave's fragments: of features, and of the patch.
        down = features // (16 * self.feature_waves)
        across = ceil_div(self.columns, 16 * waves // self.feature_waves)
        self.fragments, self.products = (down, across), down * across
        # How many blocks of channels the patched side has, and the tiled side.
        patched, tiled = tiling.folded.widths
        self.channel_tiles = (
            ceil_div(patched * self.problem.dtype.size, 16 * chunks),
            ceil_div(tiled, features),
        )
        self.steps = self._steps()
        self.shared_bytes = self._shared_bytes()
        sums = cores.products(self.problem, self.target) * self.products * 256 // self.target.wave
        registers = rates.base_registers + sums + across
        operands = (down + across) * rates.fragment_words
        if self.target.has("async_copy"):  # gathering and multiplying reuse the same registers
            registers += max(48 * tiling.gathers, operands)
        else:
            registers += operands + self._prefetched() + self._addresses()
        self.resident = cores.resident_blocks(self.target, self.threads, registers, self.shared_bytes)
        self.fits = (
            across <= MAX_COLUMN_FRAGMENTS
            and registers <= cores.MAX_REGISTERS
            and self.shared_bytes <= self.target.shared_per_block
        )

    @abstractmethod
    def _columns(self) -> int:
        """The columns of a block's product. Its rows are the features."""

    @abstractmethod
    def _steps(self) -> int:
        """The fragments along the depth of one round."""

    @abstractmethod
    def _shared_bytes(self) -> int: ...

    @abstractmethod
    def _prefetched(self) -> int:
        """The registers that hold the next round's loads, and their addresses."""

    def _addresses(self) -> int:
        """The registers for addresses in the patch, beyond one for each fragment."""
        return 0

    @property
    @abstractmethod
    def dy_fragments(self) -> int:
        """How many of a wave's fragments are dy's, in a backward pass."""

    @abstractmethod
    def clocks(self) -> float: ...

    @abstractmethod
    def plan(self, choices: Mapping[str, int]) -> Plan:
        """`choices` are more macros."""

    def _clocks(self, blocks: int, rounds: int, other: LoadCost, finish: float) -> float:
        """An estimate that combines the compute throughput, the latency and the memory bandwidth."""
        rates, patch, (down, across) = self.rates, self.tiling.load_cost(0, self.chunks), self.fragments
        nbytes = rates.layers * (patch.nbytes + other.nbytes)
        loading = rates.layers * (patch.clocks + other.clocks)
        delay = LATENCY * (patch.trips + other.trips + (patch.loads + other.loads) / (48 * self.threads))
        passes = self.waves * self.steps * rates.depth
        multiply = passes * self.products * 256 / self.problem.dtype.size / rates.matrix_rate
        if not self.target.has("async_copy"):
            multiply += self._vector_instructions() * self.threads / cores.VECTOR_RATE[self.target.wave]
        reading = passes * 16 * (down + across * self.tiling.bank_conflicts) / cores.shared_rate(self.target)
        work = cores.overlapped(multiply, reading + loading, nbytes / cores.L2_RATE)
        round_latency = (
            cores.overlapped(multiply, reading) * 1.2 + LATENCY + delay + max(loading, nbytes / 50)
        )
        blocks_per_cu = ceil_div(blocks, self.target.num_cu)
        throughput = blocks_per_cu * (rounds * work + finish / 2)
        latency = ceil_div(blocks_per_cu, self.resident) * (rounds * round_latency + finish)
        total = cores.overlapped(throughput, latency, rates.memory_clocks)
        return total * cores.lone_wave_slowdown(self.target, self.resident * self.waves)

    def _box_bytes(self, which: int, slots: int, chunks: int) -> int:
        """The size of patch.h's Box, for the patch (0) or the tile (1)."""
        folded, layers = self.tiling.folded, self.rates.layers
        by_pixel = self.target.has("async_copy") and folded.is_copied(folded.sides[which]) and chunks != 2
        plane = round_up(slots, 8) + (max(8 // chunks, 1) if layers == 1 else 1)
        return 16 * (chunks | 1 if by_pixel else layers * chunks) * plane

    def _vector_instructions(self) -> int:
        """A thread's in one round on AMD: about one for each prefetched register, and those that scale subnormals."""
        scaled = self.steps * self.dy_fragments * (cores.products(self.problem, self.target) - 1)
        return ROUND_INSTRUCTIONS + self._prefetched() + SCALING_INSTRUCTIONS * scaled

    def _build(self, file: str, **more: int | str) -> Build:
        blocks = cores.min_blocks_per_cu(self.target, self.resident)
        own = {"FEATURES": self.features, "CHUNKS": self.chunks, "BLOCKS_PER_CU": blocks}
        own["LAYERS"] = self.rates.layers
        own["BUFFER_LOADS"] = buffer_loads(self.target, *self.tiling.folded.loaded)
        return kernel_build(file, {**self.tiling.macros, **own, **more})
