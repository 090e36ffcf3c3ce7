"""The base of the solvers that use conv/sparse_filter_mma.h, whose opening comment defines the terms."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import hypot, prod
from typing import ClassVar, NamedTuple

from finfarm.core import DType, Target
from finfarm.core.plan import Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, round_up
from finfarm.solvers.buffer_loads import buffer_loads
from finfarm.solvers.conv import matrix_cores
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.estimate import (
    BYTES_PER_CLOCK,
    LATENCY,
    SPILL_PENALTY,
    balanced_length,
    max_resident_threads,
    shortlist,
)
from finfarm.solvers.conv.shape import comma_separated
from finfarm.solvers.conv.splits import filtering_plan
from finfarm.solvers.conv.window import axes, index_type

MAX_REGISTERS = 240
SPARE_REGISTERS = 2  # the compiler sometimes spills if the launch bound allows exactly the estimate
MAX_THREADS = 512
MATRIX_BYTES = 2 * 16 * 24
PRODUCT_CLOCKS = 3.3  # a compute unit's time for one 16 × 16 × 16


class Patch(NamedTuple):
    """A window on a tensor, in shared memory."""

    arguments: tuple[int, ...]  # of the kernel's Patch
    pixels: int  # copied for each image
    words: int  # registers for one loaded item
    items: int
    nbytes: int


class Choices(NamedTuple):
    """The values to try. `run` and `columns` count steps, and `channel_tiles` is the parameter "slabs"."""

    channel_tiles: Sequence[int]
    run: Sequence[int]
    runs: Sequence[int]
    columns: Sequence[int]
    images: Sequence[int]


class Rows(ABC):
    """How one kernel lays out the rows of patches that are `columns` steps wide."""

    tile_channels: int
    strips: int  # the units in a row of a patch
    pieces: int  # the matrices of a filter row
    corner: int  # the column at which the source's first patch begins

    def __init__(self, problem: Conv, target: Target, columns: int) -> None:
        self.problem, self.target, self.columns = problem, target, columns
        self.down, self.across = axes(problem)
        self.gradient = problem.direction is Direction.BACKWARD_WEIGHTS
        self.width = min(columns * self.across.up, self.across.target)  # a patch's target columns
        self.count = ceil_div(self.across.steps, columns)  # of patches side by side
        self.wave_units = matrix_cores.fragment_bytes(target) // 2 if self.gradient else 16

    def waves_per_tile(self, runs: int) -> int:
        """The waves that share this many runs of one channel tile."""
        return ceil_div(runs * self.strips, self.wave_units)

    @staticmethod
    @abstractmethod
    def choices(problem: Conv) -> Choices: ...

    @abstractmethod
    def patches(self, jobs: "Jobs") -> tuple[Patch, Patch]:
        """The source's patch and the target's."""

    @abstractmethod
    def filter_bytes(self, jobs: "Jobs") -> int:
        """The shared memory that reading or writing the filters takes."""

    def extra_registers(self, jobs: "Jobs") -> int:
        """The registers that a thread may need beyond the estimate."""
        return 0

    def conflicts(self, jobs: "Jobs") -> int:
        """How many of a fragment's lines lie in the same banks."""
        return 1


class Jobs:
    """One configuration: its block shape, resource use and estimated time."""

    def __init__(self, rows: Rows, channel_tiles: int, run: int, runs: int, images: int) -> None:
        self.rows, self.channel_tiles = rows, channel_tiles
        self.run, self.runs, self.images = run, runs, images
        self.channels = channel_tiles * rows.tile_channels
        self.waves = channel_tiles * rows.waves_per_tile(images * runs)
        self.threads = self.waves * rows.target.wave
        # The patches along the batch, the height and the width.
        self.counts = ceil_div(rows.problem.n, images), ceil_div(rows.down.steps, run * runs), rows.count
        self.patches = source, target = rows.patches(self)
        filters = rows.filter_bytes(self) + (0 if rows.gradient else source.nbytes)
        self.shared_bytes = round_up(max(source.nbytes + target.nbytes, filters), 16)
        self.registers = self._registers()
        self.resident = self._resident(self.registers + SPARE_REGISTERS)

    def _resident(self, registers: int) -> int:
        target = self.rows.target
        if not target.has("mma"):
            return matrix_cores.resident_blocks(target, self.threads, registers, self.shared_bytes)
        by_size = target.shared_per_cu // (self.shared_bytes + 1024)
        return min(max_resident_threads(registers) // self.threads, by_size)

    def _registers(self) -> int:
        (source, target), rows, down = self.patches, self.rows, self.rows.down
        fragment, sums = matrix_cores.fragment_words(rows.target), 256 // rows.target.wave
        products = matrix_cores.products(rows.problem, rows.target)
        matrices, open_rows = down.taps * rows.pieces, min(self.run * down.up, down.sources(1) + 1)
        held = (
            products * (matrices * sums + open_rows * fragment)
            if rows.gradient
            else matrices * fragment + products * open_rows * sums
        )
        loaded = ceil_div(source.items, self.threads) * (source.words + 2)
        epilogue = rows.problem.epilogue
        loaded += ceil_div(target.items, self.threads) * ((rows.gradient or epilogue.add) * target.words + 2)
        held += 4 * bool(epilogue) + 4 * (epilogue.scale + epilogue.bias)
        return held + loaded + 14 * fragment - (20 if rows.gradient else 36)  # compilers read fragments ahead

    def fits(self) -> bool:
        target = self.rows.target
        return (
            self.registers <= MAX_REGISTERS - 24 * (not target.has("mma"))
            and self.shared_bytes <= target.shared_per_block
            and self.resident > 0
        )

    def grid(self) -> tuple[int, int]:
        """Chunks of channels, and splits. All blocks are resident at once, so each loads its filters only once."""
        chunks, room = self.rows.problem.c // self.channels, self.resident * self.rows.target.num_cu
        return chunks, balanced_length(prod(self.counts), max(1, room // chunks))

    def clocks(self) -> float:
        """An estimate for ranking."""
        (source, target), rows, down = self.patches, self.rows, self.rows.down
        chunks, splits = self.grid()
        iterations = ceil_div(prod(self.counts), splits)
        blocks = ceil_div(chunks * splits, rows.target.num_cu)
        # Rows that two patches share come from the cache, and short runs of bytes waste part of what is fetched.
        moved = 2 * self.images * self.channels * (0.7 * source.pixels + 1.3 * target.pixels)
        contiguous = self.channels if rows.problem.x_last else rows.width * (rows.count > 1 or target.pixels)
        memory = moved * (1 + 12 / contiguous) / BYTES_PER_CLOCK
        products = self.run * down.up * down.taps * PRODUCT_CLOCKS
        reads = 4 * down.sources(self.run) * rows.conflicts(self)
        moving = (source.items * (3 + source.words) + target.items * (3 + target.words)) / 24
        work = self.waves * rows.pieces * hypot(products, reads) + moving
        job = hypot(blocks * memory, blocks * work, work + 2 * LATENCY)
        weights = rows.problem.w.size / chunks * (0.3 if rows.gradient else 0.15)
        filters = blocks * (weights + self.waves * down.taps * rows.pieces * 10)
        total = ceil_div(blocks, self.resident) * LATENCY + (iterations + 0.3) * job + filters
        most = self.registers + rows.extra_registers(self)
        total *= SPILL_PENALTY if most > 255 or self._resident(most) < self.resident else 1
        waves = self.resident * self.waves
        if (slowdown := matrix_cores.lone_wave_slowdown(rows.target, waves)) > 1:
            total *= slowdown * 8 / waves  # blocks this small may leave whole SIMDs empty
        return total

    def defines(self) -> dict[str, int | str]:
        rows, problem, down = self.rows, self.rows.problem, self.rows.down
        return {
            **matrix_cores.subnormal_macros(problem, rows.target),
            "T": problem.dtype.ctype,
            "Index": index_type(problem),
            "BUFFER_LOADS": buffer_loads(rows.target, problem.x, problem.y),
            "FLIPPED": problem.direction is Direction.BACKWARD_DATA,
            "WEIGHT_GRADIENT": rows.gradient,
            "CHANNELS_LAST": problem.x_last,
            "FILTERS_LAST": problem.w_last,
            "N": problem.n,
            "C": problem.c,
            "GROUP": problem.c // problem.groups,
            "AXIS_H": down.arguments(down.first),
            "AXIS_W": rows.across.arguments(rows.corner),
            "CORNER_H": down.first,
            "CORNER_W": rows.corner,
            "SOURCE_PATCH": comma_separated(*self.patches[0].arguments),
            "TARGET_PATCH": comma_separated(*self.patches[1].arguments),
            "CHANNEL_TILES": self.channel_tiles,
            "CHANNELS": self.channels,
            "ROW_MATRICES": rows.pieces,
            "IMAGES": self.images,
            "RUNS": self.runs,
            "RUN_HEIGHT": self.run * down.up,
            "RUN_ROWS": down.sources(self.run),
            "COLUMNS": rows.width,
            "PATCHES_H": self.counts[1],
            "PATCHES_W": self.counts[2],
            "JOBS": prod(self.counts),
            "SPLITS": self.grid()[1],
            "RESIDENT": self.resident if rows.target.platform == "nvidia" else 1,
            "SHARED_BYTES": self.shared_bytes,
        }


def _splits_evenly(steps: int, run: int, runs: int) -> bool:
    """Whether no run is always idle, and no run that is two steps shorter would do."""
    return run * (runs - 1) < steps and (run - 2) * runs * ceil_div(steps, run * runs) < steps


def _configurations(kind: type[Rows], problem: Conv, target: Target) -> Iterator[tuple[Params, Jobs]]:
    choices, steps = kind.choices(problem), axes(problem)[0].steps
    heights = [pair for pair in product(choices.run, choices.runs) if _splits_evenly(steps, *pair)]
    widths = [kind(problem, target, columns) for columns in choices.columns]
    batches = [images for images in choices.images if images <= problem.n]
    for channel_tiles, (run, runs), rows, images in product(choices.channel_tiles, heights, widths, batches):
        threads = channel_tiles * rows.waves_per_tile(images * runs) * target.wave
        if threads <= MAX_THREADS and (jobs := Jobs(rows, channel_tiles, run, runs, images)).fits():
            yield (
                {"slabs": channel_tiles, "run": run, "runs": runs, "columns": rows.columns, "images": images},
                jobs,
            )


@lru_cache(maxsize=64)
def _ranked(kind: type[Rows], problem: Conv, target: Target) -> list[Params]:
    estimates = [(jobs.clocks(), params) for params, jobs in _configurations(kind, problem, target)]
    return shortlist(estimates, ("slabs", "run"))


class SparseFilterSolver(ConvSolver):
    algorithm = "ImplicitGEMM"
    precedence = 2
    kernel: ClassVar[str]
    rows: ClassVar[type[Rows]]

    @abstractmethod
    def wrong_shape(self, problem: Conv) -> str | None:
        """Why this solver's matrices do not suit a 2D problem."""

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.dtype not in (DType.FP16, DType.BF16):
            return "it is for fp16 and bf16"
        if not matrix_cores.available(target):
            return f"{target.arch} has no matrix cores"
        if problem.dims != 2:
            return "it is for 2D"
        if problem.x_last != problem.y_last:
            return "x and y have different layouts"
        if reason := self.wrong_shape(problem):
            return reason
        if max(problem.x.size, problem.y.size) // problem.c >= 2**30:
            return "it counts a channel's pixels in 32 bits"
        return (
            None
            if any(_configurations(self.rows, problem, target))
            else "the filter does not fit in registers"
        )

    def space(self, problem: Conv, target: Target) -> list[Params]:
        return _ranked(self.rows, problem, target)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        rows = self.rows(problem, target, params["columns"])
        jobs = Jobs(rows, params["slabs"], params["run"], params["runs"], params["images"])
        plan = filtering_plan(
            problem, target, self.kernel, jobs.defines(), jobs.grid(), jobs.threads, jobs.shared_bytes
        )
        return replace(plan, spreads_nan=True)
