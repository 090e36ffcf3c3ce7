"""Forward and backward-data convolution with wgmma and TMA."""

from dataclasses import dataclass
from itertools import product
from math import gcd, prod
from operator import mod

from finfarm.core import Target
from finfarm.core.plan import Buffer, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, Solver, ceil_div, kernel_build
from finfarm.solvers.conv.equivalent import as_equivalent_conv
from finfarm.solvers.conv.estimate import shortlist
from finfarm.solvers.conv.hopper.maps import MAX_STEP, Sizes, Window, filters_map, plain_map
from finfarm.solvers.conv.hopper.problem import (
    copy_clocks,
    gather_runs,
    is_planar,
    pixel_panels,
    why_not_hopper,
)
from finfarm.solvers.conv.hopper.tile import MEMORY_CLOCKS, PANEL, Tile
from finfarm.solvers.conv.layout import Staging
from finfarm.solvers.conv.shape import comma_separated, in_3d, per_axis, source_and_target

MAX_TAPS = 1024


@dataclass(frozen=True)
class Phases:
    """A phase is the result's pixels `spacing` apart. `taps` maps its first pixel to (tap number, source shift)."""

    window: Window
    spacing: Sizes
    taps: dict[Sizes, list[tuple[int, Sizes]]]
    writes_zeros: bool = False  # see the kernel's WRITE_ZEROS

    @staticmethod
    def of(p: Conv) -> "Phases":
        reaches = list(
            enumerate(product(*(range(0, f * d, d) for f, d in zip(p.filter, p.dilation, strict=True))))
        )
        if p.direction is Direction.FORWARD:
            return Phases(Window.forward(p), (1,) * p.dims, {(0,) * p.dims: reaches})
        # dx[stride · i + first] takes dy[i + shift] where first + pad − reach = stride · shift.
        found = {
            number: [
                divmod(reach - pad, stride) for reach, pad, stride in zip(at, p.pad, p.stride, strict=True)
            ]
            for number, at in reaches
        }
        shifts = [[-axes[axis][0] for axes in found.values()] for axis in range(p.dims)]
        lower = tuple(map(min, shifts))
        taps: dict[Sizes, list[tuple[int, Sizes]]] = {first: [] for first in product(*map(range, p.stride))}
        for number, axes in found.items():
            shift = tuple(-back - low for (back, _), low in zip(axes, lower, strict=True))
            taps[tuple(first for _, first in axes)].append((number, shift))
        pixel_grid = tuple(map(ceil_div, p.image, p.stride))
        reach = tuple(max(axis) - min(axis) for axis in shifts)
        window, origin = Window(p.out, pixel_grid, lower, (1,) * p.dims, reach), (0,) * p.dims
        even = not any(map(mod, p.image, p.stride)) and p.stride[-1] in (2, 4, 8)
        if even and not p.x_last and len(taps[origin]) == len(reaches):
            return Phases(window, p.stride, {origin: taps[origin]}, writes_zeros=True)
        return Phases(window, p.stride, taps)

    def macros(self) -> dict[str, int | str]:
        phases, taps = [], list[Sizes]()
        for first, own in self.taps.items():
            phases.append((len(taps), len(own), *in_3d(first, 0)[::-1]))
            taps += [(*in_3d(shift, 0)[::-1], number) for number, shift in own]
        return {
            "PHASE_TABLE": _table(phases),
            "TAP_TABLE": _table(taps),
            **per_axis(SPACING=(self.spacing, 1)),
        }


def _table(rows: list[Sizes]) -> str:
    return ", ".join(f"{{{comma_separated(*row)}}}" for row in rows)


class ConvHopperData(Solver[Conv]):
    """fp16 and bf16 forward and backward data on Hopper: a wgmma pipeline whose operands TMA loads tap by tap.

    It reads channels-first 1×1 layers in place, and others through a copy. It writes either layout directly.
    """

    kind = Conv
    algorithm = "ImplicitGEMM"
    precedence = 1

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return "it computes y and dx"
        p = as_equivalent_conv(problem)
        if reason := why_not_hopper(p, target):
            return reason
        if prod(p.filter) > MAX_TAPS or max(p.stride) > MAX_STEP:
            return f"it takes up to {MAX_TAPS} taps, and strides up to {MAX_STEP}"
        return Phases.of(p).window.why_not()

    def space(self, problem: Conv, target: Target) -> list[Params]:
        p = as_equivalent_conv(problem)
        phases = Phases.of(p)
        source, result = source_and_target(p)
        chunks = prod(p.filter) * ceil_div(source.shape[1], 64) / len(phases.taps)

        def clocks(tile: Tile, run: int) -> float:
            tiles, panels = _tiles(p, phases, tile), tile.height * tile.width
            products = chunks * tile.chunk_clocks(run, tile.height) * (1.1 if tile.stages(target) < 4 else 1)
            unbuffered = panels - tile.groups * tile.outgoing
            each = products + 60 * panels + 300 * unbuffered
            memory = p.traffic / PANEL / tiles * MEMORY_CLOCKS
            copying = 0 if run else copy_clocks(p, source, target)
            return ceil_div(tiles, target.num_cu) * (max(each, memory) + 0.1 * each + 300) + copying

        estimates = [
            (clocks(tile, run), {**vars(tile), "gather": run})
            for run in (gather_runs(p, source) if phases.window.pointwise else (0,))
            for tile in Tile.every(target, run)
            if tile.width <= ceil_div(result.shape[1], 64)
        ]
        return shortlist(estimates, ("groups", "strips", "width", "gather"))

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        p, tile, staging = as_equivalent_conv(problem), Tile.of(params), Staging()
        phases, planar, forward = Phases.of(p), is_planar(p), p.direction is Direction.FORWARD
        source, result = source_and_target(p)
        window, pixels = phases.window.fetch(source, staging, planar, bool(params["gather"]))
        filters = filters_map(staging.channels_last(p.w), p)

        channels, plane, dense = result.shape[1], prod(result.shape[2:]), max(phases.spacing) == 1
        last = result.channels_last or plane == 1
        tma_store = planar or (last and dense and channels % 8 == 0)
        run = channels if last else plane if dense else 1
        macros = {
            **window.macros(p, planar),
            **phases.macros(),
            **per_axis(RESULT=(result.shape[2:], 1)),
            "TERMS": source.shape[1],
            "CHANNELS": channels,
            "A_ALONG_K": not (planar or params["gather"]),
            "B_ALONG_K": forward,
            "RESULT_LAST": last,
            "WRITE_ZEROS": phases.writes_zeros,
            "VECTOR": gcd(window.pixel_grid[-1], 8 // p.stride[-1]) if phases.writes_zeros else gcd(run, 8),
        }
        out = plain_map(result, staging, planar) if tma_store else Buffer(result.name)
        build = kernel_build("conv/hopper/data.hip", macros)
        launch = tile.launch(
            build, "finfarm_conv_hopper_data", _tiles(p, phases, tile), (pixels, filters, out), target
        )
        return Plan((*staging.steps(), launch), staging.workspace)


def _tiles(p: Conv, phases: Phases, tile: Tile) -> int:
    channels = p.k if p.direction is Direction.FORWARD else p.c
    rows = ceil_div(pixel_panels(p, phases.window.pixel_grid), tile.height)
    return rows * len(phases.taps) * ceil_div(channels, 64 * tile.width)
