"""Backward weights with wgmma and TMA."""

from collections.abc import Iterator
from itertools import product
from math import prod

from finfarm.core import Target
from finfarm.core.plan import Buffer, Launch, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, round_up
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.estimate import shortlist
from finfarm.solvers.conv.hopper.maps import Window, filters_map, plain_map
from finfarm.solvers.conv.hopper.problem import (
    HopperConv,
    copy_clocks,
    gather_runs,
    is_planar,
    pads_images,
    pixel_panels,
    why_not_hopper,
)
from finfarm.solvers.conv.hopper.tile import MEMORY_CLOCKS, PANEL, Tile
from finfarm.solvers.conv.layout import Packed, Staging
from finfarm.solvers.conv.shape import per_axis
from finfarm.solvers.sizes import Macros, Size

MAX_CHUNKS = 512  # per split, for the reason of matrix_cores.MAX_SUM_LENGTH
MAX_SPLITS_BEFORE_TAIL = 4  # more splits leave few units idle
MIN_TF32_PLANE = 12
REDUCE_THREADS = 256
REDUCE_CLOCKS = 4000  # for starting the second kernel


class ConvHopperWeights(ConvSolver):
    """fp16, bf16 and TF32 backward weights on Hopper: blocks split the pixels, and add up in a fixed order."""

    algorithm = "ImplicitGEMM"
    precedence = 1

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.direction is not Direction.BACKWARD_WEIGHTS:
            return "it computes dw"
        p = HopperConv.of(problem, self.dynamic)
        if p.tf32 and p.dynamic:
            return "its dynamic form takes fp16 and bf16"
        if p.tf32 and prod(p.out) < MIN_TF32_PLANE:
            return f"with TF32 it pads each image to 32 pixels, so it needs at least {MIN_TF32_PLANE}"
        return why_not_hopper(p, target) or Window.forward(p).why_not()

    def space(self, problem: Conv, target: Target) -> list[Params]:
        p = HopperConv.of(problem, self.dynamic)
        estimates = [
            (clocks, {**tile.params, "swapped": swapped, **division, "gather": run})
            for run, swapped in product(gather_runs(p, p.y), (1,) if p.tf32 and not is_planar(p) else (0, 1))
            for tile, division, clocks in _estimates(p, target, run, swapped)
        ]
        return shortlist(estimates, ("groups", "strips", "width", "gather"))

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        p, tile, staging = (
            HopperConv.of(problem, self.dynamic),
            Tile.of(params),
            Staging(dynamic=self.dynamic),
        )
        swapped, splits, gather = params["swapped"], params["splits"], bool(params["gather"])
        planar, chunks = is_planar(p), pixel_panels(p, p.out)
        window, x = Window.forward(p).fetch(p.x, staging, gather and _gathers_x(p))
        dy = Buffer("dy") if gather else plain_map(p, p.y, staging, pads_images(p))
        a, b = (x, dy) if swapped else (dy, x)
        size = p.k * _panels(p)[1] * 64
        # Use enough threads to give every compute unit a few blocks, if there are enough splits.
        wanted = min(splits // 2, 16 * REDUCE_THREADS * target.num_cu // size, 32)
        threads_per_sum = 1 << max(wanted.bit_length() - 1, 0)
        if p.dynamic and not _uses_tma_store(p, splits):
            splits *= ceil_div(chunks, splits * MAX_CHUNKS)
        elif p.dynamic and chunks > MAX_CHUNKS:  # too large for these builds
            return self.plan(problem, target, params | {"splits": 2})
        tiles = _tiles(p, tile, swapped)
        tail = _tail_chunks(chunks, tiles, target.num_cu) if "tail" in params else 0
        whole = splits - ("tail" in params)
        macros: Macros = {
            **window.macros(),
            "TILE_COLUMNS": min(64 * tile.width, round_up(p.k, 32)) if swapped else 64 * tile.width,
            **per_axis(FILTER=(p.filter, 1), DILATION=(p.dilation, 1)),
            "CHANNELS": p.c,
            "FILTERS": p.k,
            "A_ALONG_K": planar or isinstance(a, Buffer),
            "B_ALONG_K": pads_images(p) or isinstance(b, Buffer),
            "RESULT_LAST": p.w_last or prod(p.filter) == 1,
            "SWAPPED": swapped,
            "SPLITS": Size(splits),
            "SPLIT_CHUNKS": Size((chunks - tail) // whole),
            "LONGER_SPLITS": Size((chunks - tail) % whole),  # which have one chunk more
            "TAIL_CHUNKS": tail,
            "THREADS_PER_SUM": threads_per_sum,
        }
        tiles *= splits
        if _uses_tma_store(p, params["splits"]):
            dw = filters_map(p, Packed(Buffer("dw"), p.c))
            multiply = tile.launch("weights", macros, tiles, (a, b, dw), target, p.dynamic)
            return Plan((*staging.steps(), multiply), staging.workspace)
        partials = staging.reserve(4 * splits * size)
        multiply = tile.launch("weights", macros, tiles, (a, b, partials), target, p.dynamic)
        grid = (ceil_div(size // 4 * threads_per_sum, REDUCE_THREADS), 1, 1)
        reduce = Launch(
            multiply.build,
            "finfarm_conv_hopper_weights_sum",
            grid,
            REDUCE_THREADS,
            (partials, Buffer("dw"), *multiply.args[3:]),
            early=True,
        )
        return Plan((*staging.steps(), multiply, reduce), staging.workspace)


class ConvHopperWeightsDynamic(ConvHopperWeights):
    """ConvHopperWeights with the batch and the image's sizes as arguments."""

    dynamic = True


def _splits(chunks: int, tiles: int, units: int) -> list[int]:
    """The split counts that fill the chip a whole number of times, or half a time less."""
    fewest = ceil_div(chunks, MAX_CHUNKS)
    rounds = ceil_div(tiles * fewest, units)
    filling = (int(times * units) // tiles for times in (rounds - 0.5, rounds, rounds + 1))
    return sorted({min(max(count, fewest), chunks) for count in filling})


def _tail_chunks(chunks: int, tiles: int, units: int) -> int:
    """The length of a last split that keeps the units left over as busy as the others, or 0 if none would help."""
    whole, left_over = divmod(units, tiles)
    if not whole or not tiles / 4 <= left_over or chunks > whole * MAX_CHUNKS:
        return 0
    return chunks // (whole * ceil_div(tiles, left_over) + 1)


def _estimates(p: HopperConv, target: Target, run: int, swapped: int) -> Iterator[tuple[Tile, Params, float]]:
    """The tiles and splits worth trying, with rough times."""
    units, chunks, panels = target.num_cu, pixel_panels(p, p.out), prod(_panels(p))
    both = _gathers_x(p)
    copied = (p.x, p.y) if not run else () if both else (p.x,)
    copying = sum(copy_clocks(p, tensor, target) for tensor in copied)
    for tile in Tile.every(target, run):
        if tile.outgoing > 1 or (p.tf32 and not is_planar(p) and not tile.has_spare_registers):
            continue
        gathered = tile.height + tile.width if both else tile.width if swapped else tile.height
        tiles, chunk = _tiles(p, tile, swapped), tile.chunk_clocks(run, gathered)
        divisions = [
            ({"splits": splits}, ceil_div(tiles * splits, units), ceil_div(chunks, splits))
            for splits in _splits(chunks, tiles, units)
        ]
        if (
            not p.dynamic
            and units // tiles <= MAX_SPLITS_BEFORE_TAIL
            and (tail := _tail_chunks(chunks, tiles, units))
        ):
            divisions.append(
                ({"splits": units // tiles + 1, "tail": 1}, 1, ceil_div(chunks - tail, units // tiles))
            )
        for division, rounds, length in divisions:
            splits, work = division["splits"], rounds * (length * chunk + 1500)
            memory = p.traffic / PANEL * MEMORY_CLOCKS / min(tiles * splits / 0.7, units)
            partials = 2 * splits * panels / units * MEMORY_CLOCKS
            reducing = 0 if _uses_tma_store(p, splits) else (2 if swapped else 3) * partials + REDUCE_CLOCKS
            yield tile, division, max(work, memory) + 0.1 * work + reducing + copying


def _gathers_x(p: HopperConv) -> bool:
    """Whether x is gathered whenever dy is."""
    return not p.x_last and max(p.filter) == 1 and Window.forward(p).pointwise


def _panels(p: HopperConv) -> tuple[int, int]:
    """The panels along dy's channels, and along x's channels and taps."""
    return ceil_div(p.k, 64), prod(p.filter) * ceil_div(p.c, 64)


def _tiles(p: HopperConv, tile: Tile, swapped: int) -> int:
    down, across = _panels(p)[:: -1 if swapped else 1]
    return ceil_div(down, tile.height) * ceil_div(across, tile.width)


def _uses_tma_store(p: HopperConv, splits: int) -> bool:
    """Whether TMA stores the sums directly to dw."""
    return splits == 1 and (p.w_last or prod(p.filter) == 1) and p.c % 8 == 0 and not p.tf32
