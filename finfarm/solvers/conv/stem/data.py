"""Backward data, which moves down strips of dy."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import NamedTuple

from finfarm.core.plan import Plan
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.base import Params, ceil_div, combinations, round_up
from finfarm.solvers.conv.stem.block import Block, Round, Table


class Axis(NamedTuple):
    """One axis of data.hip. A cell's first pixel of dy lies `lead` before it."""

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

    @property
    def slots(self) -> int:
        return self.strip + round_up(self.columns.taps - 1, 8)

    @property
    def tables(self) -> tuple[Table, ...]:
        lines, line = (self.slots, self.channels) if self.problem.y_last else (self.channels, self.slots)
        return (Table(lines, line // self.y_run, self.y_run),)

    @cached_property
    def shared_bytes(self) -> int:
        stage = self.slots * (self.channels + 8) if self.problem.y_last else (self.slots | 8) * self.channels
        weights = self.channels // self.depth * self.columns.taps * self.across
        weights *= self.target.wave * self.fragment_words * 4
        return weights + 2 * (self.shared_stages * stage + self.strip * self.values)

    @property
    def round(self) -> Round:
        passes, taps = self.waves * self.channels // 16, self.columns.taps
        reads = passes * (taps * self.across + self.span + taps - 1)
        nbytes = 2 * (self.strip + 8) * (self.channels + 2 * self.values)
        return Round(passes * taps * self.across * self.span, reads, nbytes)

    def clocks(self) -> float:
        """A wave's loads, products and stores run in sequence, and overlap best among many small blocks."""
        return super().clocks() * (1 + 0.5 / self.resident)

    @cached_property
    def block_rows(self) -> int:
        """The rows that a block completes."""
        return ceil_div(self.strips * self.rows.period, self.resident * self.target.num_cu)

    @property
    def schedule(self) -> tuple[int, int]:
        return ceil_div(self.strips * self.rows.period, self.block_rows), self.block_rows + self.rows.taps - 1

    def plan(self) -> Plan:
        p = self.problem
        pixel = p.c if p.x_last else 1
        build = self._build(
            "data",
            TAPS_H=self.rows.taps,
            TAPS_W=self.columns.taps,
            PERIOD_H=self.rows.period,
            PERIOD_W=self.columns.period,
            ORIGIN=self.origin,
            STRIPS=self.strips,
            BLOCK_ROWS=self.block_rows,
            X_RUN=gcd(p.stride[1] * pixel, p.image[1] * pixel, 8),
        )
        return Plan((self._launch(build, "finfarm_conv_stem_data", "dy", "w", "dx"),), spreads_nan=True)
