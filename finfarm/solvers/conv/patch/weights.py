"""Backward weights, with weights.hip."""

from collections.abc import Mapping
from math import gcd, prod

from finfarm.core.plan import WORKSPACE, Buffer, Launch, Plan
from finfarm.solvers.base import ceil_div
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.estimate import balanced_length
from finfarm.solvers.conv.patch.block import Block


class WeightsBlock(Block):
    """A round is a tile of pixels for each layer."""

    def _columns(self) -> int:
        return self.tiling.folded.taps * self.chunks * 8

    def _steps(self) -> int:
        return ceil_div(2 * self.rates.layers * self.tiling.pixels, self.rates.depth)

    def _shared_bytes(self) -> int:
        slots = self.steps * self.rates.depth // (2 * self.rates.layers)
        patch = self._box_bytes(0, self.tiling.patch_pixels, self.chunks)
        return patch + self._box_bytes(1, slots, self.features // 8)

    def _prefetched(self) -> int:
        tile = self.tiling.prefetched(1, self.features // 8, self.threads)
        return self.rates.layers * (tile + self.tiling.prefetched(0, self.chunks, self.threads))

    def _addresses(self) -> int:
        """Where a step is whole rows or part of one, or all lanes read the same pixels, they differ by constants."""
        pixels, width = self.rates.depth // (2 * self.rates.layers), self.tiling.tile[3]
        if pixels % width == 0 or width % pixels == 0 or self.target.has("wmma_gfx11"):
            return 0
        reads = 4 // gcd(width, 4) if self.rates.layers == 2 else 2
        return self.steps * reads * self.fragments[1]

    @property
    def dy_fragments(self) -> int:
        return self.fragments[0]

    @property
    def rounds(self) -> int:
        """Of all splits together."""
        return ceil_div(self.tiling.tiles, self.rates.layers)

    @property
    def pieces(self) -> int:
        return self.problem.groups * prod(self.channel_tiles)

    @property
    def splits(self) -> int:
        """As many as can be resident, or fewer if that needs no more rounds."""
        fewest = ceil_div(self.tiling.tiles * self.tiling.pixels, cores.MAX_SUM_LENGTH)
        most = max(self.resident * self.target.num_cu // self.pieces, fewest)
        return balanced_length(self.rounds, most)

    def clocks(self) -> float:
        tile = self.tiling.load_cost(1, self.features // 8)
        finish = 3 * self.features * self.columns * 4 / cores.L2_RATE
        splits = self.splits
        return self._clocks(self.pieces * splits, ceil_div(self.rounds, splits), tile, finish)

    def plan(self, choices: Mapping[str, int]) -> Plan:
        size, partials = self.features * self.columns, Buffer(WORKSPACE)
        build = self._build(
            "conv/patch/weights.hip",
            WAVES_DOWN=self.feature_waves,
            WAVES_ACROSS=self.waves // self.feature_waves,
            **choices,
            **cores.subnormal_macros(self.problem, self.target),
            SPLITS=self.splits,
            THREADS_PER_SUM=cores.threads_per_sum(self.splits),
        )
        grid, args = (self.pieces * self.splits, 1, 1), (Buffer("x"), Buffer("dy"), partials)
        multiply = Launch(
            build, "finfarm_conv_patch_weights", grid, self.threads, args, self.shared_bytes, early=True
        )
        reduce = cores.reduce_launch(
            build, "finfarm_conv_patch_weights_sum", self.pieces, self.splits, size, (Buffer("dw"), partials)
        )
        return Plan((multiply, reduce), self.pieces * self.splits * size * 4)
