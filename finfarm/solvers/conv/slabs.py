"""What the solvers on conv/slabs.h have in common. That file's opening comment explains the words."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import hypot, prod
from typing import ClassVar

from finfarm.backends.plan import Plan
from finfarm.problems import Conv, Direction, DType, Target
from finfarm.solvers.base import Params, Solver, ceil_div, round_up
from finfarm.solvers.conv import matrix_cores
from finfarm.solvers.conv.estimate import BYTES_A_CLOCK, LATENCY, REGISTER_FILE, shortlist
from finfarm.solvers.conv.splits import filtering_plan
from finfarm.solvers.conv.window import Axis, axes, index_type

MAX_REGISTERS = 240
MATRIX_BYTES = 2 * 16 * 24
PRODUCT_CLOCKS = 3.3  # a compute unit's time for one 16 × 16 × 16


@dataclass(frozen=True)
class Patch:
    """A window on a tensor, in shared memory."""

    arguments: tuple[int, ...]  # of the kernel's Patch
    pixels: int  # that are moved, of each image
    words: int  # that a thread loads for one item
    items: int
    nbytes: int


@dataclass(frozen=True)
class Jobs(ABC):
    """What follows from the parameters. `run` and `columns` count steps."""

    problem: Conv
    target: Target
    slabs: int
    run: int
    runs: int
    columns: int
    images: int

    @staticmethod
    @abstractmethod
    def candidates(problem: Conv) -> Iterator[Params]: ...

    @property
    @abstractmethod
    def channels(self) -> int:
        """Of a block."""

    @property
    @abstractmethod
    def strips(self) -> int:
        """The units in a row of a patch."""

    @property
    @abstractmethod
    def pieces(self) -> int: ...

    @property
    @abstractmethod
    def corner(self) -> int:
        """The column at which the source's first patch begins."""

    @property
    @abstractmethod
    def patches(self) -> tuple[Patch, Patch]:
        """The source's and the target's."""

    @property
    @abstractmethod
    def filter_bytes(self) -> int:
        """The shared memory that reading or writing the filters takes."""

    @property
    def conflicts(self) -> int:
        """How many of a fragment's lines lie in the same banks."""
        return 1

    @cached_property
    def down(self) -> Axis:
        return axes(self.problem)[0]

    @cached_property
    def across(self) -> Axis:
        return axes(self.problem)[1]

    @property
    def gradient(self) -> bool:
        return self.problem.direction is Direction.BACKWARD_WEIGHTS

    @property
    def width(self) -> int:
        """The target columns of a patch."""
        return min(self.columns * self.across.up, self.across.target)

    def source_rows(self, steps: int) -> int:
        return self.down.last(steps) + 1 - self.down.first

    @property
    def units(self) -> int:
        return self.images * self.runs * self.strips

    @property
    def wave_units(self) -> int:
        return matrix_cores.fragment_bytes(self.target) // 2 if self.gradient else 16

    @cached_property
    def waves(self) -> int:
        return self.slabs * ceil_div(self.units, self.wave_units)

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """The patches along the batch, the height and the width."""
        sizes = (
            (self.problem.n, self.images),
            (self.down.steps, self.run * self.runs),
            (self.across.steps, self.columns),
        )
        along_n, along_h, along_w = (ceil_div(*pair) for pair in sizes)
        return along_n, along_h, along_w

    @cached_property
    def shared_bytes(self) -> int:
        source, target = (patch.nbytes for patch in self.patches)
        return round_up(max(source + target, self.filter_bytes + (0 if self.gradient else source)), 16)

    @cached_property
    def registers(self) -> int:
        fragment, sums = 8 if self.target.has("wmma_gfx11") else 4, 256 // self.target.wave
        matrices, rows = self.down.taps * self.pieces, min(self.run * self.down.up, self.source_rows(1) + 1)
        held = matrices * sums + rows * fragment if self.gradient else matrices * fragment + rows * sums
        source, target = (ceil_div(patch.items, self.threads) for patch in self.patches)
        loaded = source * (self.patches[0].words + 2) + target * (self.gradient * self.patches[1].words + 2)
        return held + loaded + 14 * fragment - (20 if self.gradient else 36)  # compilers read fragments ahead

    @cached_property
    def resident(self) -> int:
        by_registers = REGISTER_FILE // round_up(self.registers, 8) // 128 * 128 // self.threads
        return min(by_registers, self.target.shared_per_cu // (self.shared_bytes + 1024))

    @cached_property
    def grid(self) -> tuple[int, int]:
        """Chunks of channels, and splits: as many as are resident at once, so a block takes its filters once."""
        chunks, jobs = self.problem.c // self.channels, prod(self.counts)
        return chunks, ceil_div(jobs, ceil_div(jobs, max(1, self.resident * self.target.num_cu // chunks)))

    @property
    def valid(self) -> bool:
        return (
            self.run * (self.runs - 1) < self.down.steps
            and (self.run - 2) * self.runs * self.counts[1] < self.down.steps  # or a shorter run would do
            and self.images <= self.problem.n
            and self.threads <= 512
            and self.registers <= MAX_REGISTERS - 24 * (not self.target.has("mma"))
            and self.shared_bytes <= self.target.shared_per_block
            and self.resident > 0
        )

    @property
    def clocks(self) -> float:
        """A rough time, only for ordering."""
        source, target = self.patches
        turns, blocks = (
            ceil_div(prod(self.counts), self.grid[1]),
            ceil_div(prod(self.grid), self.target.num_cu),
        )
        # Rows that two patches share come from the cache, and short runs of bytes waste part of what is fetched.
        moved = 2 * self.images * self.channels * (0.7 * source.pixels + 1.3 * target.pixels)
        run_bytes = 2 * (
            self.channels if self.problem.x_last else self.width * (self.counts[2] > 1 or target.pixels)
        )
        memory = moved * (1 + 24 / run_bytes) / BYTES_A_CLOCK
        products = self.run * self.down.up * self.down.taps * PRODUCT_CLOCKS
        reads = 4 * self.source_rows(self.run) * self.conflicts
        work = (
            self.waves * self.pieces * hypot(products, reads)
            + sum(p.items * (3 + p.words) for p in self.patches) / 24
        )
        job = hypot(blocks * memory, blocks * work, work + 2 * LATENCY)
        weights = self.problem.w.size / self.grid[0]
        filters = blocks * (
            weights * (0.3 if self.gradient else 0.15) + self.waves * self.down.taps * self.pieces * 10
        )
        return ceil_div(blocks, self.resident) * LATENCY + (turns + 0.3) * job + filters

    @property
    def defines(self) -> dict[str, int | str]:
        problem = self.problem
        return {
            "T": problem.dtype.ctype,
            "Index": index_type(problem),
            "FLIPPED": problem.direction is Direction.BACKWARD_DATA,
            "WEIGHT_GRADIENT": self.gradient,
            "CHANNELS_LAST": problem.x_last,
            "FILTERS_LAST": problem.w_last,
            "N": problem.n,
            "C": problem.c,
            "GROUP": problem.c // problem.groups,
            "AXIS_H": self.down.arguments(self.down.first),
            "AXIS_W": self.across.arguments(self.corner),
            "CORNER_H": self.down.first,
            "CORNER_W": self.corner,
            "SOURCE_PATCH": matrix_cores.listed(*self.patches[0].arguments),
            "TARGET_PATCH": matrix_cores.listed(*self.patches[1].arguments),
            "SLABS": self.slabs,
            "CHANNELS": self.channels,
            "ROW_MATRICES": self.pieces,
            "IMAGES": self.images,
            "RUNS": self.runs,
            "RUN_HEIGHT": self.run * self.down.up,
            "RUN_ROWS": self.source_rows(self.run),
            "COLUMNS": self.width,
            "PATCHES_H": self.counts[1],
            "PATCHES_W": self.counts[2],
            "JOBS": prod(self.counts),
            "SPLITS": self.grid[1],
            "RESIDENT": self.resident if self.target.platform == "nvidia" else 1,
            "SHARED_BYTES": self.shared_bytes,
        }


def _ways(jobs: type[Jobs], problem: Conv, target: Target) -> Iterator[tuple[Params, Jobs]]:
    ways = ((params, jobs(problem, target, **params)) for params in jobs.candidates(problem))
    return ((params, way) for params, way in ways if way.valid)


@lru_cache(maxsize=64)
def _ranked(jobs: type[Jobs], problem: Conv, target: Target) -> list[Params]:
    return shortlist([(way.clocks, params) for params, way in _ways(jobs, problem, target)], ("slabs", "run"))


class SlabSolver(Solver[Conv]):
    kind = Conv
    algorithm = "ImplicitGEMM"
    precedence = 2
    kernel: ClassVar[str]
    jobs: ClassVar[type[Jobs]]

    @abstractmethod
    def wrong_shape(self, problem: Conv) -> str | None:
        """Why this solver's matrices do not suit a 2D problem."""

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.dtype not in (DType.FP16, DType.BF16):
            return "it is for fp16 and bf16"
        if not matrix_cores.present(target):
            return f"{target.arch} has no matrix cores"
        if problem.dims != 2:
            return "it is for 2D"
        if problem.x_last != problem.y_last:
            return "x and y have different layouts"
        if reason := self.wrong_shape(problem):
            return reason
        if max(problem.x.size, problem.y.size) // problem.c >= 2**30:
            return "it counts a channel's pixels in 32 bits"
        return None if any(_ways(self.jobs, problem, target)) else "the filter does not fit in registers"

    def space(self, problem: Conv, target: Target) -> list[Params]:
        return _ranked(self.jobs, problem, target)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        jobs = self.jobs(problem, target, **params)
        return filtering_plan(
            problem, target, self.kernel, jobs.defines, jobs.grid, jobs.threads, jobs.shared_bytes
        )
