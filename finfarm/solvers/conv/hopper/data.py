"""Forward and backward-data convolution with wgmma and TMA."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd, prod

from finfarm.core import RefusedError, Target
from finfarm.core.plan import Argument, Buffer, Launch, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, round_up
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.equivalent import as_equivalent_conv
from finfarm.solvers.conv.estimate import shortlist
from finfarm.solvers.conv.hopper.maps import (
    MAX_STEP,
    filters_map,
    pixel_multiple,
    plain_map,
    transposed_filters_map,
)
from finfarm.solvers.conv.hopper.phases import Phases
from finfarm.solvers.conv.hopper.problem import (
    HopperConv,
    can_pad,
    copy_clocks,
    fetch_clocks,
    gather_runs,
    is_planar,
    line,
    pixel_panels,
    why_not_hopper,
)
from finfarm.solvers.conv.hopper.tile import (
    FAMILY,
    FETCH_CLOCKS,
    LAUNCH_CLOCKS,
    MEMORY_CLOCKS,
    PANEL,
    Operand,
    Tile,
)
from finfarm.solvers.conv.layout import Staging
from finfarm.solvers.conv.shape import per_axis, source_and_target
from finfarm.solvers.conv.splits import sum_splits
from finfarm.solvers.sizes import Macros, Size

MAX_TAPS = 1024
MIN_SPLIT_CHUNKS = 4
DYNAMIC_TILES = ((6, 1), (6, 2), (3, 3))  # height and width. TF32's store buffers may leave no room for them


class ConvHopperData(ConvSolver):
    """fp16, bf16 and TF32 forward and backward data on Hopper: a wgmma pipeline that TMA loads tap by tap.

    It reads channels-first 1×1 layers in place, and others through a copy. It writes either layout directly.
    """

    algorithm = "ImplicitGEMM"
    precedence = 1

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return "it computes y and dx"
        p = HopperConv.of(problem, self.dynamic)
        if reason := why_not_hopper(p, target):
            return reason
        if prod(p.filter) > MAX_TAPS or max(p.stride) > MAX_STEP:
            return f"it takes up to {MAX_TAPS} taps, and strides up to {MAX_STEP}"
        return Phases.of(p).window.why_not()

    def space(self, problem: Conv, target: Target) -> list[Params]:
        p = HopperConv.of(problem, self.dynamic)
        gemms = [Product(p, target, shares_taps=False)]
        if gemms[0].phases.taps_can_share and not p.epilogue.add:  # a residual needs the stages' room for A
            gemms.append(Product(p, target, shares_taps=True))
        return shortlist([(gemm.clocks(each), each) for gemm in gemms for each in gemm.choices()], FAMILY)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        return Product(HopperConv.of(problem, self.dynamic), target, params["row_taps"] > 1).plan(params)


class ConvHopperDataDynamic(ConvHopperData):
    """ConvHopperData with the batch and the image's sizes as arguments. Its tile's height follows the size."""

    dynamic = True


class ConvHopperSplitK(ConvHopperData):
    """ConvHopperData for few pixels with long sums. Blocks divide the terms, and a second kernel adds them up."""

    precedence = 0

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if reason := super().why_not(problem, target):
            return reason
        if problem.direction is Direction.BACKWARD_DATA and max(as_equivalent_conv(problem).stride) > 1:
            return "it takes backward data only without a stride"
        if not self.space(problem, target):
            return "the tiles fill the chip, or the sums are too short to split"
        return None

    def space(self, problem: Conv, target: Target) -> list[Params]:
        gemm = Product(HopperConv.of(problem, self.dynamic), target, shares_taps=False)
        configurations = [
            params | {"splits": splits}
            for params in gemm.choices()
            if params["outgoing"] == problem.dtype.size // 2  # the fewest, since it uses no store buffers
            for splits in gemm.split_counts(Tile.of(params))
        ]
        return shortlist([(gemm.clocks(params), params) for params in configurations], FAMILY)


class Product:
    """A problem as data.hip's matrix product. `shares_taps` is the kernel's ROW_TAPS > 1."""

    def __init__(self, p: HopperConv, target: Target, shares_taps: bool) -> None:
        self.p, self.target, self.shares_taps = p, target, shares_taps
        self.phases = Phases.of(p).with_shared_taps() if shares_taps else Phases.of(p)
        self.source, self.result = source_and_target(p)
        self.channels, self.plane = self.result.shape[1], prod(self.result.shape[2:])
        self.panels = pixel_panels(p, self.phases.window.pixel_grid)
        self.dense = max(self.phases.spacing) == 1
        self.backward = p.direction is Direction.BACKWARD_DATA
        self.a_in_registers = p.tf32 and is_planar(p)
        self.last = self.result.channels_last or (not p.dynamic and self.plane == 1)
        chunks = prod(p.filter) * ceil_div(self.source.shape[1], line(p))
        self.chunks = chunks / len(self.phases.taps)  # of an average tile

    def choices(self) -> Iterator[Params]:
        """Each tile, with each way to load the operands."""
        p, row_taps = self.p, self.p.filter[-1] if self.shares_taps else 1
        for run in gather_runs(p, self.source) if self.phases.window.pointwise else (0,):
            for tile in Tile.every(self.target, run, p.dtype.size // 2, row_taps):
                fits = tile.has_spare_registers or not self.a_in_registers
                if p.dynamic:  # others can win on the tuned size, but only these adapt well to the rest
                    fits &= (tile.height, tile.width) in DYNAMIC_TILES or (p.tf32 and tile.height == 4)
                if fits and tile.width <= ceil_div(self.channels, 64):
                    yield from ({**vars(tile), "gather": run, **each} for each in self._paddings(run))

    def _paddings(self, run: int) -> Iterator[Params]:
        """Which operands are copied with their channels padded to whole lines."""
        filters = int(self.p.c % line(self.p) > 0 or (self.backward and self.p.k % line(self.p) > 0))
        source = int(not run and can_pad(self.p, self.source))
        for pad_filters, pad_source in sorted({(0, 0), (filters, 0), (filters, source)}):
            yield {"pad_filters": pad_filters, "pad_source": pad_source}

    def _across(self, tile: Tile) -> int:
        """The tiles that have the same pixels."""
        return len(self.phases.taps) * ceil_div(self.channels, 64 * tile.width)

    def _height(self, tile: Tile) -> int:
        if not self.p.dynamic:
            return tile.height
        return tile.balanced_height(self.panels, self._across(tile), self.target)

    def _last_round(self, tile: Tile) -> tuple[int, int]:
        return (0, 0) if self.p.dynamic else tile.last_round(self.panels, self._across(tile), self.target)

    def tiles(self, tile: Tile) -> int:
        full_rows, last_height = self._last_round(tile)
        other_rows = ceil_div(self.panels - full_rows * tile.height, last_height or self._height(tile))
        return (full_rows + other_rows) * self._across(tile)

    def split_counts(self, tile: Tile) -> list[int]:
        """Those that fill the chip once or half, if there are too few tiles to fill it."""
        filling = self.target.num_cu // self.tiles(tile)
        counts = {min(count, int(self.chunks) // MIN_SPLIT_CHUNKS) for count in (filling, filling // 2)}
        return sorted(count for count in counts if count > 1)

    def _transposes(self, pad_filters: int) -> bool:
        """Whether backward data copies the filters with the terms innermost. wgmma cannot transpose a TF32 B."""
        return self.backward and bool(self.p.tf32 or pad_filters)

    def _filter_clocks(self, pad_filters: int) -> float:
        """For a panel of B. If it runs across the terms, TMA supplies zeros for the last terms and channels."""
        terms = fetch_clocks(self.p, self.source.shape[1], pad_filters)
        if not self.backward or self._transposes(pad_filters):
            return terms
        return terms + fetch_clocks(self.p, self.channels, 0) - FETCH_CLOCKS

    def clocks(self, params: Params) -> float:
        p, target, tile = self.p, self.target, Tile.of(params)
        run, splits, height = params["gather"], params.get("splits", 1), self._height(tile)
        tiles, panels = self.tiles(tile) * splits, height * tile.width * p.dtype.size // 2
        stalls = 1.1 if tile.stages(target) < 4 else 1
        pad_source, pad_filters = params["pad_source"], params["pad_filters"]
        fetches = (
            fetch_clocks(p, self.source.shape[1], pad_source or is_planar(p)),
            self._filter_clocks(pad_filters),
        )
        chunk = tile.chunk_clocks(run, height, fetches, height)
        if self.a_in_registers:  # which makes A's panels cost twice as much, and so narrow tiles slow
            chunk = max(chunk, FETCH_CLOCKS * (2 * height + tile.width))
        products = self.chunks / splits * chunk * stalls
        each = products + 60 * panels + 300 * max(panels - tile.groups * tile.outgoing, 0)
        memory = p.traffic / PANEL / tiles * MEMORY_CLOCKS
        copying = 0 if run else copy_clocks(p, self.source, target, pad_source)
        if pad_filters and not copying:
            copying = LAUNCH_CLOCKS
        partials = (splits > 1) * 2 * 4 * splits * self.result.size / PANEL * MEMORY_CLOCKS / target.num_cu
        last_height = self._last_round(tile)[1] or height
        rounds = ceil_div(tiles, target.num_cu) - (height - last_height) / (height + 0.75)
        return rounds * (max(each, memory) + 0.1 * each + 300) + copying + partials

    def plan(self, params: Params) -> Plan:
        p, phases, staging = self.p, self.phases, Staging(dynamic=self.p.dynamic)
        tile, gather, splits = Tile.of(params), bool(params["gather"]), params.get("splits", 1)
        if self.shares_taps and (reason := phases.window.why_not()):
            raise RefusedError(reason)
        window, pixels = phases.window.fetch(self.source, staging, gather, params["pad_source"])
        transposes, rows = self._transposes(params["pad_filters"]), 64
        if (along_terms := transposes or not self.backward) and self.channels < 64 * tile.width:
            rows = round_up(ceil_div(self.channels, tile.width), 8)
        if transposes:
            filters = transposed_filters_map(p, staging, params["pad_filters"], rows)
        else:
            packed = staging.channels_last(p.w, multiple=pixel_multiple(params["pad_filters"]))
            filters = filters_map(p, packed, rows)
        full_rows, last_height = self._last_round(tile)
        macros: Macros = {
            **window.macros(),
            **phases.macros(),
            **per_axis(RESULT=(tuple(map(Size, self.result.shape[2:])), 1)),
            "RESULT_PLANE": Size(self.plane),
            "TERMS": self.source.shape[1],
            "CHANNELS": self.channels,
            "TILE_COLUMNS": min(64 * tile.width, round_up(self.channels, 32)),
            "TAP_SHIFT": p.dilation[-1],
            "A_ALONG_K": not (is_planar(p) or gather),
            "B_ALONG_K": along_terms,
            "B_ROWS": rows,
            "RESULT_LAST": self.last,
            "WRITE_ZEROS": phases.writes_zeros,
            "VECTOR": self._vector(),
            "MISALIGNMENT": self._misalignment(),
            "FULL_ROWS": full_rows,
            "LAST_HEIGHT": last_height,
            "SPLITS": splits,
            "SPLIT_TILES": 1,
        }
        tiles, after = self.tiles(tile), list[Launch]()
        if splits > 1:
            partials = staging.reserve(4 * splits * self.result.size)
            outputs: tuple[Argument, ...] = (partials,)
            macros |= {"SPLIT_TILES": tiles, "RESULT_SIZE": self.result.size}
            after.append(sum_splits(p, partials, splits, self.target))
        else:
            outputs = (self._output(staging), *epilogue_arguments(p))
            macros |= epilogue_macros(p, p.dynamic)
            if p.epilogue.add:
                macros["RESIDUAL_TRANSPOSED"] = in_place = self._planes_are_boxes()
                residual = replace(self.result, name="residual")
                outputs += (replace(plain_map(p, residual, staging, in_place), tf32=False),)
        args, height = (pixels, filters, *outputs), self._height(tile) if p.dynamic else None
        launch = tile.launch("data", macros, tiles * splits, args, self.target, p.dynamic, height)
        return Plan((*staging.steps(), launch, *after), staging.workspace)

    def _planes_are_boxes(self) -> bool:
        """Whether the result is channels-first, and no line of a panel continues into the next image."""
        if self.p.dynamic or self.shares_taps:
            return False
        return is_planar(self.p) or (not self.last and self.dense and self.plane % line(self.p) == 0)

    def _output(self, staging: Staging) -> Operand:
        """A tensor map if TMA can store the result."""
        whole_vectors = self.channels * self.p.dtype.size % 16 == 0
        rows_are_boxes = self.last and self.dense and whole_vectors and not self.shares_taps
        if not (rows_are_boxes or self._planes_are_boxes()):
            return Buffer(self.result.name)
        return replace(plain_map(self.p, self.result, staging, not self.last), tf32=False)

    def _vector(self) -> int:
        """The elements in one store, without TMA."""
        widest, width = 16 // self.p.dtype.size, self.phases.window.pixel_grid[-1]
        if self.phases.writes_zeros:
            return gcd(width, widest // self.p.stride[-1])
        if self.last:
            return gcd(self.channels, widest)
        if self.p.dynamic or not self.dense:
            return 1
        return gcd(width, self.result.shape[-1], widest) if self.shares_taps else gcd(self.plane, widest)

    def _misalignment(self) -> int:
        """0 if the dynamic form can store a channels-first result in whole vectors on this size, despite VECTOR."""
        if self.last or not (self.p.dynamic and self.dense):
            return 1
        runs = (
            (self.phases.window.pixel_grid[-1], self.result.shape[-1]) if self.shares_taps else (self.plane,)
        )
        return Size(sum(run * self.p.dtype.size % 16 for run in runs))
