"""Convolution as one matrix product on the matrix cores of any chip that has them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from itertools import product
from math import hypot, prod
from typing import NamedTuple

from finfarm.core import Target
from finfarm.core.plan import Buffer, Launch, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, kernel_build
from finfarm.solvers.buffer_loads import buffer_loads
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.estimate import BYTES_PER_CLOCK, LATENCY, is_amd, shortlist
from finfarm.solvers.conv.implicit_gemm.gemm_view import GemmView, Matrix, simplified
from finfarm.solvers.conv.layout import MAX_PIXELS, Staging
from finfarm.solvers.conv.shape import inputs_and_result
from finfarm.solvers.conv.small_groups.solver import defer_to_small_groups
from finfarm.solvers.sizes import Macros, bind

TILE_SIZES = (16, 32, 64, 128, 256)
MAX_CLUSTER = 8
LAUNCH_CLOCKS = 2500


class Tiling(NamedTuple):
    """A block's tile and its waves."""

    rows: int
    columns: int
    depth: int
    waves: int

    @property
    def wave_tile(self) -> tuple[int, int]:
        """As square as possible, which reads the least from shared memory."""
        rows, columns = self.rows, self.columns
        for _ in range(self.waves.bit_length() - 1):
            rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
        return rows, columns


class Copy(Enum):
    """The ways to copy a tile to shared memory, which loader.h describes."""

    ASYNC = auto()
    TO_LDS = auto()
    HELD = auto()
    TRANSPOSING = auto()


class Loads(NamedTuple):
    """What a thread loads of one operand in a step."""

    copy: Copy
    vectors: int
    held: int  # the registers that each passes through


class Product:
    """A tiling applied to a problem. `stages` are the pipeline's, and `splits` blocks share a tile.

    With `to_lds`, the operands that allow it are loaded straight to LDS.
    """

    def __init__(self, view: GemmView, target: Target, tiling: Tiling, to_lds: bool = False) -> None:
        self.view, self.target, self.tiling = view, target, tiling
        (a, b, out), (rows, columns, depth, waves) = view.operands, tiling
        self.threads, self.wave_tile = waves * target.wave, tiling.wave_tile
        down, across = ceil_div(view.lengths[out.outer], rows), ceil_div(view.lengths[out.inner], columns)
        self.tiles = down * across * view.problem.groups * view.phases
        self.steps = ceil_div(view.lengths[view.depth_axis], view.phases * depth)  # of an average tile
        self.stage_bytes = (rows + columns) * depth * view.problem.dtype.size
        self.result_bytes = rows * columns * (4 if view.problem.epilogue else view.problem.y.dtype.size)
        self.buffer_loads = buffer_loads(target, a.tensor, b.tensor)
        self.loads = [self._loads(a, rows, to_lds), self._loads(b, columns, to_lds)]
        self.to_lds = any(loads.copy is Copy.TO_LDS for loads in self.loads)
        self.registers = self._registers()

    def _loads(self, side: Matrix, lines: int, to_lds: bool) -> Loads:
        size, transposed = side.tensor.dtype.size, side.inner is not self.view.depth_axis
        nbytes, vectors = side.vector * size, ceil_div(lines * self.tiling.depth, side.vector * self.threads)
        if self.target.has("async_copy"):
            return Loads(Copy.ASYNC, vectors, 0) if nbytes >= 4 else Loads(Copy.HELD, vectors, 1)
        # A thread's vectors must all have the same swizzle, which repeats every 16 rows.
        every_thread = lines * self.tiling.depth >= side.vector * self.threads
        one_swizzle = not transposed or 16 * lines <= side.vector * self.threads
        if to_lds and self.buffer_loads and nbytes == 16 and every_thread and one_swizzle:
            return Loads(Copy.TO_LDS, vectors, 0)
        blocks = size == 2 and side.vector >= 4 and 2 <= vectors <= 8
        transposing = transposed and blocks and not self.target.has("lds_transpose")
        return Loads(Copy.TRANSPOSING if transposing else Copy.HELD, vectors, ceil_div(nbytes, 4))

    def _transposed_reads(self) -> list[bool]:
        """For a and b: whether each wave rearranges the words of its fragments."""
        by_hand = is_amd(self.target) and not self.target.has("lds_transpose")
        return [
            by_hand and side.inner is not self.view.depth_axis and loads.copy is not Copy.TRANSPOSING
            for side, loads in zip(self.view.operands[:2], self.loads, strict=True)
        ]

    def _registers(self) -> int:
        """An estimate of a thread's: sums, fragments, and each load's address and data."""
        rows, columns = self.wave_tile
        sums = rows * columns // self.target.wave * cores.products(self.view.problem, self.target)
        fragments = (rows + columns) * cores.fragment_words(self.target) // 16
        total = 40 + 8 * self.view.dynamic + sums + fragments + 8 * all(self._transposed_reads())
        address = 1 if self.buffer_loads else 2 if self.target.has("mma") and not self.view.wide else 4
        return total + sum(loads.vectors * (loads.held + address) for loads in self.loads)

    def clustered(self, splits: int, resident: int) -> bool:
        """A cluster saves a launch, but large clusters cannot occupy the whole chip."""
        few = not self.view.dynamic and 4 * self.tiles * splits <= 3 * resident * self.target.num_cu
        packs = splits == 2 or few
        return packs and 1 < splits <= MAX_CLUSTER and self.target.has("cluster")

    def shared_bytes(self, stages: int, splits: int) -> int:
        return max(stages * self.stage_bytes, self.result_bytes if splits == 1 else 0)

    def workspace(self, splits: int) -> int:
        return self.tiles * splits * self.tiling.rows * self.tiling.columns * 4 if splits > 1 else 0

    def resident(self, stages: int, splits: int) -> int:
        return cores.resident_blocks(
            self.target, self.threads, self.registers, self.shared_bytes(stages, splits)
        )

    def _stages(self) -> list[int]:
        """The stage counts that fit, if any. Only NVIDIA's asynchronous copies can use more than two."""
        if min(self.wave_tile) < 16 or max(self.wave_tile) > 64 or self.registers > cores.MAX_REGISTERS:
            return []
        counts: tuple[int, ...] = (2,) if all(loads.held for loads in self.loads) else (2, 3, 4)
        if not self.target.has("async_copy"):
            counts = (2,) if self.to_lds else (1, 2)
        return [count for count in counts if self.shared_bytes(count, 1) <= self.target.shared_per_block]

    def _vector_instructions(self) -> float:
        """A thread's VALU instructions in a step on AMD, where they delay the matrix instructions."""
        view, target, total = self.view, self.target, 0.0
        line_words = (
            self.tiling.depth * view.problem.dtype.size * cores.fragment_words(target) / 16 / target.wave
        )
        for side, loads, lines, rearranged in zip(
            view.operands[:2], self.loads, self.wave_tile, self._transposed_reads(), strict=True
        ):
            padded = side.tensor == view.source and any(view.field_bits)
            total += loads.vectors * (2 + 6 * padded + loads.held * (loads.copy is Copy.TRANSPOSING))
            scaled = side.tensor.name == "dy" and cores.products(view.problem, target) == 2
            total += lines * line_words * (rearranged + 4 * scaled)
        return total

    def _step_clocks(self) -> float:
        t, dtype = self.tiling, self.view.problem.dtype
        multiply = t.rows * t.columns * t.depth / cores.matrix_rate(self.target, dtype)
        multiply *= cores.products(self.view.problem, self.target)
        copies = cores.fragment_words(self.target) // 4  # on gfx11, both halves of a wave read a fragment
        reads = t.waves * sum(self.wave_tile) * t.depth * dtype.size * copies
        shared = (reads + self.stage_bytes) / cores.shared_rate(self.target)
        issue = sum(loads.vectors * (4 if loads.held else 2) + 8 for loads in self.loads) * t.waves
        if is_amd(self.target):
            multiply += self._vector_instructions() * self.threads / cores.VECTOR_RATE[self.target.wave]
        return cores.overlapped(multiply, shared + issue / 2, issue, self.stage_bytes / cores.L2_RATE)

    def estimates(self) -> Iterator[tuple[int, int, float]]:
        """The stages and splits worth trying, with rough times.

        A time combines the compute throughput, the latency and the memory bandwidth.
        """
        if not (choices := self._stages()):
            return
        units, area = self.target.num_cu, self.tiling.rows * self.tiling.columns
        step, synchronous = self._step_clocks(), any(loads.held for loads in self.loads)
        memory = self.view.problem.traffic / (BYTES_PER_CLOCK * units)
        storing = area * (0.05 + 0.15 / self.view.operands[2].vector)
        for stages in choices:
            if stages > self.steps + 1:
                return
            ahead, barriers = 1 if synchronous else stages - 1, 2 if stages == 1 else 1
            step_latency = hypot(step * max(4 / self.tiling.waves, 1) + 120 * barriers, LATENCY / 1.5 / ahead)
            whole = self.resident(stages, 1)
            split = whole if stages * self.stage_bytes >= self.result_bytes else self.resident(stages, 2)
            for splits in _splits(self.tiles, self.steps, self.tiling.depth, whole, units):
                steps, blocks_per_cu = ceil_div(self.steps, splits), ceil_div(self.tiles * splits, units)
                if stages > steps + 1:
                    continue
                if splits == 1:
                    resident, finish, reducing = whole, storing, 0.0
                else:
                    resident, finish = split, area * (4 / cores.L2_RATE)
                    sync = LATENCY if self.clustered(splits, resident) else LAUNCH_CLOCKS
                    reducing = 1.5 * self.workspace(splits) / (cores.L2_RATE * units) + sync
                throughput = blocks_per_cu * (steps * step + finish)
                throughput *= cores.lone_wave_slowdown(self.target, resident * self.tiling.waves)
                latency = ceil_div(blocks_per_cu, resident) * (steps * step_latency + finish + 1.5 * LATENCY)
                yield stages, splits, LAUNCH_CLOCKS + cores.overlapped(throughput, latency, memory) + reducing

    def launches(self, params: Params, inputs: Mapping[str, Buffer], staging: Staging) -> list[Launch]:
        stages, splits = params["stages"], params["splits"]
        t, view, resident = self.tiling, self.view, self.resident(stages, splits)
        clustered = self.clustered(splits, resident)
        a, b, out = view.operands
        macros: Macros = {
            **view.macros,
            **epilogue_macros(view.problem, view.dynamic),
            **cores.subnormal_macros(view.problem, self.target, "B" if b.tensor.name == "dy" else "A"),
            **cores.choice_macros(params),
            "ROW_AXIS": out.outer.name,
            "COLUMN_AXIS": out.inner.name,
            "DEPTH_AXIS": view.depth_axis.name,
            "A_TRANSPOSED": a.inner is not view.depth_axis,
            "B_TRANSPOSED": b.inner is not view.depth_axis,
            "A_VECTOR": a.vector,
            "B_VECTOR": b.vector,
            "A_COPY": self.loads[0].copy.name,
            "B_COPY": self.loads[1].copy.name,
            "OUT_VECTOR": out.vector,
            "TILE_ROWS": t.rows,
            "TILE_COLUMNS": t.columns,
            "TILE_DEPTH": t.depth,
            "WAVES_DOWN": t.rows // self.wave_tile[0],
            "WAVES_ACROSS": t.columns // self.wave_tile[1],
            "STAGES": stages,
            "SPLITS": splits,
            "THREADS_PER_SUM": cores.threads_per_sum(splits),
            "CLUSTERED": clustered,
            "BUFFER_LOADS": self.buffer_loads,
            "BLOCKS_PER_CU": cores.min_blocks_per_cu(self.target, resident),
        }
        defines, sizes = bind(macros, view.dynamic)
        build = kernel_build("conv/implicit_gemm/kernel.hip", defines)
        partials = staging.reserve(self.workspace(splits)) if splits > 1 else Buffer(None)
        results = (Buffer(out.tensor.name), partials, *epilogue_arguments(view.problem), *sizes)
        args = (inputs[a.tensor.name], inputs[b.tensor.name], *results)
        grid, cluster = (self.tiles * splits, 1, 1), splits if clustered else 1
        shared = self.shared_bytes(stages, splits)
        steps = [
            Launch(build, "finfarm_conv_implicit_gemm", grid, self.threads, args, shared, cluster, early=True)
        ]
        if splits > 1 and not clustered:
            size = t.rows * t.columns
            steps.append(
                cores.reduce_launch(
                    build, "finfarm_conv_implicit_gemm_sum", self.tiles, splits, size, results
                )
            )
        return steps


@lru_cache(maxsize=1024)
def _splits(tiles: int, steps: int, depth: int, resident: int, units: int) -> set[int]:
    """The split counts to try: 1, and those that fill the chip evenly."""
    filling = {units * blocks_per_cu // tiles for blocks_per_cu in {1, 2, resident}}
    counts = {1, *filling, *((2, 4, MAX_CLUSTER) if max(filling) > 1 else ())}
    fewest = ceil_div(steps * depth, cores.MAX_SUM_LENGTH)
    return {max(count, fewest) for count in counts if count <= steps}


def _products(view: GemmView, target: Target) -> Iterator[Product]:
    out, size = view.operands[2], view.problem.dtype.size
    sides = [
        [side for side in TILE_SIZES if side < 2 * view.lengths[axis] or side == 16] for axis in out[1:3]
    ]
    depths = [64 // size, 128 // size][: 1 + (view.lengths[view.depth_axis] > 64 // size)]
    for rows, columns, depth in product(*sides, depths):
        for waves in {min(rows * columns // 256, most) for most in (4, 8)}:
            tiling = Tiling(rows, columns, depth, waves)
            yield Product(view, target, tiling)
            if target.has("lds_load") and (direct := Product(view, target, tiling, to_lds=True)).to_lds:
                yield direct


def _tiling(params: Params) -> Tiling:
    return Tiling(*(params[name] for name in Tiling._fields))


@lru_cache
def _view(problem: Conv, dynamic: bool) -> GemmView:
    return GemmView(simplified(problem, dynamic), dynamic=dynamic)


def _prepare(problem: Conv, staged: bool, dynamic: bool) -> tuple[GemmView, dict[str, Buffer], Staging]:
    """The view that the kernel takes, where its inputs are, and the copies that put them there."""
    p, staging = _view(problem, dynamic).problem, Staging(dynamic=dynamic)
    tensors = list(inputs_and_result(p)[:2])
    if not staged:
        return _view(problem, dynamic), {tensor.name: Buffer(tensor.name) for tensor in tensors}, staging
    inputs = {}
    if _only_samples(p) and not dynamic:
        inputs["x"] = staging.channels_last(tensors.pop(0), p.out, p.stride).buffer
        p = replace(p, image=p.out, stride=(1,) * p.dims)
    inputs |= {tensor.name: staging.channels_last(tensor).buffer for tensor in tensors}
    return GemmView(p, staged=True, dynamic=dynamic), inputs, staging


def _only_samples(p: Conv) -> bool:
    """Whether a copy of x that is needed anyway can leave out the pixels that the stride skips."""
    within = all(
        (out - 1) * stride < size for out, stride, size in zip(p.out, p.stride, p.image, strict=True)
    )
    return (
        p.direction is not Direction.BACKWARD_DATA
        and not p.x_last
        and prod(p.filter) == 1
        and not any(p.pad)
        and within
    )


class ConvImplicitGemm(ConvSolver):
    """fp16, bf16, int8 and TF32 as one matrix product on MFMA, WMMA or mma.sync, with groups, in 2D and 3D."""

    algorithm = "ImplicitGEMM"

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if reason := cores.why_not(problem, target, tf32=True) or defer_to_small_groups(problem, target):
            return reason
        view = _view(problem, self.dynamic)
        if sum(view.field_bits) > 64 or max(view.field_bits) > 31:
            return "the padded image is too large"
        return None

    def space(self, problem: Conv, target: Target) -> Sequence[Params]:
        estimates: list[tuple[float, Params]] = []
        for staged in (0, 1):
            view, _, staging = _prepare(problem, bool(staged), self.dynamic)
            if staged and (
                not staging.workspace or problem.n * max(prod(problem.image), prod(problem.out)) >= MAX_PIXELS
            ):
                continue
            if self.dynamic and view.wide:
                continue
            copying = staged * LAUNCH_CLOCKS + 2.5 * staging.workspace / (BYTES_PER_CLOCK * target.num_cu)
            for tiled in _products(view, target):
                params = tiled.tiling._asdict() | (
                    {"to_lds": int(tiled.to_lds)} if target.has("lds_load") else {}
                )
                estimates += [
                    (clocks + copying, dict(params, stages=stages, splits=splits, staged=staged))
                    for stages, splits, clocks in tiled.estimates()
                ]
        ranked = shortlist(estimates, ("rows", "columns", "staged"))
        return cores.with_choices(ranked, target, lambda params: min(_tiling(params).wave_tile) >= 32)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        view, inputs, staging = _prepare(problem, bool(params["staged"]), self.dynamic)
        tiled = Product(view, target, _tiling(params), bool(params.get("to_lds")))
        launches = tiled.launches(params, inputs, staging)
        return Plan((*staging.steps(), *launches), staging.workspace)


class ConvImplicitGemmDynamic(ConvImplicitGemm):
    """ConvImplicitGemm with the batch and the image's sizes as arguments."""

    dynamic = True

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if reason := cores.why_not(problem, target, tf32=True):
            return reason
        view = _view(problem, self.dynamic)
        if view.wide or sum(view.field_bits) > 32 or max(view.field_bits) > 31:
            return "its dynamic form has 32-bit offsets and positions"
        return None

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        """Parameters from a smaller size may not do here. The plan then has builds of its own."""
        staged = bool(params["staged"]) and not _prepare(problem, True, self.dynamic)[0].wide
        view = _prepare(problem, staged, self.dynamic)[0]
        fewest = ceil_div(view.lengths[view.depth_axis], view.phases * cores.MAX_SUM_LENGTH)
        return super().plan(
            problem, target, params | {"staged": staged, "splits": max(params["splits"], fewest)}
        )
