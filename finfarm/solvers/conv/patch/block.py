"""The base of every direction's configurations: resource use and estimated time."""

from abc import ABC, abstractmethod

from finfarm.core import Target
from finfarm.core.plan import Build, Plan
from finfarm.solvers.base import ceil_div, kernel_build
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.estimate import BYTES_PER_CLOCK, LATENCY
from finfarm.solvers.conv.patch.tiling import Folded, LoadCost, Tiling

MAX_COLUMN_FRAGMENTS = 8


class TargetRates:
    """The target's rates and limits for one problem, which do not depend on the tiling."""

    def __init__(self, folded: Folded, target: Target) -> None:
        problem, self.target = folded.problem, target
        self.depth = cores.fragment_bytes(target)
        self.fragment_words = cores.fragment_words(target)
        # On RDNA the compiler reads far ahead, and has no second register file to spill to.
        self.base_registers = 36 + 60 * (target.wave == 32 and not target.has("mma"))
        self.matrix_rate = cores.matrix_rate(target, problem.dtype)
        self.memory_clocks = problem.traffic / (BYTES_PER_CLOCK * target.num_cu)


class Block(ABC):
    """A block takes `features` channels of the tiled side and `chunks` of the patched one, in rounds."""

    def __init__(self, tiling: Tiling, rates: TargetRates, features: int, chunks: int, waves: int) -> None:
        self.tiling, self.rates, self.target, self.problem = (
            tiling,
            rates,
            rates.target,
            tiling.folded.problem,
        )
        self.features, self.chunks, self.waves = features, chunks, waves
        self.threads, self.feature_waves = waves * self.target.wave, ceil_div(features, 64)
        self.columns = self._columns()
        # A wave's fragments: of features, and of the patch.
        down = features // (16 * self.feature_waves)
        across = ceil_div(self.columns, 16 * waves // self.feature_waves)
        self.fragments, self.products = (down, across), down * across
        # Gathering and multiplying reuse the same registers.
        temporaries = max(48 * tiling.gathers, (down + across) * rates.fragment_words)
        registers = rates.base_registers + self.products * 256 // self.target.wave + across + temporaries
        # How many blocks of channels the patched side has, and the tiled side.
        patched, tiled = tiling.folded.widths
        self.channel_tiles = (
            ceil_div(patched * self.problem.dtype.size, 16 * chunks),
            ceil_div(tiled, features),
        )
        self.steps = self._steps()
        self.shared_bytes = self._shared_bytes()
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
    def clocks(self) -> float: ...

    @abstractmethod
    def plan(self) -> Plan: ...

    def _clocks(self, blocks: int, rounds: int, other: LoadCost, finish: float) -> float:
        """An estimate that combines the compute throughput, the latency and the memory bandwidth."""
        rates, patch, (down, across) = self.rates, self.tiling.load_cost(0, self.chunks), self.fragments
        nbytes, loading = patch.nbytes + other.nbytes, patch.clocks + other.clocks
        delay = LATENCY * (patch.trips + other.trips + (patch.loads + other.loads) / (48 * self.threads))
        passes = self.waves * self.steps * rates.depth
        multiply = passes * self.products * 256 / self.problem.dtype.size / rates.matrix_rate
        reading = passes * 16 * (down + across * self.tiling.bank_conflicts) / cores.SHARED_RATE
        work = cores.overlapped(multiply, reading + loading, nbytes / cores.L2_RATE)
        round_latency = (
            cores.overlapped(multiply, reading) * 1.2 + LATENCY + delay + max(loading, nbytes / 50)
        )
        blocks_per_cu = ceil_div(blocks, self.target.num_cu)
        throughput = blocks_per_cu * (rounds * work + finish / 2)
        latency = ceil_div(blocks_per_cu, self.resident) * (rounds * round_latency + finish)
        return cores.overlapped(throughput, latency, rates.memory_clocks)

    def _build(self, file: str, **more: int | str) -> Build:
        blocks = cores.min_blocks_per_cu(self.target, self.resident)
        own = {"FEATURES": self.features, "CHUNKS": self.chunks, "BLOCKS_PER_CU": blocks}
        return kernel_build(file, {**self.tiling.macros, **own, **more})
