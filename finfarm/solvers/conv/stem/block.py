"""The base of every direction's configurations: resource use and estimated time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from math import gcd
from typing import NamedTuple

from finfarm.core import Target
from finfarm.core.plan import Buffer, Build, Launch, Plan
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.base import Params, ceil_div, kernel_build, round_up
from finfarm.solvers.buffer_loads import buffer_loads
from finfarm.solvers.conv import matrix_cores as cores
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.estimate import BYTES_PER_CLOCK, LATENCY
from finfarm.solvers.conv.shape import shape_macros

FRAGMENT_READ = 4  # clocks of shared memory for 16 × 16 elements


class Round(NamedTuple):
    """What a block does between two barriers."""

    products: int  # of 16 × 16 × 16
    reads: float  # of 16 × 16 elements from shared memory
    nbytes: float  # to and from the L2 cache


class Table(NamedTuple):
    """The arguments of stem.h's Table."""

    rows: int
    columns: int
    run: int

    def registers(self, threads: int) -> int:
        """For a thread's runs and their addresses."""
        runs = ceil_div(self.columns, threads) * ceil_div(self.rows, max(threads // self.columns, 1))
        return runs * (ceil_div(self.run, 2) + 2)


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
    def tables(self) -> tuple[Table, ...]:
        """What a round copies to shared memory."""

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
    def threads(self) -> int:
        return self.waves * self.target.wave

    @property
    def shared_stages(self) -> int:
        return self.stages if self.target.has("async_copy") else 1

    @property
    def depth(self) -> int:
        return cores.fragment_bytes(self.target) // 2

    @property
    def fragment_words(self) -> int:
        return cores.fragment_words(self.target)

    @property
    def lane_columns(self) -> int:
        return 4 if self.target.features & {"mma", "mfma"} else 8

    @property
    def y_run(self) -> int:
        return gcd(self.problem.k if self.problem.y_last else self.problem.out[1], 8)

    @cached_property
    def registers(self) -> int:
        tiles, held = self.fragments
        prefetched = () if self.target.has("async_copy") else self.tables
        loaded = sum(table.registers(self.threads) for table in prefetched)
        sums = tiles * cores.products(self.problem, self.target) * 256 // self.target.wave
        return 52 + sums + held * self.fragment_words + loaded

    @cached_property
    def resident(self) -> int:
        return min(cores.resident_blocks(self.target, self.threads, self.registers, self.shared_bytes), 4)

    @property
    def fits(self) -> bool:
        return (
            (self.stages == 2 or self.target.has("async_copy"))
            and self.registers <= cores.MAX_REGISTERS
            and self.shared_bytes <= self.target.shared_per_block
            and self.resident > 0
        )

    def clocks(self) -> float:
        """The time of the compute unit's bottleneck, plus a latency per round that only other blocks can hide."""
        (blocks, rounds), (products, reads, nbytes) = self.schedule, self.round
        sharing = ceil_div(blocks, self.target.num_cu)
        uneven = round_up(sharing * self.waves, 4) / (sharing * self.waves)
        multiply = uneven * products * 16**3 / cores.matrix_rate(self.target, self.problem.dtype)
        work = cores.overlapped(multiply, reads * FRAGMENT_READ + nbytes / 64, nbytes / cores.L2_RATE)
        wait = (LATENCY / self.stages + nbytes / 32) / min(sharing, self.resident)
        wait += work * max(2 - min(sharing, self.resident) * self.waves / 4, 0) * sharing / 2  # too few waves
        memory = self.problem.traffic / (BYTES_PER_CLOCK * self.target.num_cu)
        total = cores.overlapped(rounds * (sharing * work + wait), memory / 2)
        return total * cores.lone_wave_slowdown(self.target, self.resident * self.waves)

    def _build(self, file: str, **more: int | str) -> Build:
        p = self.problem
        layouts = {"X_LAST": p.x_last, "W_LAST": p.w_last, "Y_LAST": p.y_last, "Y_RUN": self.y_run}
        own = {field.name.upper(): getattr(self, field.name) for field in fields(self)[2:]}
        blocks = cores.min_blocks_per_cu(self.target, self.resident)
        macros = {**shape_macros(p), **epilogue_macros(p), **layouts, **own, "BLOCKS_PER_CU": blocks, **more}
        macros["BUFFER_LOADS"] = buffer_loads(self.target, p.x, p.w, p.y)
        return kernel_build(f"conv/stem/{file}.hip", macros | cores.subnormal_macros(p, self.target))

    def _launch(self, build: Build, kernel: str, *buffers: str) -> Launch:
        grid, args = (self.schedule[0], 1, 1), (*map(Buffer, buffers), *epilogue_arguments(self.problem))
        return Launch(build, kernel, grid, self.threads, args, self.shared_bytes, early=True)
