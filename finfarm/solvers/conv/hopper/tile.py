"""A block's tile in kernels/hopper/pipeline.h: its launch, and the estimated time of one chunk."""

from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import product

from finfarm.core import Target
from finfarm.core.plan import Argument, Buffer, Build, Launch, TensorMap
from finfarm.solvers.base import Params, kernel_build

PANEL = 8192  # bytes
MAX_STAGES = 8

# For ranking configurations, in clocks of one compute unit.
PRODUCT_CLOCKS = 128  # a panel times a panel
FETCH_CLOCKS = 145  # a panel from the cache
GATHER_CLOCKS = {4: 400, 8: 220}  # the same without TMA, by the elements in a copy
MEMORY_CLOCKS = 620  # a panel to or from memory

Operand = TensorMap | Buffer


@dataclass(frozen=True)
class Tile:
    """`groups` warpgroups, each with `strips` × `width` blocks of 64 × 64 sums, and `outgoing` store buffers."""

    groups: int
    strips: int
    width: int
    outgoing: int = 1
    spare: int = 0  # panels of shared memory left to the L1 cache, through which 8-byte gathers pass

    @staticmethod
    def of(params: Params) -> "Tile":
        return Tile(**{field.name: params[field.name] for field in fields(Tile)})

    @staticmethod
    @lru_cache
    def every(target: Target, run: int, panels_per_block: int = 1) -> list["Tile"]:
        """The tiles that fit, if gathers copy `run` elements. A thread has registers for four blocks of sums."""
        shapes = ((1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2))
        tiles = (
            Tile(groups, strips, width, outgoing * panels_per_block, spare)
            for groups, (strips, width), spare in product((2, 3), shapes, (4, 8, 0) if run == 4 else (0,))
            for outgoing in sorted({1, min(2, strips * width), strips * width})
        )
        return [tile for tile in tiles if tile.stages(target) >= 3]

    @property
    def has_spare_registers(self) -> bool:
        """Whether there is room for A beside the sums. Three warpgroups get 160 registers a thread."""
        return self.groups == 2 or self.strips * self.width < 4

    @property
    def height(self) -> int:
        return self.groups * self.strips

    def chunk_clocks(self, run: int, gathered: int) -> float:
        """A narrow product is bound by reading shared memory, and a small tile by fetching its panels."""
        products = PRODUCT_CLOCKS * self.height * max(self.width, 1.25)
        gathering = GATHER_CLOCKS.get(run, 0) * gathered * (1 - self.spare / 50)
        return max(products + gathering / 10, FETCH_CLOCKS * (self.height + self.width), gathering)

    def stages(self, target: Target) -> int:
        room = target.shared_per_block // PANEL - self.groups * self.outgoing - self.spare
        return min(room // (self.height + self.width), MAX_STAGES)

    def launch(
        self,
        build: Build,
        kernel: str,
        tiles: int,
        args: tuple[Argument, ...],
        target: Target,
    ) -> Launch:
        """`args` start with A, B and the result. `build` has the job's macros, and gets the pipeline's."""
        stages = self.stages(target)
        gather_a, gather_b, scatter = (isinstance(operand, Buffer) for operand in args[:3])
        macros = {
            **dict(build.defines),
            "WARPGROUPS": self.groups,
            "STRIPS": self.strips,
            "TILE_N": self.width,
            "STORE_BUFFERS": self.outgoing,
            "STAGES": stages,
            "GATHER_A": gather_a,
            "GATHER_B": gather_b,
            "TMA_STORE": not scatter,
        }
        grid, threads = (min(tiles, target.num_cu), 1, 1), 128 * (self.groups + 1)
        panels = stages * (self.height + self.width) + self.groups * self.outgoing
        shared = panels * PANEL + 16 * stages
        return Launch(kernel_build(build.file, macros), kernel, grid, threads, args, shared, early=True)
