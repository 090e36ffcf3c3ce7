"""Forward and backward-data convolution with wgmma and TMA."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, prod
from operator import mod

from finfarm.core import Target
from finfarm.core.plan import Argument, Buffer, Launch, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, kernel_build, round_up
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.equivalent import as_equivalent_conv
from finfarm.solvers.conv.estimate import shortlist
from finfarm.solvers.conv.hopper.maps import (
    MAX_STEP,
    Sizes,
    Window,
    filters_map,
    plain_map,
    transposed_filters_map,
)
from finfarm.solvers.conv.hopper.problem import (
    copy_clocks,
    gather_runs,
    is_planar,
    line,
    pixel_panels,
    why_not_hopper,
)
from finfarm.solvers.conv.hopper.tile import FETCH_CLOCKS, MEMORY_CLOCKS, PANEL, Operand, Tile
from finfarm.solvers.conv.layout import Staging
from finfarm.solvers.conv.shape import comma_separated, in_3d, per_axis, source_and_target
from finfarm.solvers.conv.splits import sum_splits

MAX_TAPS = 1024
MIN_SPLIT_CHUNKS = 4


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
        even = (
            not any(map(mod, p.image, p.stride))
            and p.stride[-1] * p.dtype.size in (4, 8, 16)
            and p.stride[-1] > 1
        )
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


class ConvHopperData(ConvSolver):
    """fp16, bf16 and TF32 forward and backward data on Hopper: a wgmma pipeline that TMA loads tap by tap.

    It reads channels-first 1×1 layers in place, and others through a copy. It writes either layout directly.
    """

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
        gemm = Product(as_equivalent_conv(problem), target)
        estimates = [(gemm.clocks(tile, run), {**vars(tile), "gather": run}) for tile, run in gemm.choices()]
        return shortlist(estimates, ("groups", "strips", "width", "gather"))

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        gemm = Product(as_equivalent_conv(problem), target)
        return gemm.plan(Tile.of(params), bool(params["gather"]), params.get("splits", 1))


class ConvHopperSplitK(ConvHopperData):
    """ConvHopperData for few pixels with long sums. Blocks divide the terms, and a second kernel adds them up."""

    precedence = 0

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if reason := super().why_not(problem, target):
            return reason
        if problem.direction is Direction.BACKWARD_DATA and max(as_equivalent_conv(problem).stride) > 1:
            return "it takes backward data only without a stride"
        return (
            None
            if self.space(problem, target)
            else "the tiles fill the chip, or the sums are too short to split"
        )

    def space(self, problem: Conv, target: Target) -> list[Params]:
        gemm = Product(as_equivalent_conv(problem), target)
        estimates = [
            (gemm.clocks(tile, run, splits), {**vars(tile), "gather": run, "splits": splits})
            for tile, run in gemm.choices()
            if tile.outgoing == problem.dtype.size // 2  # the fewest, since it needs no store buffers
            for splits in gemm.split_counts(tile)
        ]
        return shortlist(estimates, ("groups", "strips", "width", "gather"))


class Product:
    """A problem as data.hip's matrix product."""

    def __init__(self, p: Conv, target: Target) -> None:
        self.p, self.target, self.phases = p, target, Phases.of(p)
        self.source, self.result = source_and_target(p)
        self.channels, self.plane = self.result.shape[1], prod(self.result.shape[2:])
        self.dense = max(self.phases.spacing) == 1
        self.last = self.result.channels_last or self.plane == 1
        self.chunks = (
            prod(p.filter) * ceil_div(self.source.shape[1], line(p)) / len(self.phases.taps)
        )  # per tile

    def choices(self) -> Iterator[tuple[Tile, int]]:
        """Each tile, with each way to load the source."""
        p = self.p
        for run in gather_runs(p, self.source) if self.phases.window.pointwise else (0,):
            for tile in Tile.every(self.target, run, p.dtype.size // 2):
                if tile.width <= ceil_div(self.channels, 64) and (
                    tile.has_spare_registers or not (p.tf32 and is_planar(p))
                ):
                    yield tile, run

    def tiles(self, tile: Tile) -> int:
        rows = ceil_div(pixel_panels(self.p, self.phases.window.pixel_grid), tile.height)
        return rows * len(self.phases.taps) * ceil_div(self.channels, 64 * tile.width)

    def split_counts(self, tile: Tile) -> list[int]:
        """Those that fill the chip once or half, if there are too few tiles to fill it."""
        filling = self.target.num_cu // self.tiles(tile)
        counts = {min(count, int(self.chunks) // MIN_SPLIT_CHUNKS) for count in (filling, filling // 2)}
        return sorted(count for count in counts if count > 1)

    def clocks(self, tile: Tile, run: int, splits: int = 1) -> float:
        p, target, tiles = self.p, self.target, self.tiles(tile) * splits
        panels = tile.height * tile.width * p.dtype.size // 2
        stalls = 1.1 if tile.stages(target) < 4 else 1
        products = self.chunks / splits * tile.chunk_clocks(run, tile.height) * stalls
        each = products + 60 * panels + 300 * (panels - tile.groups * tile.outgoing)
        memory = p.traffic / PANEL / tiles * MEMORY_CLOCKS
        copying = 0 if run else copy_clocks(p, self.source, target)
        partials = (
            0 if splits == 1 else 2 * 4 * splits * self.result.size / PANEL * FETCH_CLOCKS / target.num_cu
        )
        return ceil_div(tiles, target.num_cu) * (max(each, memory) + 0.1 * each + 300) + copying + partials

    def plan(self, tile: Tile, gather: bool, splits: int) -> Plan:
        p, phases, staging = self.p, self.phases, Staging()
        window, pixels = phases.window.fetch(p, self.source, staging, gather)
        transposes = p.tf32 and p.direction is Direction.BACKWARD_DATA  # wgmma cannot transpose a TF32 B
        filters = (
            transposed_filters_map(p, staging) if transposes else filters_map(p, staging.channels_last(p.w))
        )
        macros: dict[str, int | str] = {
            **window.macros(p),
            **phases.macros(),
            **per_axis(RESULT=(self.result.shape[2:], 1)),
            "TERMS": self.source.shape[1],
            "CHANNELS": self.channels,
            "TILE_COLUMNS": min(64 * tile.width, round_up(self.channels, 32)),
            "A_ALONG_K": not (is_planar(p) or gather),
            "B_ALONG_K": p.direction is Direction.FORWARD or transposes,
            "RESULT_LAST": self.last,
            "WRITE_ZEROS": phases.writes_zeros,
            "VECTOR": self._vector(),
            "SPLITS": splits,
        }
        after: tuple[Launch, ...] = ()
        if splits > 1:
            partials = staging.reserve(4 * splits * self.result.size)
            outputs: tuple[Argument, ...] = (partials,)
            after = (sum_splits(p, partials, splits, self.target),)
        else:
            outputs = (self._output(staging), *epilogue_arguments(p))
            macros |= epilogue_macros(p)
            if p.epilogue.add:
                macros["RESIDUAL_TRANSPOSED"] = in_place = self._planes_are_boxes()
                residual = replace(self.result, name="residual")
                outputs += (replace(plain_map(p, residual, staging, in_place), tf32=False),)
        build, args = kernel_build("conv/hopper/data.hip", macros), (pixels, filters, *outputs)
        launch = tile.launch(build, "finfarm_conv_hopper_data", self.tiles(tile) * splits, args, self.target)
        return Plan((*staging.steps(), launch, *after), staging.workspace)

    def _planes_are_boxes(self) -> bool:
        """Whether the result is channels-first, and no line of a panel continues into the next image."""
        return is_planar(self.p) or (not self.last and self.dense and self.plane % line(self.p) == 0)

    def _output(self, staging: Staging) -> Operand:
        """A tensor map if TMA can store the result."""
        rows_are_boxes = self.last and self.dense and self.channels * self.p.dtype.size % 16 == 0
        if not (rows_are_boxes or self._planes_are_boxes()):
            return Buffer(self.result.name)
        return replace(plain_map(self.p, self.result, staging, not self.last), tf32=False)

    def _vector(self) -> int:
        """The elements in one store, without TMA."""
        widest = 16 // self.p.dtype.size
        if self.phases.writes_zeros:
            return gcd(self.phases.window.pixel_grid[-1], widest // self.p.stride[-1])
        return gcd(self.channels if self.last else self.plane if self.dense else 1, widest)
