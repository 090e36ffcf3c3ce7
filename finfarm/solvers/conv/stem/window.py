"""Forward and backward weights, which gather their fragments from a window of x."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd

from finfarm.core.plan import WORKSPACE, Buffer, Plan
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.base import Params, ceil_div, combinations, round_up
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.estimate import balanced_lengths
from finfarm.solvers.conv.stem.block import Block, Round, Table

SECTOR = 16  # elements


class Window:
    """The geometry of window.h, for tiles of `tile` pixels in bands of `band` columns."""

    def __init__(self, p: Conv, band: int, tile: int) -> None:
        pixel = p.c if p.x_last else 1  # the elements of x from one pixel to the next
        self.planes = p.c // pixel
        self.run, self.pair = gcd(p.image[1] * pixel, 8), gcd(p.stride[1] * pixel, 2)
        self.skew = -p.pad[1] * pixel % self.run
        self.terms = (
            p.filter[0] * self.planes * round_up(self.skew % self.pair + p.filter[1] * pixel, self.pair)
        )
        self.rows = (ceil_div(tile + band - gcd(tile, band), band) - 1) * p.stride[0] + p.filter[0]
        # The elements that are copied to a line. Neighbouring lines begin about half the banks apart.
        pixels = (band - 1) * p.stride[1] + p.filter[1]
        self.line = round_up(self.skew + pixels * pixel, max(self.run, self.pair))
        pitch = round_up(self.line, 8)
        self.pitch = pitch if 24 <= pitch % 64 <= 40 else pitch + (24 - pitch) % 64
        self.shared_bytes = 2 * self.rows * self.planes * self.pitch
        # Its traffic, with short and narrow accesses weighted more.
        self.nbytes = 2 * self.rows * self.planes * (self.line + 16) * (1 + (8 / self.run - 1) / 4)
        self.tiles = p.n * ceil_div(p.out[1], band) * ceil_div(p.out[0] * band, tile)

    @property
    def macros(self) -> dict[str, int]:
        return {
            "X_RUN": self.run,
            "PAIR": self.pair,
            "SKEW": self.skew,
            "PITCH": self.pitch,
            "WINDOW_ROWS": self.rows,
            "LINE_RUNS": self.line // self.run,
        }


_window = lru_cache(Window)  # many blocks share each


@dataclass(frozen=True)
class WindowBlock(Block):
    band: int
    tile: int
    features: int

    @cached_property
    def window(self) -> Window:
        return _window(self.problem, self.band, self.tile)

    @property
    def tables(self) -> tuple[Table, ...]:
        window = self.window
        return (Table(window.rows, window.planes * window.line // window.run, window.run),)

    @property
    def nbytes(self) -> float:
        """A round's traffic, with short and narrow accesses weighted more."""
        y_line = self.features if self.problem.y_last else self.band
        y_cost = 1 + 8 / y_line + (8 / self.y_run - 1) / 4
        if self.band < self.problem.out[1] and y_line % SECTOR:
            y_cost *= 2  # blocks would share sectors of the cache
        return self.window.nbytes + 2 * self.tile * self.features * y_cost

    @property
    def feature_tiles(self) -> int:
        return ceil_div(self.problem.k, self.features)

    @cached_property
    def schedule(self) -> tuple[int, int]:
        tiles = self.window.tiles
        splits = min(max(self.resident * self.target.num_cu // self.feature_tiles, 1), tiles)
        return splits * self.feature_tiles, ceil_div(tiles, splits)

    @property
    def splits(self) -> int:
        return self.schedule[0] // self.feature_tiles

    @property
    def window_macros(self) -> dict[str, int]:
        return {**self.window.macros, "SPLITS": self.splits}


@dataclass(frozen=True)
class ForwardBlock(WindowBlock):
    @classmethod
    def choices(cls, problem: Conv) -> Iterator[Params]:
        bands = balanced_lengths(problem.out[1], (16, 32, 64, 128), 8)
        features = balanced_lengths(problem.k, (16, 32, 64, 96), 16)
        for params in combinations(waves=(4, 8), stages=(2,), band=bands, features=features):
            yield from ({**params, "tile": params["waves"] * pixels} for pixels in (16, 32, 64))

    @property
    def sides(self) -> tuple[int, int]:
        """A wave's fragments of pixels, and of features."""
        return self.tile // (16 * self.waves), self.features // 16

    @property
    def fragments(self) -> tuple[int, int]:
        pixels, features = self.sides
        # The residual is loaded once the operands' registers are free.
        residual = pixels * features * self.problem.epilogue.add
        return pixels * features, max(2 * pixels + features, residual + features)

    @cached_property
    def shared_bytes(self) -> int:
        steps = ceil_div(self.window.terms, self.depth)
        weights = self.features // 16 * self.target.wave * self.fragment_words * 4
        return (
            steps * (weights + 4 * self.depth // self.window.pair)
            + self.shared_stages * self.window.shared_bytes
        )

    @property
    def round(self) -> Round:
        (pixels, features), passes = self.sides, self.waves * round_up(self.window.terms, self.depth) // 16
        reads = passes * (2.5 * pixels / self.window.pair + features)
        nbytes = self.nbytes * (1 + 8 / self.band)  # wide writes are faster
        return Round(passes * pixels * features, reads, nbytes)

    def plan(self) -> Plan:
        run = gcd(self.y_run, self.sides[self.problem.y_last] * self.lane_columns)
        build = self._build("forward", **self.window_macros, Y_RUN=run)
        return Plan((self._launch(build, "finfarm_conv_stem_forward", "x", "w", "y"),), spreads_nan=True)


@dataclass(frozen=True)
class WeightsBlock(WindowBlock):
    term_waves: int

    @classmethod
    def choices(cls, problem: Conv) -> Iterator[Params]:
        wave_groups = ((4, 1), (4, 2), (4, 4), (6, 3), (5, 5), (8, 2), (8, 4), (8, 8))
        features = balanced_lengths(problem.k, (32, 64), 16)
        for band in balanced_lengths(problem.out[1], (16, 64, 128), 8):
            tiles = sorted({64, 128, 256} | {rows * band for rows in (1, 2, 4) if 64 < rows * band < 256})
            for params in combinations(stages=(2, 3), band=(band,), tile=tiles, features=features):
                yield from (
                    {**params, "waves": waves, "term_waves": term_waves} for waves, term_waves in wave_groups
                )

    @cached_property
    def term_fragments(self) -> int:
        """Where a lane has one line of a fragment, a pair of terms takes two fragments."""
        together = 1 if self.target.has("mma") else self.window.pair
        return round_up(ceil_div(self.window.terms, 16 * self.term_waves), together)

    @property
    def fragments(self) -> tuple[int, int]:
        return self.features // 16 * self.term_fragments, self.features // 16 + self.term_fragments

    @property
    def tables(self) -> tuple[Table, ...]:
        lines, line = (self.tile, self.features) if self.problem.y_last else (self.features, self.tile)
        return *super().tables, Table(lines, line // self.y_run, self.y_run)

    @property
    def columns(self) -> int:
        return 16 * self.term_fragments * self.term_waves

    @cached_property
    def shared_bytes(self) -> int:
        dy = self.tile * self.features + 8 * (self.tile if self.problem.y_last else self.features)
        return max(
            self.shared_stages * (self.window.shared_bytes + 2 * dy), 4 * self.features * (self.columns + 4)
        )

    @property
    def fits(self) -> bool:
        return self.tile % (self.depth * self.waves // self.term_waves) == 0 and super().fits

    @property
    def round(self) -> Round:
        passes, features = self.term_waves * self.tile // 16, self.features // 16
        reads = features + 2.5 * self.term_fragments / self.window.pair
        return Round(passes * features * self.term_fragments, passes * reads, self.nbytes)

    def clocks(self) -> float:
        partials = 4 * self.schedule[0] * self.features * self.columns
        return super().clocks() + 2 * partials / (cores.L2_RATE * self.target.num_cu)

    def plan(self) -> Plan:
        more = {"TERM_FRAGMENTS": self.term_fragments, "THREADS_PER_SUM": cores.threads_per_sum(self.splits)}
        build, size = self._build("weights", **self.window_macros, **more), self.features * self.columns
        args = (Buffer("dw"), Buffer(WORKSPACE))
        add = cores.reduce_launch(
            build, "finfarm_conv_stem_weights_sum", self.feature_tiles, self.splits, size, args
        )
        multiply = self._launch(build, "finfarm_conv_stem_weights", "x", "dy", WORKSPACE)
        return Plan((multiply, add), 4 * self.schedule[0] * size)
