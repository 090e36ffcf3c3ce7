"""How a batch norm is cut into slabs (see kernels/batchnorm/walk.h), and what each cut is likely to cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd, lcm, sqrt

from finfarm.core import Target
from finfarm.core.plan import Argument, Buffer, Build, Setting
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.solvers.base import Params, ceil_div, kernel_build

MAX_STATIC_BYTES = 40 * 1024
MAX_SPACE = 80  # configurations a solver offers: the ones estimated to be fastest
BYTES_PER_US = 22_000  # what one compute unit moves when all are busy; only for putting guesses in order
BLOCK_SHAPES = ((256, 2), (512, 1), (256, 4), (512, 2), (1024, 1), (128, 8))  # threads, blocks a compute unit


@dataclass(frozen=True)
class Tiling:
    problem: BatchNorm
    target: Target
    columns: int  # vectors across a slab, or 0 where a slab is one feature's planes
    vector: int
    threads: int
    per_cu: int

    @staticmethod
    def of(problem: BatchNorm, target: Target, params: Params) -> "Tiling":
        return Tiling(problem, target, *(params[name] for name in ("columns", "vector", "threads", "per_cu")))

    def params(self, **more: int) -> Params:
        return {
            "columns": self.columns,
            "vector": self.vector,
            "threads": self.threads,
            "per_cu": self.per_cu,
            **more,
        }

    @cached_property
    def slab(self) -> int:
        return self.columns * self.vector // self.problem.plane or 1

    @cached_property
    def slabs(self) -> int:
        return ceil_div(self.problem.features, self.slab)

    @property
    def streams(self) -> int:
        return 2 if self.problem.phase is Phase.BACKWARD else 1

    @property
    def sums(self) -> int:
        return 4 if self.problem.phase is Phase.BACKWARD and not self.problem.saved else 2

    @property
    def resident(self) -> int:
        """The blocks that the device holds at once."""
        return self.per_cu * self.target.num_cu

    @cached_property
    def step_bytes(self) -> int:
        return self.threads * self.vector * self.problem.dtype.size * self.streams

    @property
    def static_bytes(self) -> int:
        """The Slab struct, and the array in Summer::reduce."""
        period, lanes = (self.columns, self.vector) if self.columns else (1, 1)
        sets = 2 if self.problem.plane > lanes > 2 else lanes
        parts = self.threads // (period if self.target.wave % period else self.target.wave)
        return 4 * (self.slab * (4 + self.sums) + self.sums * parts * (period * sets + 1))

    @cached_property
    def room(self) -> int:
        """The shared memory left for data in each block. The hardware reserves up to 2 KiB, alignment included."""
        share = min(self.target.shared_per_cu // self.per_cu, self.target.shared_per_block)
        return share - self.static_bytes - 2048

    def steps(self, team: int) -> int:
        p = self.problem
        if self.columns:
            return ceil_div(p.rows, self.threads // self.columns * team)
        per_plane = (p.plane + (2 * self.vector - 2 if p.plane % self.vector else 0)) // self.vector
        return ceil_div(p.rows * per_plane, self.threads * team)

    def shares_bytes(self, team: int, atomic: int) -> int:
        return 4 * self.slabs * (1 if atomic else team) * self.slab * self.sums

    def exchanges(self, team: int) -> tuple[int, ...]:
        """The values of `atomic` worth trying: it pays where each thread would add up many shares."""
        return (0, 1) if team > 4 and team * self.slab * self.sums >= 8 * self.threads else (0,)

    def estimate_us(self, team: int, kept: int, pause_us: float, atomic: int = 0) -> float:
        """A rough time, if `kept` steps stay on chip and each block spends `pause_us` between its passes."""
        p, steps, blocks, units = self.problem, self.steps(team), self.slabs * team, self.target.num_cu
        rounds, size = ceil_div(blocks, self.resident), p.dtype.size
        moved = self.step_bytes * (2 * steps - kept + steps / self.streams)
        busiest = max(ceil_div(blocks, units) * 0.7, blocks / units)
        # Short runs waste memory bandwidth, most of all when their neighbours are read at another time.
        run, short = (self.columns * self.vector or p.plane) * size, 56 if rounds > 1 and pause_us else 20
        scattered = 1 if self.slabs == 1 else 1 + (short / run) ** 2 + 8 / run
        narrow = 1 + 4 / (self.vector * size) ** 2
        streaming = moved * busiest * scattered * narrow / BYTES_PER_US
        if not pause_us:
            return streaming
        short_of_registers = self.columns and self.vector > 4 and self.threads * self.per_cu > 512
        meeting = team / 150 + (0 if atomic else team * self.slab * self.sums * self.per_cu / 10_000)
        pauses = rounds * (pause_us + meeting) / (sqrt(min(self.per_cu, 4)) if rounds > 1 else 1)
        total = streaming * (1.1 if short_of_registers or self.threads < 256 else 1) + pauses
        spills = short_of_registers and self.streams == 2 and kept and rounds > 1  # in the loop over slabs
        return total * 1.5 if spills else total

    def build(self, file: str, team: int, **more: int) -> Build:
        p = self.problem
        registers = 65536 // (self.threads * self.per_cu)
        macros: dict[str, int | str] = {
            **{phase.name: p.phase is phase for phase in Phase},
            "ELEMENT": p.dtype.ctype,
            "INDEX": "u64" if p.x.size + 2 * team * self.threads * self.vector >= 2**31 else "u32",
            "SAVED": p.saved,
            "RUNNING": p.running,
            "ROWS": p.rows,
            "FEATURES": p.features,
            "PLANE": p.plane,
            "SLAB": self.slab,
            "COLUMNS": self.columns,
            "VECTOR": self.vector,
            "THREADS": self.threads,
            "PER_CU": self.per_cu,
            "TEAM": team,
            "UNROLLED": (8 if registers > 64 else 4) // self.streams,
        }
        return kernel_build(f"batchnorm/{file}/kernel.hip", {**macros, **more})


def tilings(p: BatchNorm, target: Target) -> Iterator[Tiling]:
    shapes = BLOCK_SHAPES if target.arch != "cpu" else ((64, 1),)
    for columns, vector in _cuts(p):
        for threads, per_cu in shapes:
            tiling = Tiling(p, target, columns, vector, threads, per_cu)
            fits = max(columns, tiling.slab) <= threads and threads * per_cu <= target.threads_per_cu
            if fits and tiling.static_bytes <= MAX_STATIC_BYTES and tiling.room >= 0 and tiling.slabs < 2**31:
                yield tiling


def _cuts(p: BatchNorm) -> Iterator[tuple[int, int]]:
    widest = 16 // p.dtype.size
    if p.plane > 1:
        yield from (
            (0, vector) for vector in {gcd(p.plane, widest), gcd(p.x.size, widest)} if vector <= p.plane
        )
    width = p.features * p.plane
    vector = gcd(width, widest)
    narrowest, whole = lcm(p.plane, vector) // vector, width // vector
    choices = {narrowest << doublings for doublings in range(7)} | {whole}
    yield from ((columns, vector) for columns in sorted(choices) if columns <= min(whole, 256))


def operands(p: BatchNorm) -> tuple[Argument, ...]:
    """The OPERANDS of formulas.h."""
    present = {t.name for t in p.tensors}
    names = (
        *("x", "dy", "dx" if p.phase is Phase.BACKWARD else "y", "scale", "bias"),
        *("saved_mean", "saved_inv_std", "running_mean", "running_var", "dscale", "dbias"),
    )
    return (
        *(Buffer(name if name in present else None) for name in names),
        Setting("epsilon"),
        Setting("momentum"),
    )


def fastest(estimates: list[tuple[float, Params]]) -> list[Params]:
    return [params for _, params in sorted(estimates, key=lambda pair: pair[0])[:MAX_SPACE]]
