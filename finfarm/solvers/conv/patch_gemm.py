"""Convolution on the matrix cores from patches in shared memory: for few channels, and for channels first."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from operator import add

from finfarm.backends.plan import WORKSPACE, Buffer, Build, Launch, Plan
from finfarm.problems import Conv, Direction, Target
from finfarm.solvers.base import Params, Solver, ceil_div, round_up
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.estimate import BYTES_A_CLOCK, LATENCY, shortlist
from finfarm.solvers.conv.patch import Cut, Folded, box_bytes
from finfarm.solvers.conv.small_groups import left_to_small_groups

MAX_FOLDED_CHANNELS = 64
MAX_UNROLLED = 300  # tiles of 16 × 16 multiplied in one pass of a loop
NAMES = ("images", "depth", "height", "width", "features", "chunks", "waves")

_folded = lru_cache(Folded)


class Block(ABC):
    """A block takes `features` channels of the tiled side and `chunks` of the patched one, in rounds."""

    def __init__(self, cut: Cut, target: Target, features: int, chunks: int, waves: int) -> None:
        self.cut, self.target, self.problem = cut, target, cut.folded.problem
        self.features, self.chunks, self.waves = features, chunks, waves
        self.threads, self.feature_waves = waves * target.wave, ceil_div(features, 64)
        self.depth = cores.fragment_bytes(target)
        # How many blocks of channels the patched side has, and the tiled side.
        patched, tiled = cut.folded.widths
        self.channel_tiles = (
            ceil_div(patched * self.problem.dtype.size, 16 * chunks),
            ceil_div(tiled, features),
        )
        # A wave's fragments: of features, and of the patch.
        self.fragments = (
            features // (16 * self.feature_waves),
            ceil_div(self.columns, 16 * waves // self.feature_waves),
        )
        self.steps = self._steps()
        self.registers, self.shared_bytes = self._registers(), self._shared_bytes()
        self.resident = cores.resident_blocks(target, self.threads, self.registers, self.shared_bytes)

    @property
    def params(self) -> Params:
        return dict(zip(NAMES, (*self.cut.tile, self.features, self.chunks, self.waves), strict=True))

    @property
    @abstractmethod
    def columns(self) -> int:
        """What the patch gives to a block's product, for each feature."""

    @abstractmethod
    def _steps(self) -> int:
        """The fragments along the depth of one round."""

    @abstractmethod
    def _shared_bytes(self) -> int: ...

    @abstractmethod
    def clocks(self) -> float: ...

    @abstractmethod
    def plan(self) -> Plan: ...

    def _registers(self) -> int:
        """An estimate of a thread's. Gathering and multiplying take turns with the same ones."""
        gathering = 48 if self.cut.gathers else 0
        passing = max(gathering, sum(self.fragments) * (8 if self.target.has("wmma_gfx11") else 4))
        # On RDNA the compiler reads far ahead, and has no second register file to spill to.
        passing += 60 * (self.target.wave == 32 and not self.target.has("mma"))
        return 36 + prod(self.fragments) * 256 // self.target.wave + self.fragments[1] + passing

    @property
    def fits(self) -> bool:
        return (
            self.fragments[1] <= 8
            and self.registers <= cores.MAX_REGISTERS
            and self.shared_bytes <= self.target.shared_per_block
        )

    def _filling(self, which: int, pixels: int, width: int, chunks: int) -> tuple[float, float, float]:
        """For a box of a side: the bytes that leave the L2 cache, the load units' clocks, and those of waiting."""
        side, nbytes = self.cut.folded.sides[which], 16 * chunks * pixels
        if self.cut.is_copied(side):
            return max(nbytes, 32 * pixels), nbytes / 64, 0
        size, run = side.dtype.size, 1 if side.channels_last else self.cut.runs[which]
        channels = min(16 * chunks // size, self.cut.folded.widths[which])
        loads = pixels * channels / run
        lines = 8 if side.channels_last else 1.3 + 32 * run / width  # of the cache, that 32 lanes touch
        waste = 1 + 24 / (width * size * self.cut.folded.fold(side))
        return (
            pixels * channels * size * waste,
            loads / 32 * lines + nbytes / 64,
            LATENCY * (0.5 + loads / (48 * self.threads)),
        )

    def _clocks(
        self, blocks: int, rounds: int, other_box: tuple[float, float, float], finish: float
    ) -> float:
        """A rough time: the compute units' work or their waiting, whichever is longer, beside the memory's."""
        target, patch, depth = self.target, self.cut.patch[0], self.depth
        patch_box = self._filling(0, prod(patch), patch[3], self.chunks)
        nbytes, loading, delay = map(add, patch_box, other_box)
        passes = self.waves * self.steps * depth
        multiply = passes * prod(self.fragments) * 256 / self.problem.dtype.size
        multiply /= cores.matrix_rate(target, self.problem.dtype)
        reading = (
            passes
            * 16
            * (self.fragments[0] + self.fragments[1] * self.cut.bank_conflicts)
            / cores.SHARED_RATE
        )
        work = cores.blend(multiply, reading + loading, nbytes / cores.L2_RATE)
        alone = cores.blend(multiply, reading) * 1.2 + LATENCY + delay + max(loading, nbytes / 50)
        turns = ceil_div(blocks, target.num_cu)
        working = turns * (rounds * work + finish / 2)
        waiting = ceil_div(turns, self.resident) * (rounds * alone + finish)
        return cores.blend(working, waiting, self.problem.traffic / (BYTES_A_CLOCK * target.num_cu))

    def _build(self, file: str, **more: int) -> Build:
        blocks = cores.blocks_to_ask(self.target, self.resident)
        return Build.of(
            file,
            {
                **self.cut.macros,
                "FEATURES": self.features,
                "CHUNKS": self.chunks,
                "BLOCKS_PER_CU": blocks,
                **more,
            },
        )


class ImageBlock(Block):
    """Forward and backward data: a round is some of the source's channels."""

    @property
    def columns(self) -> int:
        return prod(self.cut.tile)

    def _steps(self) -> int:
        return ceil_div(self.cut.folded.taps * self.chunks * 16, self.depth)

    @property
    def filter_bytes(self) -> int:
        return self.steps * self.depth * self.features

    def _shared_bytes(self) -> int:
        dest, pixels = self.cut.folded.sides[1], 16 * self.fragments[1] * self.waves // self.feature_waves
        rows, columns = (pixels, self.features) if dest.channels_last else (self.features, pixels)
        loaded = self.filter_bytes + box_bytes(prod(self.cut.patch[0]), self.chunks)
        return max(loaded, rows * (columns * dest.dtype.size + 16))

    @property
    def blocks(self) -> int:
        return self.cut.tiles * self.problem.groups * self.channel_tiles[1]

    def clocks(self) -> float:
        dest, width = self.cut.folded.sides[1], self.cut.tile[3]
        cost = 0.04 + 0.25 / self.cut.runs[1] + (0 if dest.channels_last else 1 / width)
        filters = (nbytes := self.filter_bytes), nbytes / 128, 0
        return self._clocks(
            self.blocks, self.channel_tiles[0], filters, prod(self.cut.tile) * self.features * cost
        )

    @property
    def unrolled(self) -> int:
        """The steps of the whole filter, or of a plane, a row or a tap of it: the most that are not too many."""
        taps, shortest = (
            [span.taps for span in self.cut.folded.spans],
            self.chunks * 16 // self.depth,
        )
        choices = [shortest * prod(taps[first:]) for first in range(1, 5)] if shortest else [self.steps, 1]
        return next((steps for steps in choices if steps * prod(self.fragments) <= MAX_UNROLLED), choices[-1])

    def plan(self) -> Plan:
        source, dest = self.cut.folded.sides
        pixel_waves = self.waves // self.feature_waves
        build = self._build(
            "conv/patch_gemm.hip",
            WAVES_DOWN=pixel_waves,
            WAVES_ACROSS=self.feature_waves,
            UNROLLED=self.unrolled,
        )
        packed = self.problem.groups * prod(self.channel_tiles) * self.filter_bytes
        pack = Launch(
            build,
            "pack_filters",
            (ceil_div(packed, 16 * 256), 1, 1),
            256,
            (Buffer("w"), Buffer(WORKSPACE)),
            early=True,
        )
        args = (Buffer(source.name), Buffer(WORKSPACE), Buffer(dest.name))
        return Plan(
            (
                pack,
                Launch(
                    build,
                    "patch_gemm",
                    (self.blocks, 1, 1),
                    self.threads,
                    args,
                    self.shared_bytes,
                    early=True,
                ),
            ),
            packed,
        )


class FilterBlock(Block):
    """Backward weights: a round is a tile of pixels."""

    @property
    def columns(self) -> int:
        return self.cut.folded.taps * self.chunks * 8

    def _steps(self) -> int:
        return ceil_div(2 * prod(self.cut.tile), self.depth)

    def _shared_bytes(self) -> int:
        slots = round_up(prod(self.cut.tile), self.depth // 2)
        return box_bytes(slots, self.features // 8) + box_bytes(prod(self.cut.patch[0]), self.chunks)

    @property
    def pieces(self) -> int:
        return self.problem.groups * prod(self.channel_tiles)

    @property
    def splits(self) -> int:
        """As many as can be resident, or fewer where the rounds are then no more."""
        fewest = ceil_div(self.cut.tiles * prod(self.cut.tile), cores.LONGEST_SUM)
        most = max(self.resident * self.target.num_cu // self.pieces, fewest)
        return ceil_div(self.cut.tiles, ceil_div(self.cut.tiles, most))

    def clocks(self) -> float:
        tile = self._filling(1, prod(self.cut.tile), self.cut.tile[3], self.features // 8)
        finish = 3 * self.features * self.columns * 4 / cores.L2_RATE
        splits = self.splits
        return self._clocks(self.pieces * splits, ceil_div(self.cut.tiles, splits), tile, finish)

    def plan(self) -> Plan:
        size, partials = self.features * self.columns, Buffer(WORKSPACE)
        build = self._build(
            "conv/patch_filters.hip",
            WAVES_DOWN=self.feature_waves,
            WAVES_ACROSS=self.waves // self.feature_waves,
            SPLITS=self.splits,
            SLICES=cores.slices(self.splits),
        )
        grid, args = (self.pieces * self.splits, 1, 1), (Buffer("x"), Buffer("dy"), partials)
        multiply = Launch(build, "patch_filters", grid, self.threads, args, self.shared_bytes, early=True)
        adding = cores.adding(
            build, "add_filters", self.pieces, self.splits, size, (Buffer("dw"), partials), early=True
        )
        return Plan((multiply, adding), self.pieces * self.splits * size * 4)


def _kind(problem: Conv) -> type[ImageBlock | FilterBlock]:
    return FilterBlock if problem.direction is Direction.BACKWARD_WEIGHTS else ImageBlock


def _blocks(problem: Conv, target: Target) -> Iterator[Block]:
    folded = _folded(problem)
    (patched, tiled), kind = folded.widths, _kind(problem)
    features = [count for count in (16, 32, 64, 128) if count < 2 * tiled or count == 16]
    chunks = [count for count in (1, 2, 4, 8) if 8 * count < patched * problem.dtype.size or count == 1]
    seen = set()
    for box in (box for pixels in (64, 128, 256, 512) for box in folded.boxes(pixels)):
        if box in seen:
            continue
        seen.add(box)
        cut = Cut(folded, box)
        for sizes in product(features, chunks, (4, 8)):
            if (block := kind(cut, target, *sizes)).fits:
                yield block


class ConvPatchGemm(Solver[Conv]):
    kind = Conv
    algorithm = "ImplicitGEMM"

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if reason := cores.why_not(problem, target) or left_to_small_groups(problem, target):
            return reason
        wide = problem.groups == 1 and min(problem.c, problem.k) >= 128 and problem.dtype.size == 2
        if wide and problem.channels_last and target.has("wgmma"):
            return "wgmma is over twice as fast on this many channels"
        folded = _folded(problem)
        if any(span.stride > 1 and span.dilation > 1 for span in folded.spans):
            return "an axis has both a stride and a dilation"
        if all(span.filter <= span.stride for span in folded.spans):
            return "no pixel is read by two taps"
        if (
            max(problem.stride) > 1
            and problem.c // problem.groups * prod(problem.stride) > MAX_FOLDED_CHANNELS
        ):
            return "strides are folded only into a few channels"
        if problem.w.size >= 2**27:
            return "the filters are too large to pack with 32-bit indices"
        return None if any(_blocks(problem, target)) else "the patch or the filter does not fit on the chip"

    def space(self, problem: Conv, target: Target) -> Sequence[Params]:
        estimates = ((block.clocks(), block.params) for block in _blocks(problem, target))
        return shortlist(estimates, ("features", "chunks", "waves"))

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        cut = Cut(_folded(problem), (params["images"], params["depth"], params["height"], params["width"]))
        return _kind(problem)(cut, target, params["features"], params["chunks"], params["waves"]).plan()
