"""Convolution as one matrix product on the matrix cores of any chip that has them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import hypot, prod

from finfarm.backends.plan import Buffer, Build, Launch, Plan
from finfarm.problems import Conv, Direction, Role, Target
from finfarm.solvers.base import Params, Solver, ceil_div
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.estimate import BYTES_A_CLOCK, LATENCY, shortlist
from finfarm.solvers.conv.gemm_view import GemmView, Matrix, simplified
from finfarm.solvers.conv.layout import MAX_PIXELS, Staging
from finfarm.solvers.conv.small_groups import left_to_small_groups

SIDES = (16, 32, 64, 128, 256)
MAX_CLUSTER = 8
LAUNCH = 2500  # clocks


@dataclass(frozen=True)
class Tiling:
    """The parameters: a block's tile, its waves, the pipeline's stages, and the blocks that share a tile."""

    rows: int
    columns: int
    depth: int
    waves: int
    stages: int
    splits: int


@dataclass(frozen=True)
class Product:
    """A tiling applied to a problem."""

    view: GemmView
    target: Target
    tiling: Tiling

    @property
    def threads(self) -> int:
        return self.tiling.waves * self.target.wave

    @cached_property
    def wave_tile(self) -> tuple[int, int]:
        """As square as can be, which reads the least from shared memory."""
        rows, columns = self.tiling.rows, self.tiling.columns
        for _ in range(self.tiling.waves.bit_length() - 1):
            rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
        return rows, columns

    @cached_property
    def tiles(self) -> int:
        view, out = self.view, self.view.operands[2]
        down = ceil_div(view.lengths[out.outer], self.tiling.rows)
        return (
            down * ceil_div(view.lengths[out.inner], self.tiling.columns) * view.problem.groups * view.phases
        )

    @property
    def steps(self) -> int:
        """Of an average tile."""
        return ceil_div(self.view.lengths[self.view.depth_axis], self.view.phases * self.tiling.depth)

    @property
    def clustered(self) -> bool:
        """A cluster saves a launch, but larger ones cannot be packed onto the whole chip."""
        splits, room = self.tiling.splits, self.resident * self.target.num_cu
        packs = splits == 2 or 4 * self.tiles * splits <= 3 * room
        return self.target.has("cluster") and 1 < splits <= MAX_CLUSTER and packs

    @property
    def stage_bytes(self) -> int:
        return (self.tiling.rows + self.tiling.columns) * self.tiling.depth * self.view.problem.dtype.size

    @cached_property
    def shared_bytes(self) -> int:
        t = self.tiling
        staged = t.rows * t.columns * self.view.problem.y.dtype.size if t.splits == 1 else 0
        return max(t.stages * self.stage_bytes, staged)

    @property
    def workspace(self) -> int:
        t = self.tiling
        return self.tiles * t.splits * t.rows * t.columns * 4 if t.splits > 1 else 0

    def is_async(self, side: Matrix) -> bool:
        return self.target.has("async_copy") and side.vector * side.tensor.dtype.size >= 4

    @cached_property
    def copies(self) -> list[tuple[Matrix, int]]:
        """For a and b, the vectors that a thread copies in a step."""
        a, b, _ = self.view.operands
        sides = ((a, self.tiling.rows), (b, self.tiling.columns))
        return [
            (side, ceil_div(lines * self.tiling.depth, side.vector * self.threads)) for side, lines in sides
        ]

    @cached_property
    def registers(self) -> int:
        """An estimate of a thread's: sums, fragments, and each copy's address and data."""
        rows, columns = self.wave_tile
        fragments = (rows + columns) // (2 if self.target.has("wmma_gfx11") else 4)
        total = 40 + rows * columns // self.target.wave + fragments
        address = 2 if self.target.has("mma") and self.view.macros["OFFSET"] == "int" else 4
        for side, copies in self.copies:
            held = 0 if self.is_async(side) else ceil_div(side.vector * side.tensor.dtype.size, 4)
            total += copies * (held + address)
        return total

    @cached_property
    def resident(self) -> int:
        return cores.resident_blocks(self.target, self.threads, self.registers, self.shared_bytes)

    @property
    def fits(self) -> bool:
        return (
            min(self.wave_tile) >= 16
            and max(self.wave_tile) <= 64
            and self.registers <= cores.MAX_REGISTERS
            and self.shared_bytes <= self.target.shared_per_block
        )

    def clocks(self) -> float:
        """A rough time: the compute units' work or their waiting, whichever is longer, beside the memory's."""
        t, p = self.tiling, self.view.problem
        multiply = t.rows * t.columns * t.depth / cores.matrix_rate(self.target, p.dtype)
        shared = (
            t.waves * sum(self.wave_tile) * t.depth * p.dtype.size + self.stage_bytes
        ) / cores.SHARED_RATE
        issue = sum(copies * (2 if self.is_async(side) else 4) + 8 for side, copies in self.copies) * t.waves
        step = cores.blend(multiply, shared + issue / 2, issue, self.stage_bytes / cores.L2_RATE)
        ahead = t.stages - 1 if all(self.is_async(side) for side, _ in self.copies) else 1
        lone_step = hypot(step * max(4 / t.waves, 1) + 120, LATENCY / 1.5 / ahead)

        out = self.view.operands[2]
        finish = t.rows * t.columns * (4 / cores.L2_RATE if t.splits > 1 else 0.05 + 0.15 / out.vector)
        steps, turns = ceil_div(self.steps, t.splits), ceil_div(self.tiles * t.splits, self.target.num_cu)
        working = turns * (steps * step + finish)
        waiting = ceil_div(turns, self.resident) * (steps * lone_step + finish + 1.5 * LATENCY)
        memory = p.traffic / (BYTES_A_CLOCK * self.target.num_cu)
        adding = 1.5 * self.workspace / (cores.L2_RATE * self.target.num_cu) + (
            LATENCY if self.clustered else LAUNCH
        )
        return LAUNCH + cores.blend(working, waiting, memory) + (adding if t.splits > 1 else 0)

    def launches(self, inputs: Mapping[str, Buffer], staging: Staging) -> list[Launch]:
        t, view = self.tiling, self.view
        a, b, out = view.operands
        defines: dict[str, int | str] = {
            **view.macros,
            "ROW_AXIS": out.outer.name,
            "COLUMN_AXIS": out.inner.name,
            "DEPTH_AXIS": view.depth_axis.name,
            "A_TRANSPOSED": a.inner is not view.depth_axis,
            "B_TRANSPOSED": b.inner is not view.depth_axis,
            "A_VECTOR": a.vector,
            "B_VECTOR": b.vector,
            "OUT_VECTOR": out.vector,
            "TILE_ROWS": t.rows,
            "TILE_COLUMNS": t.columns,
            "TILE_DEPTH": t.depth,
            "WAVES_DOWN": t.rows // self.wave_tile[0],
            "WAVES_ACROSS": t.columns // self.wave_tile[1],
            "STAGES": t.stages,
            "SPLITS": t.splits,
            "SLICES": cores.slices(t.splits),
            "CLUSTERED": self.clustered,
            "ASYNC_COPIES": self.target.has("async_copy"),
            "BLOCKS_PER_CU": cores.blocks_to_ask(self.target, self.resident),
        }
        build = Build.of("conv/implicit_gemm.hip", defines)
        results = (Buffer(out.tensor.name), staging.reserve(self.workspace) if t.splits > 1 else Buffer(None))
        args = (inputs[a.tensor.name], inputs[b.tensor.name], *results)
        grid, cluster = (self.tiles * t.splits, 1, 1), t.splits if self.clustered else 1
        steps = [
            Launch(build, "implicit_gemm", grid, self.threads, args, self.shared_bytes, cluster, early=True)
        ]
        if t.splits > 1 and not self.clustered:
            steps.append(
                cores.adding(
                    build, "add_partials", self.tiles, t.splits, t.rows * t.columns, results, early=True
                )
            )
        return steps


def _products(view: GemmView, target: Target) -> Iterator[Product]:
    out, size = view.operands[2], view.problem.dtype.size
    sides = [[side for side in SIDES if side < 2 * view.lengths[axis] or side == 16] for axis in out[1:3]]
    depths = [64 // size, 128 // size][: 1 + (view.lengths[view.depth_axis] > 64 // size)]
    for rows, columns, depth in product(*sides, depths):
        for waves in {min(rows * columns // 256, most) for most in (4, 8)}:
            for stages in (2, 3, 4) if target.has("async_copy") else (2,):
                whole = Product(view, target, Tiling(rows, columns, depth, waves, stages, 1))
                if not whole.fits or (
                    stages > 2 and not any(whole.is_async(side) for side, _ in whole.copies)
                ):
                    continue
                for splits in _splits(whole):
                    if stages <= ceil_div(whole.steps, splits) + 1:
                        yield Product(view, target, replace(whole.tiling, splits=splits))


def _splits(whole: Product) -> set[int]:
    """None, and the counts that fill the chip evenly."""
    filling = {whole.target.num_cu * turns // whole.tiles for turns in {1, 2, whole.resident}}
    counts = {1, *filling, *((2, 4, MAX_CLUSTER) if max(filling) > 1 else ())}
    fewest = ceil_div(whole.steps * whole.tiling.depth, cores.LONGEST_SUM)
    return {max(count, fewest) for count in counts if count <= whole.steps}


def _prepare(problem: Conv, staged: bool) -> tuple[GemmView, dict[str, Buffer], Staging]:
    """The view that the kernel takes, where its inputs are, and the copies that put them there."""
    p, staging = simplified(problem), Staging()
    tensors = [tensor for tensor in p.tensors if tensor.role is Role.IN]
    if not staged:
        return GemmView(p), {tensor.name: Buffer(tensor.name) for tensor in tensors}, staging
    inputs = {}
    if _only_samples(p):
        inputs["x"] = staging.channels_last(tensors.pop(0), p.out, p.stride).buffer
        p = replace(p, image=p.out, stride=(1,) * p.dims)
    inputs |= {tensor.name: staging.channels_last(tensor).buffer for tensor in tensors}
    return GemmView(p, staged=True), inputs, staging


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


class ConvImplicitGemm(Solver[Conv]):
    kind = Conv
    algorithm = "ImplicitGEMM"

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if reason := cores.why_not(problem, target) or left_to_small_groups(problem, target):
            return reason
        view = GemmView(simplified(problem))
        if sum(view.field_bits) > 64 or max(view.field_bits) > 31:
            return "the padded image is too large"
        return None

    def space(self, problem: Conv, target: Target) -> Sequence[Params]:
        estimates: list[tuple[float, Params]] = []
        for staged in (0, 1):
            view, _, staging = _prepare(problem, bool(staged))
            if staged and (
                not staging.workspace or problem.n * max(prod(problem.image), prod(problem.out)) >= MAX_PIXELS
            ):
                continue
            copying = staged * LAUNCH + 2.5 * staging.workspace / (BYTES_A_CLOCK * target.num_cu)
            estimates += (
                (p.clocks() + copying, {**vars(p.tiling), "staged": staged}) for p in _products(view, target)
            )
        return shortlist(estimates, ("rows", "columns", "staged"))

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        view, inputs, staging = _prepare(problem, bool(params["staged"]))
        tiling = Tiling(**{name: value for name, value in params.items() if name != "staged"})
        launches = Product(view, target, tiling).launches(inputs, staging)
        return Plan((*staging.steps(), *launches), staging.workspace)
