"""A convolution as a register-tiled matrix product: the launch of kernel.hip, and its estimated time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import gcd, hypot, prod

from finfarm.core import DType, Target, Tensor
from finfarm.core.plan import Argument, Buffer, Launch
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, kernel_build, round_up
from finfarm.solvers.buffer_loads import buffer_loads
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.estimate import (
    BYTES_PER_CLOCK,
    LATENCY,
    REGISTER_FILE,
    clocks_for_blocks,
    is_amd,
    issue_clocks,
    shortlist,
)
from finfarm.solvers.conv.matrix_cores import lone_wave_slowdown, resident_blocks, with_choices
from finfarm.solvers.conv.shape import comma_separated, in_3d, source_and_target
from finfarm.solvers.conv.window import axes_3d, index_type, stride_macros
from finfarm.solvers.sizes import DIVISOR_ONE, Divisor, Macros, Size, bind

# A block's rows and columns, and a thread's.
TILES = (
    (128, 128, 8, 8),
    (128, 128, 16, 8),
    (128, 64, 8, 8),
    (128, 64, 16, 8),
    (64, 128, 8, 8),
    (64, 128, 16, 8),
    (64, 256, 8, 8),
    (64, 256, 16, 8),
    (256, 64, 8, 8),
    (256, 64, 16, 8),
    (64, 64, 8, 8),
    (64, 64, 8, 4),
    (32, 128, 8, 8),
    (128, 32, 8, 8),
    (32, 64, 4, 4),
    (32, 32, 4, 4),
    (16, 128, 8, 4),
    (128, 16, 4, 8),
    (8, 128, 4, 4),
    (128, 8, 4, 4),
)
# With MFMA, a wave is 4 × 16 threads.
MFMA_TILES = (
    (256, 128, 16, 4),
    (128, 256, 16, 4),
    (128, 128, 16, 4),
    (128, 128, 8, 4),
    (256, 64, 16, 4),
    (64, 256, 16, 4),
    (128, 64, 8, 4),
    (64, 128, 8, 4),
    (64, 64, 4, 4),
    (32, 256, 8, 4),
    (32, 128, 4, 4),
    (16, 256, 4, 4),
)
MAX_CELLS = 4  # beyond this, the stores of the zeros would make a long kernel
MAX_PARTIALS = 1 << 28  # bytes


def ranked(estimates: Iterable[tuple[float, Params]], target: Target, *family: str) -> list[Params]:
    """The best tilings. The first few that use MFMA come in every schedule."""
    space = shortlist(estimates, (*family, "rows", "columns", "own_rows", "depth"))
    if "mfma" not in space[0]:
        return space
    return [params for params in with_choices(space, target) if params["mfma"] or not params["schedule"]]


@dataclass(frozen=True)
class Operand:
    """One of the operands that operands.h names."""

    name: str
    tensor: Tensor
    size: int  # its rows or columns of the target
    deep: bool  # it is contiguous along the terms
    contiguous: int  # contiguous runs are multiples of this
    gathered: bool  # its loads test for padding


class Product:
    """The sizes and operands of the product, independent of the tiling.

    A `dynamic` product assumes nothing about the batch or the image, such as that a row holds whole vectors.
    """

    def __init__(self, problem: Conv, dynamic: bool = False) -> None:
        self.problem, self.dynamic = problem, dynamic
        self.gradient = problem.direction is Direction.BACKWARD_WEIGHTS
        self.source, self.target = source, target = source_and_target(problem)
        self.axes = axes_3d(problem)
        self.plane = prod(axis.steps for axis in self.axes)
        self.pixels = problem.n * self.plane
        stretch = prod(axis.up for axis in self.axes)
        single_phase = stretch <= MAX_CELLS and all(
            a.up == 1 or (a.taps, a.offset) == (1, 0) for a in self.axes
        )
        self.phases, self.cells = (1, stretch) if single_phase else (stretch, 1)
        self.sources, self.targets = source.shape[1] // problem.groups, target.shape[1] // problem.groups
        taps = prod(problem.filter)
        straight = [(a.taps, a.down, a.offset, a.source) == (1, 1, 0, a.steps) for a in self.axes]
        self.pointwise = all(straight)
        plane_run, row_run = (1, 1) if dynamic else (self.plane, self.axes[2].steps)
        pixel_run = plane_run if self.pointwise else row_run if straight[2] else 1
        self.padded = [not each for each in straight] if dynamic else [axis.padded for axis in self.axes]
        padded = any(self.padded)
        w, w_last = problem.w, problem.w_last or taps == 1
        if self.gradient:
            self.result, self.terms = w, self.pixels
            dy_run = self.targets if target.channels_last else plane_run
            x_run = (self.sources if w_last else 1) if source.channels_last else pixel_run
            self.left = Operand("Gradients", target, self.targets, not target.channels_last, dy_run, False)
            self.right = Operand("Taps", source, self.sources * taps, not source.channels_last, x_run, padded)
            self.stored_run = self.right.size
            return
        self.result = target
        self.terms = self.sources * prod(ceil_div(axis.taps, axis.period) for axis in self.axes)
        forward = problem.direction is Direction.FORWARD
        source_run = self.sources if source.channels_last else pixel_run
        filters = Operand("Filters", w, self.targets, forward, w.shape[1] if w_last else 1, False)
        patches = Operand("Patches", source, self.pixels, source.channels_last, source_run, padded)
        self.left, self.right = (patches, filters) if target.channels_last else (filters, patches)
        self.stored_run = self.targets if target.channels_last else plane_run if stretch == 1 else 1

    def why_not(self) -> str | None:
        if self.dynamic and index_type(self.problem) != "int":
            return "its dynamic form has 32-bit offsets"
        if max(self.pixels, self.problem.w.size) >= 2**31 - 2**10:
            return "it counts pixels and weights in 32 bits"
        if self.phases > 1 and self.terms * max(self.problem.filter) >= 2**30:
            return "it divides a strided filter's terms in 32 bits"
        if (
            self.problem.groups * self.phases * ceil_div(self.left.size, 8) * ceil_div(self.right.size, 8)
            >= 2**35
        ):
            return "it would need more blocks than a grid has"
        return None

    @cached_property
    def mean_terms(self) -> int:
        """Of one sum, over all the phases."""
        live = self.problem.flops / 2 / (self.problem.groups * self.phases)
        return round(live / self.left.size / self.right.size) or 1

    @cached_property
    def defines(self) -> Macros:
        problem, target = self.problem, self.target
        return {
            **stride_macros(problem),
            **{f"AXIS_{letter}": axis.arguments(0) for letter, axis in zip("DHW", self.axes, strict=True)},
            **self._size_macros,
            "FILTER_STEPS": in_3d(problem.w.strides[2:], 1),
            "T": problem.dtype.ctype,
            "Sum": "int" if problem.dtype is DType.INT8 else "float",
            "Index": index_type(problem),
            "Left": self.left.name,
            "Right": self.right.name,
            "FLIPPED": problem.direction is Direction.BACKWARD_DATA,
            "WEIGHT_GRADIENT": self.gradient,
            "POINTWISE": self.pointwise,
            "PHASES": self.phases,
            "CELLS": self.cells,
            "CELL_STORE": 1
            if target.channels_last or self.dynamic
            else gcd(4, self.cells, self.axes[2].up, self.axes[2].target),
        }

    @property
    def _size_macros(self) -> Macros:
        """All that depends on the batch or the image."""
        dims, axes = self.problem.dims, self.axes[-self.problem.dims :]
        macros: Macros = {
            "SOURCE_SIZES": in_3d(tuple(Size(axis.source) for axis in axes), 1),
            "TARGET_SIZES": in_3d(tuple(Size(axis.target) for axis in axes), 1),
            "STEP_COUNTS": (*[DIVISOR_ONE] * (3 - dims), *(Divisor(axis.steps) for axis in axes)),
            "PADDED_AXES": tuple(self.padded),
            "PLANE": Divisor(self.plane),
            "PIXELS": Size(self.pixels),
            "PIXEL_MULTIPLE": 1 if self.dynamic else self.pixels,
            "TARGET_SIZE": Size(self.result.size),
        }
        for name, tensor, dense in (
            ("SOURCE", self.source, self.pointwise),
            ("TARGET", self.target, self.gradient),
        ):
            image, channel, *outer, pixel = tensor.strides
            varies = self.dynamic and not tensor.channels_last
            even = dense and not varies and image == self.plane * pixel
            macros |= {
                f"{name}_STEPS": in_3d((*map(Size, outer), pixel), 1),
                f"NEXT_{name}_PIXEL": pixel if even else 0,
                f"NEXT_{name}_CHANNEL": 0 if varies else channel,
            }
            if self.dynamic:
                macros |= {
                    f"{name}_IMAGE": Size(image),
                    f"{name}_CHANNEL": Size(channel) if varies else channel,
                }
        return macros

    def estimates(self, target: Target, fewest_splits: int = 1) -> Iterator[tuple[float, Params]]:
        """The valid tilings, with their estimated clocks."""
        choice = target.has("mfma") and self.problem.dtype is not DType.INT8
        tiles = [(*tile, 0) for tile in TILES] + [(*tile, 1) for tile in MFMA_TILES if choice]
        for rows, columns, own_rows, own_columns, mfma in tiles:
            for depth in (8, 16) if own_rows * own_columns <= 64 else (8,):  # at most 1,024 products a step
                shape = {"rows": rows, "columns": columns, "own_rows": own_rows, "own_columns": own_columns}
                shape |= {"mfma": mfma} if choice else {}
                whole = Tiling(self, target, **shape, depth=depth, splits=1)
                if not whole.valid:
                    continue
                most = min(ceil_div(self.terms, 4 * depth), MAX_PARTIALS // (4 * self.result.size))
                room = whole.resident * target.num_cu
                wanted = {waves * room // whole.tiles for waves in (1, 2, 3, 4)} | {2, 3, 4}
                for splits in sorted({max(fewest_splits, min(most, count)) for count in {1, *wanted}}):
                    yield whole.clocks(splits), shape | {"depth": depth, "splits": splits}


@dataclass(frozen=True)
class Tiling:
    product: Product
    target: Target
    rows: int
    columns: int
    own_rows: int
    own_columns: int
    depth: int
    splits: int
    mfma: int = 0
    schedule: int = 0

    @cached_property
    def threads(self) -> int:
        return self.rows * self.columns // (self.own_rows * self.own_columns)

    @cached_property
    def tiles(self) -> int:
        product = self.product
        across = ceil_div(product.left.size, self.rows) * ceil_div(product.right.size, self.columns)
        return across * product.phases * product.problem.groups

    @property
    def shared_bytes(self) -> int:
        return 2 * 4 * self.depth * (self.rows + self.columns + 8)

    @property
    def operands(self) -> tuple[tuple[Operand, int], ...]:
        return (self.product.left, self.rows), (self.product.right, self.columns)

    @cached_property
    def chunk(self) -> int:
        """The channels that one tap takes in a row: as many as possible, without padding them by much."""
        sources = self.product.sources
        return next(n for n in (16, 8, 4, 2, 1) if n <= self.depth and round_up(sources, n) <= 1.15 * sources)

    def lanes(self, operand: Operand, extent: int) -> int:
        """The threads along the contiguous axis. With fewer, each computes the offsets of fewer terms."""
        most = 32 if self._uneven(operand) else self.threads
        return min((self.depth if operand.deep else extent) // self.width(operand, extent), most)

    def width(self, operand: Operand, extent: int) -> int:
        """The elements of one load."""
        return gcd(
            operand.contiguous, 16 // operand.tensor.dtype.size, self.depth if operand.deep else extent
        )

    def _loads(self, operand: Operand, extent: int) -> int:
        return ceil_div(extent * self.depth, self.width(operand, extent) * self.threads)

    def _uneven(self, operand: Operand) -> bool:
        """Whether a thread must compute an offset for each of its loads, instead of one for all."""
        if self.product.gradient:
            return not operand.deep
        return self.chunk < self.depth and not operand.deep

    def _locations(self, operand: Operand, extent: int) -> tuple[int, int]:
        """A thread's fixed and moving locations. It loads from each pair."""
        loads = self._loads(operand, extent)
        if operand.deep:
            return loads, 1
        fixed = extent // self.width(operand, extent) // self.lanes(operand, extent)
        return fixed, ceil_div(loads, fixed)

    @cached_property
    def registers(self) -> int:
        total = self.own_rows * self.own_columns + 2 * (self.own_rows + self.own_columns) + 18
        for operand, extent in self.operands:
            words = ceil_div(self.width(operand, extent) * operand.tensor.dtype.size, 4)
            total += self._loads(operand, extent) * words
            total += self._locations(operand, extent)[0] * (1 + 2 * operand.gathered)
        return (
            total
            + 8 * (self.product.phases > 1)
            + 16 * (self.product.defines["Index"] == "i64")
            + 8 * self.product.dynamic
            + 24 * (self.target.wave == 64 and not self.mfma)
        )

    @cached_property
    def resident(self) -> int:
        if is_amd(self.target):
            return resident_blocks(self.target, self.threads, self.registers, self.shared_bytes)
        by_registers = REGISTER_FILE // self.registers // 128 * 128 // self.threads
        return min(by_registers, self.target.shared_per_cu // (self.shared_bytes + 1024))

    @property
    def valid(self) -> bool:
        most = 240 if self.target.has("mma") else 200
        return self.registers <= most and self.resident > 0 and self.tiles < 2**31

    @cached_property
    def _step_clocks(self) -> float:
        own = self.own_rows * self.own_columns
        products, reads = self.depth * own, self.depth * (self.own_rows + self.own_columns) / 4
        if self.mfma:  # it has twice the rate of unpacked multiply-adds, and two reads serve four terms
            products, reads = products // 2, self.depth / 2
        instructions, transfers = products + reads + 16, 2 * reads
        for operand, extent in self.operands:
            loads, width = self._loads(operand, extent), self.width(operand, extent)
            fixed, moving = self._locations(operand, extent)
            instructions += loads * (1 + (width if operand.deep else 1) + operand.gathered) + fixed
            instructions += 4 * loads * (operand.gathered and fixed > 1)
            instructions += (moving if self._uneven(operand) else 1) * (25 if operand.gathered else 4)
            transfers += loads * width * (1 + (32 / self.depth if operand.deep else 1.5))
        # Four schedulers share one path to shared memory and the cache.
        return float((instructions**6 + (4 * transfers) ** 6) ** (1 / 6))

    def clocks(self, splits: int) -> float:
        """An estimate for ranking, with this many splits."""
        product, own, step = self.product, self.own_rows * self.own_columns, self._step_clocks
        blocks = ceil_div(self.tiles * splits, self.target.num_cu)
        steps = ceil_div(product.mean_terms, self.depth * splits)
        work, latency = steps * step + own + 150, (steps / 4 + 2) * LATENCY
        if self.target.wave == 64:  # an instruction takes a SIMD four clocks
            work *= 4
        work *= lone_wave_slowdown(self.target, self.resident * self.threads // self.target.wave)
        threads = self.threads * 32 // self.target.wave
        busy = clocks_for_blocks(
            blocks, self.resident, lambda count: hypot(work * issue_clocks(count * threads), latency)
        )
        partials = 0 if splits == 1 else 8 * splits * product.result.size
        finish = partials / self.target.num_cu / BYTES_PER_CLOCK + (splits > 1) * 4 * LATENCY
        return busy + finish

    def launch(self, buffers: Mapping[str, Buffer]) -> Launch:
        """With splits, the result's buffer takes that many partial results of 4-byte elements, before any epilogue."""
        product = self.product
        store = gcd(product.stored_run, 4)
        defines: Macros = product.defines | {
            "Out": product.result.dtype.ctype if self.splits == 1 else "Sum",
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "OWN_ROWS": self.own_rows,
            "OWN_COLUMNS": self.own_columns,
            "DEPTH": self.depth,
            "CHUNK": self.chunk,
            "MFMA": self.mfma,
            "SCHEDULE": self.schedule,
            "BUFFER_LOADS": buffer_loads(self.target, product.left.tensor, product.right.tensor),
            "SPLITS": self.splits,
            "STORE": store,
            "INTERLEAVED": store == 1 and not product.right.deep,
            "RESIDENT": self.resident if self.target.platform == "nvidia" else 1,
        }
        for side, (operand, extent) in zip(("LEFT", "RIGHT"), self.operands, strict=True):
            loads = int(operand.deep), self.width(operand, extent), self.lanes(operand, extent)
            defines[f"{side}_LOADS"] = comma_separated(*loads)
        tensors = (product.left.tensor, product.right.tensor, product.result)
        args: tuple[Argument, ...] = tuple(buffers[tensor.name] for tensor in tensors)
        if self.splits == 1:
            defines |= epilogue_macros(product.problem, product.dynamic)
            args += epilogue_arguments(product.problem)
        bound, sizes = bind(defines, product.dynamic)
        args += sizes
        build, grid = kernel_build("conv/tiled/kernel.hip", bound), (self.tiles * self.splits, 1, 1)
        return Launch(build, "finfarm_conv_register_tiled", grid, self.threads, args, self.shared_bytes)
