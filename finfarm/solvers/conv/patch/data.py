"""Forward and backward data, with data.hip."""

from collections.abc import Mapping
from math import prod

from finfarm.core.plan import WORKSPACE, Buffer, Launch, Plan
from finfarm.solvers.base import ceil_div
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.patch.block import Block
from finfarm.solvers.conv.patch.tiling import LoadCost

MAX_UNROLLED = 300  # tiles of 16 × 16 multiplied in one pass of a loop


class DataBlock(Block):
    """A round is some of the source's channels."""

    def _columns(self) -> int:
        return self.tiling.pixels

    def _steps(self) -> int:
        return ceil_div(self.tiling.folded.taps * self.chunks * 16, self.rates.depth)

    @property
    def filter_bytes(self) -> int:
        return self.steps * self.rates.depth * self.features

    def _shared_bytes(self) -> int:
        dest, pixels = self.tiling.folded.sides[1], 16 * self.fragments[1] * self.waves // self.feature_waves
        rows, columns = (pixels, self.features) if dest.channels_last else (self.features, pixels)
        loaded = self.filter_bytes + self._box_bytes(0, self.tiling.patch_pixels, self.chunks)
        staged_size = 4 if self.problem.epilogue else dest.dtype.size
        return max(loaded, rows * (columns + 16 // dest.dtype.size) * staged_size)

    def _prefetched(self) -> int:
        patch = self.tiling.prefetched(0, self.chunks, self.threads)
        return patch + 5 * ceil_div(self.filter_bytes, 16 * self.threads)

    @property
    def dy_fragments(self) -> int:
        return self.fragments[1]

    @property
    def blocks(self) -> int:
        return self.tiling.tiles * self.problem.groups * self.channel_tiles[1]

    def clocks(self) -> float:
        dest, width = self.tiling.folded.sides[1], self.tiling.tile[3]
        cost = 0.04 + 0.25 / self.tiling.runs[1] + (0 if dest.channels_last else 1 / width)
        filters = LoadCost(nbytes := self.filter_bytes, nbytes / 128)
        return self._clocks(
            self.blocks, self.channel_tiles[0], filters, self.tiling.pixels * self.features * cost
        )

    @property
    def unrolled(self) -> int:
        """The steps of the whole filter, or of a plane, a row or a tap of it: the largest within MAX_UNROLLED."""
        taps = [span.taps for span in self.tiling.folded.spans]
        shortest, spans_taps = divmod(self.chunks * 16, self.rates.depth)
        choices = [self.steps, 1] if spans_taps else [shortest * prod(taps[first:]) for first in range(1, 5)]
        return next((steps for steps in choices if steps * self.products <= MAX_UNROLLED), choices[-1])

    def plan(self, choices: Mapping[str, int]) -> Plan:
        source, dest = self.tiling.folded.sides
        pixel_waves = self.waves // self.feature_waves
        build = self._build(
            "conv/patch/data.hip",
            WAVES_DOWN=pixel_waves,
            WAVES_ACROSS=self.feature_waves,
            UNROLLED=self.unrolled,
            **epilogue_macros(self.problem),
            **choices,
            **cores.subnormal_macros(self.problem, self.target, "A" if dest.channels_last else "B"),
        )
        packed = self.problem.groups * prod(self.channel_tiles) * self.filter_bytes
        grid = (ceil_div(packed, 16 * 256), 1, 1)
        pack = Launch(
            build, "finfarm_conv_patch_pack_filters", grid, 256, (Buffer("w"), Buffer(WORKSPACE)), early=True
        )
        grid = (self.blocks, 1, 1)
        args = (Buffer(source.name), Buffer(WORKSPACE), Buffer(dest.name), *epilogue_arguments(self.problem))
        multiply = Launch(
            build, "finfarm_conv_patch_data", grid, self.threads, args, self.shared_bytes, early=True
        )
        # Folding a stride pads the filter with zeros, which are multiplied.
        return Plan((pack, multiply), packed, spreads_nan=max(self.problem.stride) > 1)
