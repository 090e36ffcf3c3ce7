"""Backward weights, on kernels/conv/patch_filters.hip."""

from math import prod

from finfarm.core.plan import WORKSPACE, Buffer, Launch, Plan
from finfarm.solvers.base import ceil_div, round_up
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.estimate import even_part
from finfarm.solvers.conv.patch.block import Block
from finfarm.solvers.conv.patch.cut import box_bytes


class WeightsBlock(Block):
    """A round is a tile of pixels."""

    def _columns(self) -> int:
        return self.cut.folded.taps * self.chunks * 8

    def _steps(self) -> int:
        return ceil_div(2 * self.cut.pixels, self.chip.depth)

    def _shared_bytes(self) -> int:
        slots = round_up(self.cut.pixels, self.chip.depth // 2)
        return box_bytes(slots, self.features // 8) + box_bytes(self.cut.patch_pixels, self.chunks)

    @property
    def pieces(self) -> int:
        return self.problem.groups * prod(self.channel_tiles)

    @property
    def splits(self) -> int:
        """As many as can be resident, or fewer where the rounds are then no more."""
        fewest = ceil_div(self.cut.tiles * self.cut.pixels, cores.LONGEST_SUM)
        most = max(self.resident * self.target.num_cu // self.pieces, fewest)
        return even_part(self.cut.tiles, most)

    def clocks(self) -> float:
        tile = self.cut.filling(1, self.features // 8)
        finish = 3 * self.features * self.columns * 4 / cores.L2_RATE
        splits = self.splits
        return self._clocks(self.pieces * splits, ceil_div(self.cut.tiles, splits), tile, finish)

    def plan(self) -> Plan:
        size, partials = self.features * self.columns, Buffer(WORKSPACE)
        build = self._build(
            "conv/patch/weights.hip",
            WAVES_DOWN=self.feature_waves,
            WAVES_ACROSS=self.waves // self.feature_waves,
            SPLITS=self.splits,
            SLICES=cores.slices(self.splits),
        )
        grid, args = (self.pieces * self.splits, 1, 1), (Buffer("x"), Buffer("dy"), partials)
        multiply = Launch(
            build, "finfarm_conv_patch_weights", grid, self.threads, args, self.shared_bytes, early=True
        )
        adding = cores.adding(
            build, "finfarm_conv_patch_weights_sum", self.pieces, self.splits, size, (Buffer("dw"), partials)
        )
        return Plan((multiply, adding), self.pieces * self.splits * size * 4)
