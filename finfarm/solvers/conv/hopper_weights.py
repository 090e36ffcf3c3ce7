"""Backward weights with wgmma and TMA."""

from math import prod

from finfarm.backends.plan import Buffer, Launch, Plan
from finfarm.problems import Conv, Direction, Target
from finfarm.solvers.base import Params, Solver, ceil_div
from finfarm.solvers.conv import hopper
from finfarm.solvers.conv.hopper import Tile, Window
from finfarm.solvers.conv.layout import Packed, Staging

MAX_CHUNKS = 512  # a split; matrix cores truncate their sums, and over a longer one the bias would show
REDUCE_THREADS = 256
REDUCE_CLOCKS = 4000  # for starting the second kernel


class ConvHopperWeights(Solver[Conv]):
    """Splits the pixels among blocks, and adds the splits in a fixed order, so it is deterministic."""

    kind = Conv
    algorithm = "ImplicitGEMM"
    precedence = 1

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.direction is not Direction.BACKWARD_WEIGHTS:
            return "it computes dw"
        p = hopper.simplified(problem)
        return hopper.why_not(p, target) or Window.forward(p).why_not()

    def space(self, problem: Conv, target: Target) -> list[Params]:
        p = hopper.simplified(problem)
        chunks, estimates = hopper.pixel_panels(p, p.out), []
        for tile in Tile.every():
            for swapped in (0, 1):
                tiles = _tiles(p, tile, swapped)
                fewest = ceil_div(chunks, MAX_CHUNKS)
                rounds = ceil_div(tiles * fewest, target.num_cu)
                filling = (
                    int(share * target.num_cu) // tiles for share in (rounds - 0.5, rounds, rounds + 1)
                )
                for splits in sorted({min(max(count, fewest), chunks) for count in filling}):
                    work = ceil_div(tiles * splits, target.num_cu) * (
                        ceil_div(chunks, splits) * tile.chunk_clocks + 1500
                    )
                    memory = (
                        p.traffic
                        / hopper.PANEL
                        / min(tiles * splits, 0.7 * target.num_cu)
                        * 0.7
                        * hopper.MEMORY_CLOCKS
                    )
                    partials = 2 * splits * prod(_panels(p)) / target.num_cu * hopper.MEMORY_CLOCKS
                    adding = 0 if _sent(p, splits) else (2 if swapped else 3) * partials + REDUCE_CLOCKS
                    shape = {"groups": tile.groups, "strips": tile.strips, "width": tile.width}
                    estimates.append(
                        (
                            max(work, memory) + 0.1 * work + adding,
                            {**shape, "swapped": swapped, "splits": splits},
                        )
                    )
        return [params for _, params in sorted(estimates, key=lambda pair: pair[0])[: hopper.MAX_SPACE]]

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        p, tile, staging = hopper.simplified(problem), Tile.of(params), Staging()
        swapped, splits, planar = params["swapped"], params["splits"], hopper.is_planar(p)
        window, x_map = Window.forward(p).fetch(p.x, staging, planar)
        dy_map = hopper.plain_map(p.y, staging, planar)
        sent, size = _sent(p, splits), p.k * _panels(p)[1] * 64
        # Enough threads for every compute unit to have a few blocks, as far as there are splits to share.
        wanted = min(splits // 2, 16 * REDUCE_THREADS * target.num_cu // size, 32)
        sharers = 1 << max(wanted.bit_length() - 1, 0)
        macros = {
            **window.macros(p, planar),
            **hopper.per_axis(FILTER=(p.filter, 1), DILATION=(p.dilation, 1)),
            "CHANNELS": p.c,
            "FILTERS": p.k,
            "A_ALONG_K": planar,
            "B_ALONG_K": planar,
            "RESULT_LAST": p.w_last or prod(p.filter) == 1,
            "SWAPPED": swapped,
            "SPLITS": splits,
            "SENT": sent,
            "SHARERS": sharers,
        }
        partials = Buffer(None) if sent else staging.reserve(4 * splits * size)
        out = hopper.filters_map(Packed(Buffer("dw"), p.c), p) if sent else dy_map
        args = (*((x_map, dy_map) if swapped else (dy_map, x_map)), out, partials)
        tiles = _tiles(p, tile, swapped) * splits
        launches = [tile.launch("conv/hopper_weights.hip", "correlate", macros, tiles, args, target)]
        if not sent:
            grid = (ceil_div(size // 4 * sharers, REDUCE_THREADS), 1, 1)
            launches.append(
                Launch(
                    launches[0].build, "reduce", grid, REDUCE_THREADS, (partials, Buffer("dw")), early=True
                )
            )
        return Plan((*staging.steps(), *launches), staging.workspace)


def _panels(p: Conv) -> tuple[int, int]:
    """Across dy, and across x."""
    return ceil_div(p.k, 64), prod(p.filter) * ceil_div(p.c, 64)


def _tiles(p: Conv, tile: Tile, swapped: int) -> int:
    down, across = _panels(p)[:: -1 if swapped else 1]
    return ceil_div(down, tile.height) * ceil_div(across, tile.width)


def _sent(p: Conv, splits: int) -> bool:
    """Whether the sums go straight to dw."""
    return splits == 1 and (p.w_last or prod(p.filter) == 1) and p.c % 8 == 0
