"""How blocks divide a stem in each direction: their sizes, a rough time, and the plan."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from math import gcd
from typing import NamedTuple

from finfarm.backends.plan import WORKSPACE, Buffer, Build, Launch, Plan
from finfarm.problems import Conv, Target
from finfarm.solvers.base import Params, ceil_div, combinations, round_up
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.estimate import BYTES_A_CLOCK, LATENCY
from finfarm.solvers.conv.shape import shape_macros

FRAGMENT_READ = 4  # clocks of shared memory for 16 × 16 elements


class Round(NamedTuple):
    """What a block does between two barriers."""

    products: int  # of 16 × 16 × 16
    reads: float  # of 16 × 16 elements from shared memory
    nbytes: float  # to and from the L2 cache


@dataclass(frozen=True)
class Block(ABC):
    """The fields after the first two are the solver's parameters."""

    problem: Conv
    target: Target
    waves: int
    stages: int

    @classmethod
    @abstractmethod
    def choices(cls, problem: Conv) -> Iterator[Params]: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def fragments(self) -> tuple[int, int]:
        """A wave's tiles of sums, and the fragments that it holds beside them."""

    @property
    @abstractmethod
    def round(self) -> Round: ...

    @property
    @abstractmethod
    def schedule(self) -> tuple[int, int]:
        """How many blocks there are, and the rounds of each."""

    @abstractmethod
    def plan(self) -> Plan: ...

    @property
    def params(self) -> Params:
        return {field.name: getattr(self, field.name) for field in fields(self)[2:]}

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave

    @property
    def depth(self) -> int:
        return cores.fragment_bytes(self.target) // 2

    @property
    def fragment_words(self) -> int:
        return 8 if self.target.has("wmma_gfx11") else 4

    @property
    def lane_columns(self) -> int:
        return 4 if self.target.features & {"mma", "mfma"} else 8

    @property
    def pixel(self) -> int:
        """The elements of x from one pixel to the next."""
        return self.problem.c if self.problem.x_last else 1

    @property
    def y_run(self) -> int:
        return gcd(self.problem.k if self.problem.y_last else self.problem.out[1], 8)

    @cached_property
    def registers(self) -> int:
        tiles, held = self.fragments
        return 52 + tiles * 256 // self.target.wave + held * self.fragment_words

    @cached_property
    def resident(self) -> int:
        return min(cores.resident_blocks(self.target, self.threads, self.registers, self.shared_bytes), 4)

    @property
    def fits(self) -> bool:
        return (
            self.registers <= cores.MAX_REGISTERS
            and self.shared_bytes <= self.target.shared_per_block
            and self.resident > 0
        )

    def clocks(self) -> float:
        """The compute unit's busiest part, and a wait in each round that only other blocks can hide."""
        (blocks, rounds), (products, reads, nbytes) = self.schedule, self.round
        sharing = ceil_div(blocks, self.target.num_cu)
        uneven = round_up(sharing * self.waves, 4) / (sharing * self.waves)
        multiply = uneven * products * 16**3 / cores.matrix_rate(self.target, self.problem.dtype)
        work = cores.blend(multiply, reads * FRAGMENT_READ + nbytes / 64, nbytes / cores.L2_RATE)
        wait = (LATENCY / self.stages + nbytes / 32) / min(sharing, self.resident)
        wait += work * max(2 - min(sharing, self.resident) * self.waves / 4, 0) * sharing / 2  # lone waves
        memory = self.problem.traffic / (BYTES_A_CLOCK * self.target.num_cu)
        return cores.blend(rounds * (sharing * work + wait), memory / 2)

    def _build(self, file: str, **more: int | str) -> Build:
        p = self.problem
        layouts = {"X_LAST": p.x_last, "W_LAST": p.w_last, "Y_LAST": p.y_last, "Y_RUN": self.y_run}
        own = {name.upper(): value for name, value in self.params.items()}
        blocks = cores.blocks_to_ask(self.target, self.resident)
        return Build.of(
            f"conv/{file}.hip", {**shape_macros(p), **layouts, **own, "BLOCKS_PER_CU": blocks, **more}
        )

    def _launch(self, build: Build, kernel: str, *buffers: str) -> Launch:
        grid = (self.schedule[0], 1, 1)
        return Launch(build, kernel, grid, self.threads, tuple(map(Buffer, buffers)), self.shared_bytes)


def _even_parts(size: int, limits: tuple[int, ...], step: int) -> list[int]:
    """For each limit, the multiple of `step` that cuts `size` into the fewest parts, as evenly as it can."""
    return sorted({round_up(ceil_div(size, ceil_div(size, most)), step) for most in limits})


@dataclass(frozen=True)
class WindowBlock(Block):
    """The geometry of kernels/conv/stem_window.h."""

    band: int
    tile: int
    features: int

    @property
    def x_run(self) -> int:
        return gcd(self.problem.image[1] * self.pixel, 8)

    @property
    def pair(self) -> int:
        return gcd(self.problem.stride[1] * self.pixel, 2)

    @property
    def skew(self) -> int:
        return -self.problem.pad[1] * self.pixel % self.x_run

    @cached_property
    def terms(self) -> int:
        p = self.problem
        line = round_up(self.skew % self.pair + p.filter[1] * self.pixel, self.pair)
        return p.filter[0] * p.c // self.pixel * line

    @cached_property
    def window_rows(self) -> int:
        rows = ceil_div(self.tile + self.band - gcd(self.tile, self.band), self.band)
        return (rows - 1) * self.problem.stride[0] + self.problem.filter[0]

    @cached_property
    def line(self) -> int:
        """The elements that are copied to a line of the window."""
        pixels = (self.band - 1) * self.problem.stride[1] + self.problem.filter[1]
        return round_up(self.skew + pixels * self.pixel, max(self.x_run, self.pair))

    @cached_property
    def pitch(self) -> int:
        """Neighbouring lines begin about half the banks apart."""
        pitch = round_up(self.line, 8)
        return pitch if 24 <= pitch % 64 <= 40 else pitch + (24 - pitch) % 64

    def window_bytes(self, line: int) -> int:
        return 2 * self.window_rows * self.problem.c // self.pixel * line

    @cached_property
    def nbytes(self) -> float:
        """A round's traffic, with short and narrow accesses counted for more."""
        y_line = self.features if self.problem.y_last else self.band
        y_cost = 1 + 8 / y_line + (8 / self.y_run - 1) / 4
        x_cost = 1 + (8 / self.x_run - 1) / 4
        return self.window_bytes(self.line + 16) * x_cost + 2 * self.tile * self.features * y_cost

    @property
    def feature_tiles(self) -> int:
        return ceil_div(self.problem.k, self.features)

    @cached_property
    def schedule(self) -> tuple[int, int]:
        height, width = self.problem.out
        tiles = self.problem.n * ceil_div(width, self.band) * ceil_div(height * self.band, self.tile)
        splits = min(max(self.resident * self.target.num_cu // self.feature_tiles, 1), tiles)
        return splits * self.feature_tiles, ceil_div(tiles, splits)

    @property
    def splits(self) -> int:
        return self.schedule[0] // self.feature_tiles

    @property
    def window_macros(self) -> dict[str, int]:
        return {
            "X_RUN": self.x_run,
            "PAIR": self.pair,
            "SKEW": self.skew,
            "PITCH": self.pitch,
            "WINDOW_ROWS": self.window_rows,
            "LINE_RUNS": self.line // self.x_run,
            "SPLITS": self.splits,
        }


@dataclass(frozen=True)
class ForwardBlock(WindowBlock):
    @classmethod
    def choices(cls, problem: Conv) -> Iterator[Params]:
        bands = _even_parts(problem.out[1], (16, 32, 64, 128), 8)
        features = _even_parts(problem.k, (16, 32, 64, 96), 16)
        for params in combinations(waves=(4, 8), stages=(2,), band=bands, features=features):
            yield from ({**params, "tile": params["waves"] * pixels} for pixels in (16, 32, 64))

    @property
    def sides(self) -> tuple[int, int]:
        """A wave's fragments of pixels, and of features."""
        return self.tile // (16 * self.waves), self.features // 16

    @property
    def fragments(self) -> tuple[int, int]:
        pixels, features = self.sides
        return pixels * features, 2 * pixels + features

    @cached_property
    def shared_bytes(self) -> int:
        steps = ceil_div(self.terms, self.depth)
        weights = self.features // 16 * self.target.wave * self.fragment_words * 4
        return steps * (weights + 4 * self.depth // self.pair) + self.stages * self.window_bytes(self.pitch)

    @property
    def round(self) -> Round:
        (pixels, features), passes = self.sides, self.waves * round_up(self.terms, self.depth) // 16
        return Round(passes * pixels * features, passes * (2.5 * pixels / self.pair + features), self.nbytes)

    def plan(self) -> Plan:
        run = gcd(self.y_run, self.sides[self.problem.y_last] * self.lane_columns)
        build = self._build("stem_forward", **self.window_macros, Y_RUN=run)
        return Plan((self._launch(build, "stem_forward", "x", "w", "y"),))


@dataclass(frozen=True)
class WeightsBlock(WindowBlock):
    term_waves: int

    @classmethod
    def choices(cls, problem: Conv) -> Iterator[Params]:
        teams = ((4, 1), (4, 2), (4, 4), (6, 3), (5, 5), (8, 2), (8, 4), (8, 8))
        features = _even_parts(problem.k, (32, 64), 16)
        for band in _even_parts(problem.out[1], (16, 64, 128), 8):
            tiles = sorted({64, 128, 256} | {rows * band for rows in (1, 2, 4) if 64 < rows * band < 256})
            for params in combinations(stages=(2, 3), band=(band,), tile=tiles, features=features):
                yield from ({**params, "waves": waves, "term_waves": team} for waves, team in teams)

    @cached_property
    def term_fragments(self) -> int:
        """Where a lane has one line of a fragment, a pair of terms takes two fragments."""
        together = 1 if self.target.has("mma") else self.pair
        return round_up(ceil_div(self.terms, 16 * self.term_waves), together)

    @property
    def fragments(self) -> tuple[int, int]:
        return self.features // 16 * self.term_fragments, self.features // 16 + self.term_fragments

    @property
    def columns(self) -> int:
        return 16 * self.term_fragments * self.term_waves

    @cached_property
    def shared_bytes(self) -> int:
        dy = self.tile * self.features + 8 * (self.tile if self.problem.y_last else self.features)
        return max(
            self.stages * (self.window_bytes(self.pitch) + 2 * dy), 4 * self.features * (self.columns + 4)
        )

    @property
    def fits(self) -> bool:
        return self.tile % (self.depth * self.waves // self.term_waves) == 0 and super().fits

    @property
    def round(self) -> Round:
        passes, features = self.term_waves * self.tile // 16, self.features // 16
        reads = features + 2.5 * self.term_fragments / self.pair
        return Round(passes * features * self.term_fragments, passes * reads, self.nbytes)

    def clocks(self) -> float:
        partials = 4 * self.schedule[0] * self.features * self.columns
        return super().clocks() + 2 * partials / (cores.L2_RATE * self.target.num_cu)

    def plan(self) -> Plan:
        more = {"TERM_FRAGMENTS": self.term_fragments, "SLICES": cores.slices(self.splits)}
        build, size = self._build("stem_weights", **self.window_macros, **more), self.features * self.columns
        args = (Buffer("dw"), Buffer(WORKSPACE))
        add = cores.adding(build, "add_stem_weights", self.feature_tiles, self.splits, size, args)
        multiply = self._launch(build, "stem_weights", "x", "dy", WORKSPACE)
        return Plan((multiply, add), 4 * self.schedule[0] * size)


class Axis(NamedTuple):
    """One axis of kernels/conv/stem_data.hip. A cell's first pixel of dy lies `lead` before it."""

    cells: int
    taps: int
    lead: int
    period: int

    @staticmethod
    def along(p: Conv, axis: int, run: int = 1) -> "Axis":
        stride, pad = p.stride[axis], p.pad[axis]
        cells, ahead = ceil_div(p.image[axis], stride), ceil_div(pad, stride)
        taps = ceil_div(p.filter[axis] + -pad % stride, stride)
        lead = taps - 1 - ahead
        return Axis(cells, taps, lead, round_up(max(cells + ahead, p.out[axis] + lead), run))


@dataclass(frozen=True)
class DataBlock(Block):
    span: int

    @classmethod
    def choices(cls, problem: Conv) -> Iterator[Params]:
        return combinations(waves=(1, 2, 4, 8), stages=(2, 3), span=(1, 2, 4))

    @property
    def pixel_run(self) -> int:
        return 1 if self.problem.y_last else self.y_run

    @cached_property
    def rows(self) -> Axis:
        return Axis.along(self.problem, 0)

    @cached_property
    def columns(self) -> Axis:
        return Axis.along(self.problem, 1, self.pixel_run)

    @property
    def strip(self) -> int:
        return 16 * self.span * self.waves

    @property
    def origin(self) -> int:
        """The first strip's first pixel of dy, which begins a run."""
        return -round_up(self.columns.lead, self.pixel_run)

    @property
    def strips(self) -> int:
        cells, _, lead, period = self.columns
        return ceil_div((self.problem.n - 1) * period + cells - self.origin - lead, self.strip)

    @property
    def values(self) -> int:
        return self.problem.c * self.problem.stride[0] * self.problem.stride[1]

    @property
    def across(self) -> int:
        return ceil_div(self.rows.taps * ceil_div(self.values * self.lane_columns, 16), self.lane_columns)

    @property
    def channels(self) -> int:
        return round_up(self.problem.k, self.depth)

    @property
    def fragments(self) -> tuple[int, int]:
        return self.span * self.across, self.span + self.columns.taps + 6

    @cached_property
    def shared_bytes(self) -> int:
        slots = self.strip + round_up(self.columns.taps - 1, 8)
        stage = slots * (self.channels + 8) if self.problem.y_last else (slots | 8) * self.channels
        weights = self.channels // self.depth * self.columns.taps * self.across
        weights *= self.target.wave * self.fragment_words * 4
        return weights + 2 * (self.stages * stage + self.strip * self.values)

    @property
    def round(self) -> Round:
        passes, taps = self.waves * self.channels // 16, self.columns.taps
        reads = passes * (taps * self.across + self.span + taps - 1)
        nbytes = 2 * (self.strip + 8) * (self.channels + 2 * self.values)
        return Round(passes * taps * self.across * self.span, reads, nbytes)

    @cached_property
    def walk(self) -> int:
        """The rows that a block completes."""
        return ceil_div(self.strips * self.rows.period, self.resident * self.target.num_cu)

    @property
    def schedule(self) -> tuple[int, int]:
        return ceil_div(self.strips * self.rows.period, self.walk), self.walk + self.rows.taps - 1

    def plan(self) -> Plan:
        p = self.problem
        build = self._build(
            "stem_data",
            TAPS_H=self.rows.taps,
            TAPS_W=self.columns.taps,
            PERIOD_H=self.rows.period,
            PERIOD_W=self.columns.period,
            ORIGIN=self.origin,
            STRIPS=self.strips,
            WALK=self.walk,
            X_RUN=gcd(p.stride[1] * self.pixel, p.image[1] * self.pixel, 8),
            OFFSET="u64" if max(p.x.size, p.y.size) >= 2**32 else "u32",
        )
        return Plan((self._launch(build, "stem_data", "dy", "w", "dx"),))
