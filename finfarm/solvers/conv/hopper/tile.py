"""A block's tile in kernels/hopper/pipeline.h: its launch, and the estimated time of one chunk."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import product

from finfarm.core import Target
from finfarm.core.plan import Argument, Buffer, Launch, TensorMap
from finfarm.solvers.base import Params, ceil_div, kernel_build, round_up
from finfarm.solvers.sizes import Macros, Size, bind

PANEL = 8192  # bytes
MAX_STAGES = 8
MIN_STAGES = 3
FAMILY = ("groups", "strips", "width", "gather")  # for `shortlist`

# For ranking configurations, in clocks of one compute unit.
PRODUCT_CLOCKS = 128  # a panel times a panel
FETCH_CLOCKS = 145  # a panel from the cache
PARTIAL_FETCH_CLOCKS = 420  # the same if the channels end within its lines, which TMA then fills with zeros
GATHER_CLOCKS = {4: 400, 8: 220}  # the same without TMA, by the elements in a copy
MEMORY_CLOCKS = 620  # a panel to or from memory
LAUNCH_CLOCKS = 4000  # for starting another kernel

Operand = TensorMap | Buffer


@dataclass(frozen=True)
class Tile:
    """`groups` warpgroups, each with `strips` × `width` blocks of 64 × 64 sums, and `outgoing` store buffers."""

    groups: int
    strips: int
    width: int
    outgoing: int = 1
    spare: int = 0  # panels of shared memory left to the L1 cache, through which 8-byte gathers pass
    row_taps: int = 1  # the consecutive chunks that share a patch of A

    @staticmethod
    def of(params: Params) -> "Tile":
        return Tile(**{field.name: params[field.name] for field in fields(Tile)})

    @staticmethod
    @lru_cache
    def every(target: Target, run: int, panels_per_block: int = 1, row_taps: int = 1) -> list["Tile"]:
        """The tiles that fit, if gathers copy `run` elements. A thread has registers for four blocks of sums."""
        shapes = ((1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2))
        tiles = (
            Tile(groups, strips, width, outgoing * panels_per_block, spare, row_taps)
            for groups, (strips, width), spare in product((2, 3), shapes, (4, 8, 0) if run == 4 else (0,))
            for outgoing in sorted({1, min(2, strips * width), strips * width})
        )
        return [tile for tile in tiles if tile.stages(target) >= MIN_STAGES]

    @property
    def has_spare_registers(self) -> bool:
        """Whether there is room for A beside the sums. Three warpgroups get 160 registers a thread."""
        return self.groups == 2 or self.strips * self.width < 4

    @property
    def height(self) -> int:
        return self.groups * self.strips

    def balanced_height(self, panels: int, across: int, target: Target) -> int:
        """The height that soonest finishes `panels` of A, with `across` tiles in a row.

        It is the lowest that takes the fewest rounds of tiles, or one round more. A tile's overhead is 3/4 of a panel.
        """
        fewest = ceil_div(ceil_div(panels, self.height) * across, target.num_cu)
        heights = [
            (rounds, ceil_div(panels, rounds * target.num_cu // across)) for rounds in (fewest, fewest + 1)
        ]
        # The height goes in the time's low bits, since exported C can take a minimum but cannot branch on a size.
        return min(rounds * (4 * height + 3) * 8 + height for rounds, height in heights) % 8

    def last_round(self, panels: int, across: int, target: Target) -> tuple[int, int]:
        """The rows of tiles before the last round, and the lowest height that fits the other panels in that round.

        Both are 0 if there is one round, or if the height is the tile's own.
        """
        rounds = ceil_div(ceil_div(panels, self.height) * across, target.num_cu)
        before, rows = ((rounds - 1) * target.num_cu // across, rounds * target.num_cu // across)
        height = round_up(ceil_div(panels - before * self.height, rows - before), self.strips)
        return (before, height) if before and height < self.height else (0, 0)

    def chunk_clocks(
        self, run: int, gathered: int, fetches: Sequence[float], height: int | None = None
    ) -> float:
        """A narrow product is bound by reading shared memory, and a small tile by fetching its panels.

        `fetches` are the clocks for a panel of A and for one of B.
        """
        height = height or self.height
        products = PRODUCT_CLOCKS * height * max(self.width, 1.25)
        gathering = GATHER_CLOCKS.get(run, 0) * gathered * (1 - self.spare / 50)
        fetched = (height + 1) / self.row_taps if self.row_taps > 1 else height
        return max(products + gathering / 10, fetches[0] * fetched + fetches[1] * self.width, gathering)

    def _room(self, target: Target) -> int:
        """The panels left for the ring."""
        return target.shared_per_block // PANEL - self.groups * self.outgoing - self.spare

    def _stages_beside(self, patches: int, height: int, target: Target) -> int:
        """The stages that fit. More would let the producers run into a patch that is still being read."""
        if self.row_taps == 1:
            return min(self._room(target) // (height + self.width), MAX_STAGES)
        fitting = (self._room(target) - patches * (height + 1)) // self.width
        return min(fitting, (patches - 1) * self.row_taps + 1, MAX_STAGES)

    def patches(self, target: Target) -> int:
        counts = (2, 3) if self.row_taps > 1 else (0,)
        return max(counts, key=lambda count: self._stages_beside(count, self.height, target))

    def stages(self, target: Target) -> int:
        return self._stages_beside(self.patches(target), self.height, target)

    def launch(
        self,
        name: str,
        macros: Macros,
        tiles: int,
        args: tuple[Argument, ...],
        target: Target,
        dynamic: bool,
        height: int | None = None,
    ) -> Launch:
        """The kernel in `name`.hip. `args` start with A, B and the result. A `height` is given at run time."""
        patches = self.patches(target)
        gather_a, gather_b, scatter = (isinstance(arg, Buffer) for arg in args[:3])
        if height is None:
            height, stages = self.height, self.stages(target)
            stage = self.width if patches else height + self.width
            ring, barriers = stages * stage + patches * (height + 1), stages
        else:
            height, stages = Size(height), Size(self._stages_beside(patches, height, target))
            ring, barriers = self._room(target), MAX_STAGES
        pipeline: Macros = {
            "WARPGROUPS": self.groups,
            "STRIPS": self.strips,
            "HEIGHT": height,
            "TILE_N": self.width,
            "TILES": Size(tiles),
            "STORE_BUFFERS": self.outgoing,
            "RING_PANELS": ring,
            "BARRIERS": barriers,
            "STAGES": stages,
            "PATCHES": patches,
            "ROW_TAPS": self.row_taps,
            "TAP_SHIFT": 0,
            "B_ROWS": 64,
            "GATHER_A": gather_a,
            "GATHER_B": gather_b,
            "TMA_STORE": not scatter,
        }
        defines, sizes = bind(pipeline | macros, dynamic)
        build, kernel = kernel_build(f"conv/hopper/{name}.hip", defines), f"finfarm_conv_hopper_{name}"
        grid, threads = (min(tiles, target.num_cu), 1, 1), 128 * (self.groups + 1)
        shared = (ring + self.groups * self.outgoing) * PANEL + 16 * barriers
        return Launch(build, kernel, grid, threads, (*args, *sizes), shared, early=True)
