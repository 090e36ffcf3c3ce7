"""Channels-last layers with few pixels, which are bound by latency. The kernel's opening comment has the terms."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from math import ceil, gcd, prod

from finfarm.core import DType, Target
from finfarm.core.plan import WORKSPACE, Buffer, Launch, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, kernel_build, round_up
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.estimate import shortlist
from finfarm.solvers.conv.few_pixels.patch import axes_of, best_patch
from finfarm.solvers.conv.shape import source_and_target

ROWS, COLUMNS, SPLITS = (16, 32, 48, 64, 80, 96, 112, 128), (16, 32, 48, 64, 96, 128), (1, 2, 3, 4, 6, 8)
WAVES = 4
MAX_FRAGMENTS = 8  # of sums, in one wave
MAX_COPIES = 24  # of one thread, for a patch and a part of the weights
MAX_AHEAD = 8
MAX_BLOCKS = 4  # for each compute unit
MAX_CONFIGURATIONS = 24
LINE = 128  # bytes in a line of the cache
MAX_PREFETCH = 8e6  # bytes of weights; a longer prefetch only delays the first loads
# For each compute unit. Beyond these, a kernel with a deep pipeline is faster.
MAX_FLOPS, MAX_IMAGE_BYTES, MAX_WEIGHT_BYTES = 12e6, 40e3, 160e3


class Layer:
    """What all configurations of a problem share."""

    def __init__(self, p: Conv, target: Target) -> None:
        self.problem, self.target, self.axes = p, target, axes_of(p)
        self.backward, self.taps = p.direction is Direction.BACKWARD_DATA, prod(p.filter)
        self.terms, self.features = (side.shape[1] // p.groups for side in source_and_target(p))
        self.size, self.word, self.threads = p.dtype.size, 16 // p.dtype.size, WAVES * target.wave
        self.step = cores.fragment_bytes(target) // self.size
        self.vectors = gcd(self.terms, self.word), gcd(p.c // p.groups, self.word)
        self.parts = next((n for n in (3, 2, 5, 7) if self.taps % n == 0 and target.has("async_copy")), 1)
        # Where a kernel may start early, a block leaves room for one of the next kernel's.
        self.room = target.shared_per_cu // 2 - 1024 if target.has("early_start") else target.shared_per_block

    def configurations(self) -> Iterator[tuple[Params, "Configuration"]]:
        target, line = self.target, LINE // self.size
        for rows in ROWS:
            patch = best_patch(self.axes, rows)
            if rows - prod(patch.box) >= 16:
                continue
            for columns, splits in product(COLUMNS, SPLITS if target.has("cluster") else (1,)):
                across = ceil_div(self.features, columns)
                blocks = patch.tiles * self.problem.groups * across * splits
                if columns >= 2 * round_up(self.features, 16) or blocks > MAX_BLOCKS * target.num_cu:
                    continue
                whole = round_up(ceil_div(self.terms, splits), self.step)
                depths = {
                    whole,
                    *(d for d in (line // 4, line // 2, line, 2 * line) if self.step <= d < whole),
                }
                for slices, depth in product((1, 2, 4), sorted(depths)):
                    params = {
                        "rows": rows,
                        "columns": columns,
                        "splits": splits,
                        "slices": slices,
                        "depth": depth,
                    }
                    if _wave_grid(rows, columns, slices) and (each := Configuration(self, **params)).works():
                        yield params, each


@cache
def _wave_grid(rows: int, columns: int, slices: int) -> tuple[int, int] | None:
    """The waves of a slice down and across a tile, such that they read the fewest operands."""
    waves = WAVES // slices
    grids = [(down, waves // down) for down in (1, 2, 4) if down <= waves]
    grids = [(down, across) for down, across in grids if rows % (16 * down) == columns % (16 * across) == 0]
    if not grids or rows * columns > MAX_FRAGMENTS * 16 * 16 * waves:
        return None
    return min(grids, key=lambda grid: rows // grid[0] + columns // grid[1])


class Configuration:
    """One configuration: its resource use, estimated time and plan."""

    def __init__(self, layer: Layer, rows: int, columns: int, splits: int, slices: int, depth: int) -> None:
        self.layer, self.patch = layer, best_patch(layer.axes, rows)
        self.rows, self.columns, self.splits, self.slices, self.depth = rows, columns, splits, slices, depth
        self.grid = _wave_grid(rows, columns, slices) or (1, 1)
        self.blocks = self.patch.tiles * layer.problem.groups * ceil_div(layer.features, columns) * splits
        self.chunks = ceil_div(layer.terms, splits * depth)
        self.steps = layer.taps // layer.parts * depth // layer.step  # of a part

        along = layer.taps * depth
        weights = along * (columns + 8) if layer.backward else columns * (along + layer.word)
        chunk = 16 * self.patch.pitches(depth // layer.word)[-1] + layer.size * weights
        self.inbox = 4 * round_up(prod(self.patch.box), splits) * columns + 16 if splits > 1 else 0
        fitting = (layer.room - self.inbox) // chunk
        most = MAX_AHEAD if layer.target.has("async_copy") else 1
        self.ahead = min(self.chunks if fitting >= self.chunks else max(fitting - 1, 1), most)
        sums = 4 * slices * rows * (columns + 8)
        self.shared_bytes = max(min(self.chunks, self.ahead + 1) * chunk, sums) + self.inbox

    def works(self) -> bool:
        layer = self.layer
        lines = prod(self.patch.extents), self.columns * layer.taps // layer.parts
        copies = sum(
            ceil_div(n * self.depth, v * layer.threads) for n, v in zip(lines, layer.vectors, strict=True)
        )
        return (
            self.shared_bytes <= layer.room
            and copies <= MAX_COPIES
            and self.slices <= self.steps
            and self.splits <= 4 * layer.threads // self.columns
            and (self.splits - 1) * self.chunks * self.depth < layer.terms
            and self.chunks * self.depth * layer.taps <= self.slices * cores.MAX_SUM_LENGTH
        )

    def microseconds(self) -> float:
        """An estimate for ranking. The coefficients were fitted to times on an H200."""
        layer, units, pixels = self.layer, self.layer.target.num_cu, prod(self.patch.box)
        load = self.blocks / units  # L2's bandwidth is the whole chip's, so the average counts
        turns = ceil(load * 1.1 if self.splits > 2 else load)  # large clusters leave some compute units over
        piece = self.depth * layer.size
        lines = (piece + LINE - gcd(piece, layer.terms * layer.size, LINE)) / LINE
        pieces = self.chunks * (prod(self.patch.extents) + self.columns * layer.taps)
        loads = pieces * (load * (1.3e-5 * piece + 4.6e-4 * lines) + turns * 1.1e-6 * piece)
        round_trips = 0.38 * self.chunks / self.ahead

        height, width = self.rows // self.grid[0], self.columns // self.grid[1]
        parts, steps = self.chunks * layer.parts, turns * ceil_div(self.steps, self.slices)
        products = parts * (0.054 + steps * (1e-5 * height * width + 2.3e-4 * (height + width)))
        last_part = 5.7e-4 * steps * (height + width)  # which overlaps no loads

        sums = 3.6e-5 * turns * self.slices * self.rows * self.columns
        exchange = 0.17 + 1.4e-4 * turns * pixels * self.columns if self.splits > 1 else 0
        return 1.25 + loads + round_trips + products + last_part + sums + exchange

    def plan(self) -> Plan:
        layer, p, target = self.layer, self.layer.problem, self.layer.target
        macros: dict[str, int | str] = {
            **epilogue_macros(p),
            **cores.subnormal_macros(p, target),
            **self.patch.macros(self.depth // layer.word, layer.word),
            "ELEMENT": p.dtype.ctype,
            "BACKWARD_DATA": layer.backward,
            "GROUPS": p.groups,
            "TERMS": layer.terms,
            "FEATURES": layer.features,
            "FILTER_TAPS": layer.taps,
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "CHANNELS": self.depth,
            "CHUNKS": self.chunks,
            "PARTS": layer.parts,
            "AHEAD": self.ahead,
            "SPLITS": self.splits,
            "SLICES": self.slices,
            "WAVES_DOWN": self.grid[0],
            "WAVES_ACROSS": self.grid[1],
            "IN_VECTOR": layer.vectors[0],
            "W_VECTOR": layer.vectors[1],
            "OUT_VECTOR": gcd(layer.features, 4),
            "PREFETCH_BYTES": p.w.nbytes if p.w.nbytes <= MAX_PREFETCH else 0,
            "BLOCKS": self.blocks,
            "BLOCKS_PER_CU": cores.min_blocks_per_cu(target, 2),
            "SHARED_BYTES": self.shared_bytes,
        }
        imitated = self.splits > 1 and target.platform == "cpu"
        source, result = source_and_target(p)
        buffers = map(Buffer, (source.name, "w", result.name, WORKSPACE if imitated else None))
        args = (*buffers, *epilogue_arguments(p))
        build, grid = kernel_build("conv/few_pixels/kernel.hip", macros), (self.blocks, 1, 1)
        launch = Launch(
            build,
            "finfarm_conv_few_pixels",
            grid,
            layer.threads,
            args,
            self.shared_bytes,
            self.splits,
            early=True,
        )
        return Plan((launch,), workspace=self.blocks * self.inbox if imitated else 0)


class ConvFewPixels(ConvSolver):
    """Channels-last layers with few pixels, forward and backward data: one launch, with all loads up front."""

    algorithm = "ImplicitGEMM"
    precedence = 3

    def why_not(self, problem: Conv, target: Target) -> str | None:
        tensors = problem.x, problem.w, problem.y
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return "it computes y and dx"
        if not all(tensor.channels_last or prod(tensor.shape[2:]) == 1 for tensor in tensors):
            return "it is for channels-last layers"
        if problem.direction is Direction.BACKWARD_DATA and max(problem.stride) > 1:
            return "it computes dx only without a stride"
        if problem.dtype is DType.INT8:
            return "it takes fp16, bf16 and TF32"
        if reason := cores.why_not(problem, target, tf32=True):
            return reason
        images = problem.traffic - problem.w.nbytes
        units = max(problem.flops / MAX_FLOPS, images / MAX_IMAGE_BYTES, problem.w.nbytes / MAX_WEIGHT_BYTES)
        if units > target.num_cu:
            return "a layer this large is not bound by latency"
        if problem.x.size >= 2**31:
            return "it counts elements in 32 bits"
        return (
            None
            if any(Layer(problem, target).configurations())
            else "it has too many tiles, or none that fits"
        )

    def space(self, problem: Conv, target: Target) -> list[Params]:
        estimates = (
            (each.microseconds(), params) for params, each in Layer(problem, target).configurations()
        )
        return shortlist(estimates, ("rows", "columns", "splits"))[:MAX_CONFIGURATIONS]

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        return Configuration(Layer(problem, target), **params).plan()
