"""Backward weights with wgmma and TMA."""

from collections.abc import Iterator
from itertools import product
from math import prod

from finfarm.core import RefusedError, Target
from finfarm.core.plan import Buffer, Launch, Plan, TensorMap
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, combinations, round_up
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.estimate import shortlist
from finfarm.solvers.conv.hopper.maps import Window, filters_map, plain_map
from finfarm.solvers.conv.hopper.problem import (
    HopperConv,
    can_pad,
    copy_clocks,
    fetch_clocks,
    gather_runs,
    is_planar,
    pads_images,
    pixel_panels,
    why_not_hopper,
)
from finfarm.solvers.conv.hopper.tile import FAMILY, LAUNCH_CLOCKS, MEMORY_CLOCKS, PANEL, Tile
from finfarm.solvers.conv.layout import Packed, Staging
from finfarm.solvers.conv.shape import per_axis
from finfarm.solvers.sizes import Macros, Size

MAX_CHUNKS = 512  # per split, for the reason of matrix_cores.MAX_SUM_LENGTH
MAX_SPLITS_BEFORE_TAIL = 4  # more splits leave few units idle
MIN_TF32_PLANE = 12
REDUCE_THREADS = 256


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
            (clocks, {**vars(tile), "swapped": swapped, **division, "gather": run, **padding})
            for run, swapped in product(gather_runs(p, p.y), (1,) if p.tf32 and not is_planar(p) else (0, 1))
            for padding in _paddings(p, run)
            for tile, division, clocks in _estimates(p, target, run, swapped, padding)
        ]
        return shortlist(estimates, FAMILY)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        p = HopperConv.of(problem, self.dynamic)
        tile, staging = Tile.of(params), Staging(dynamic=self.dynamic)
        swapped, splits, gather = params["swapped"], params["splits"], bool(params["gather"])
        planar, chunks = is_planar(p), pixel_panels(p, p.out)
        window, x = Window.forward(p).fetch(p.x, staging, gather and _gathers_x(p), params["pad_x"])
        dy = Buffer("dy") if gather else plain_map(p, p.y, staging, pads_images(p), params["pad_dy"])
        a, b = (x, dy) if swapped else (dy, x)
        size = p.k * _panels(p)[1] * 64
        # Use enough threads to give every compute unit a few blocks, if there are enough splits.
        wanted = min(splits // 2, 16 * REDUCE_THREADS * target.num_cu // size, 32)
        threads_per_sum = 1 << max(wanted.bit_length() - 1, 0)
        if stores := _uses_tma_store(p, splits):
            if chunks > MAX_CHUNKS:
                raise RefusedError("one split is too few for so many pixels")
        elif p.dynamic:
            splits *= ceil_div(chunks, splits * MAX_CHUNKS)
        tiles = _tiles(p, tile, swapped)
        tail = _tail_chunks(chunks, tiles, target.num_cu) if params["tail"] else 0
        whole = splits - params["tail"]
        macros: Macros = {
            **window.macros(),
            "TILE_COLUMNS": min(64 * tile.width, round_up(p.k, 32)) if swapped else 64 * tile.width,
            **per_axis(FILTER=(p.filter, 1), DILATION=(p.dilation, 1)),
            "CHANNELS": p.c,
            "X_OVERLAP": -x.shape[0] % 64 if isinstance(x, TensorMap) and not planar and p.c > 64 else 0,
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
        if stores:
            dw = filters_map(p, Packed(Buffer("dw"), p.c), 64)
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


def _paddings(p: HopperConv, run: int) -> Iterator[Params]:
    """Which operands are copied with their channels padded to whole lines."""
    x = can_pad(p, p.x) and not (run and _gathers_x(p))
    dy = can_pad(p, p.y) and not (run or pads_images(p))
    return combinations(pad_x=range(1 + x), pad_dy=range(1 + dy))


def _divisions(chunks: int, tiles: int, units: int, dynamic: bool) -> Iterator[tuple[Params, int, int]]:
    """The ways to split the chunks, each with its rounds of tiles and a tile's chunks.

    They fill the chip a whole number of times, or half a time less, or once with the help of a tail.
    """
    fewest = ceil_div(chunks, MAX_CHUNKS)
    rounds = ceil_div(tiles * fewest, units)
    filling = (int(times * units) // tiles for times in (rounds - 0.5, rounds, rounds + 1))
    for splits in sorted({min(max(count, fewest), chunks) for count in filling}):
        yield {"splits": splits, "tail": 0}, ceil_div(tiles * splits, units), ceil_div(chunks, splits)
    whole, left_over = divmod(units, tiles)
    worthwhile = not dynamic and fewest <= whole <= MAX_SPLITS_BEFORE_TAIL and 4 * left_over >= tiles
    if worthwhile and (tail := _tail_chunks(chunks, tiles, units)):
        yield {"splits": whole + 1, "tail": 1}, 1, ceil_div(chunks - tail, whole)


def _tail_chunks(chunks: int, tiles: int, units: int) -> int:
    """The length of a last split that keeps the units left over as busy as the others."""
    whole, left_over = divmod(units, tiles)
    return chunks // (whole * ceil_div(tiles, left_over) + 1)


def _estimates(
    p: HopperConv, target: Target, run: int, swapped: int, padding: Params
) -> Iterator[tuple[Tile, Params, float]]:
    """The tiles and splits worth trying, with rough times."""
    units, chunks, panels = target.num_cu, pixel_panels(p, p.out), prod(_panels(p))
    both = _gathers_x(p)
    pad_x, pad_dy = padding["pad_x"], padding["pad_dy"]
    copying = 0 if run and both else copy_clocks(p, p.x, target, pad_x)
    copying += 0 if run else copy_clocks(p, p.y, target, pad_dy)
    fetches = [
        fetch_clocks(p, p.k, pad_dy or pads_images(p)),
        fetch_clocks(p, p.c, pad_x or is_planar(p) or p.c > 64),
    ]
    if swapped:
        fetches.reverse()
    for tile in Tile.every(target, run):
        if tile.outgoing > 1 or (p.tf32 and not is_planar(p) and not tile.has_spare_registers):
            continue
        gathered = tile.height + tile.width if both else tile.width if swapped else tile.height
        tiles, chunk = _tiles(p, tile, swapped), tile.chunk_clocks(run, gathered, fetches)
        for division, rounds, length in _divisions(chunks, tiles, units, p.dynamic):
            splits, work = division["splits"], rounds * (length * chunk + 1500)
            memory = p.traffic / PANEL * MEMORY_CLOCKS / min(tiles * splits / 0.7, units)
            partials = 2 * splits * panels / units * MEMORY_CLOCKS
            reducing = 0 if _uses_tma_store(p, splits) else (2 if swapped else 3) * partials + LAUNCH_CLOCKS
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
