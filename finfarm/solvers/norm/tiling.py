"""How a norm is cut into slabs and tiles (see walk.h), and what each cut is likely to cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import gcd, lcm

from finfarm.core import Target
from finfarm.core.plan import WORKSPACE, Argument, Buffer, Build, Launch, Scalar
from finfarm.operations.epilogue import Activation
from finfarm.solvers.base import Params, ceil_div, kernel_build, round_up
from finfarm.solvers.norm.view import Norm
from finfarm.solvers.sizes import Divisor, Macros, Size, bind

MAX_STATIC_BYTES = 46 * 1024
MAX_PARTS_BYTES = 24 * 1024
MAX_SPACE = 80  # configurations a solver offers: the ones estimated to be fastest
MAX_COLUMNS = 256
SMALL_TILE = 64  # channels; every block has a thread for each of so many
BYTES_PER_US = 27_000  # what one compute unit moves when all are busy
REREAD_COST = 0.7  # of reading data a second time, when some of it is still in the cache
BLOCK_SHAPES = ((256, 2), (512, 1), (256, 4), (512, 2), (1024, 1), (128, 8))  # threads, blocks a compute unit


def power_of_two_within(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)


@dataclass(frozen=True)
class Kernels:
    """A build, with the sizes that end the arguments of each of its kernels."""

    build: Build
    threads: int
    sizes: tuple[Scalar, ...]

    def launch(self, name: str, blocks: int, *args: Argument) -> Launch:
        return Launch(self.build, name, (blocks, 1, 1), self.threads, (*args, *self.sizes), early=True)


@dataclass(frozen=True)
class Tiling:
    norm: Norm
    target: Target
    columns: int  # vectors across a tile, or 0 where threads walk along planes
    planes: int  # the channels of a tile that is walked along planes
    vector: int
    threads: int
    per_cu: int

    @staticmethod
    def of(norm: Norm, target: Target, params: Params) -> "Tiling":
        cut = (params["columns"], params.get("planes", 1), params["vector"])
        return Tiling(norm, target, *cut, params["threads"], params["per_cu"])

    def params(self, **more: int) -> Params:
        return {
            "columns": self.columns,
            **({"planes": self.planes} if self.norm.group_norm and self.norm.planar else {}),
            "vector": self.vector,
            "threads": self.threads,
            "per_cu": self.per_cu,
            **more,
        }

    @cached_property
    def tile(self) -> int:
        """The channels that a block covers."""
        return self.columns * self.vector // self.norm.plane if self.columns else self.planes

    @cached_property
    def slab(self) -> int:
        """The channels that a team covers."""
        return max(self.tile, self.norm.group)

    @cached_property
    def tiles(self) -> int:
        """Across a slab."""
        return ceil_div(self.slab, self.tile)

    @cached_property
    def slabs(self) -> int:
        return self.norm.images * ceil_div(self.norm.channels, self.slab)

    @property
    def totals(self) -> int:
        """How many sums a team's blocks exchange."""
        return self.slab // self.norm.group * self.norm.sums

    @property
    def per_channel(self) -> int:
        """The threads that walk along one channel's planes."""
        return power_of_two_within(self.threads // self.tile)

    @property
    def resident(self) -> int:
        """The blocks that the device holds at once."""
        return self.per_cu * self.target.num_cu

    @property
    def few_registers(self) -> bool:
        return self.threads * self.per_cu > 512

    @property
    def short_per_cu(self) -> int:
        """The launch bound of short blocks. On AMD a bound on their registers only makes the compiler spill."""
        return 1 if self.target.platform == "amd" else self.per_cu

    @cached_property
    def step_bytes(self) -> int:
        """Of x and dy."""
        return self.threads * self.vector * self.norm.dtype.size * self.norm.streams

    @cached_property
    def _parts(self) -> int:
        """The floats of shared memory that one sum takes in sum_by_channel."""
        wave = self.target.wave
        if not self.columns:
            return self.threads // min(self.per_channel, wave)
        stored = 2 if self.norm.plane > self.vector > 2 else self.vector
        rows = self.threads // (self.columns if wave % self.columns else wave)
        return stored * (round_up(rows * self.columns, 32) + 2)

    @property
    def sums_at_once(self) -> int:
        return self.norm.sums if 4 * self.norm.sums * self._parts <= MAX_PARTS_BYTES else 1

    @cached_property
    def static_bytes(self) -> int:
        """TileState, and the arrays of FirstPass::reduce, sum_by_channel and exchange_totals."""
        norm = self.norm
        per_channel = norm.coefficients + 1 + norm.sums * (norm.group > 1)
        return 4 * (self.tile * per_channel + 2 * self.totals + self.sums_at_once * self._parts)

    def room(self, *, cooperative: bool = False) -> int:
        """The shared memory left for data in each block. The hardware reserves up to 2 KiB, alignment included.

        HIP admits a cooperative launch as if a compute unit had only one block's limit, even where it has more.
        """
        target = self.target
        pool = target.shared_per_block if cooperative and target.platform == "amd" else target.shared_per_cu
        return min(pool // self.per_cu, target.shared_per_block) - self.static_bytes - 2048

    @cached_property
    def _per_plane(self) -> int:
        """The most aligned vectors that one plane can touch."""
        plane, vector = self.norm.plane, self.vector
        return (plane + (2 * vector - 2) * min(plane % vector, 1)) // vector

    @cached_property
    def _tile_steps(self) -> int:
        norm = self.norm
        if self.columns:
            return ceil_div(norm.rows, self.threads // self.columns)
        return ceil_div(norm.rows * self._per_plane, self.per_channel)

    def steps(self, team: int) -> int:
        """The vectors that a thread visits, where `team` blocks share each tile."""
        return ceil_div(self._tile_steps, team)

    def short_steps(self, most: int) -> tuple[int, int]:
        """The blocks that share a tile if a thread takes at most so many steps, and the steps to compile for."""
        team = ceil_div(self._tile_steps, most)
        return team, most if self.norm.dynamic else self.steps(team)

    def lanes_for(self, terms: int) -> int:
        """How many lanes share a sum of so many terms."""
        return 32 if self.norm.dynamic else min(power_of_two_within(terms), 32)

    def partials_bytes(self, members: int) -> int:
        return round_up(4 * self.slabs * members * self.totals, 16)

    def terms_bytes(self, team: int) -> int:
        """For the terms of group norm's dscale and dbias."""
        norm = self.norm
        return 8 * norm.images * team * norm.channels if norm.has_terms else 0

    def parameter_gradients(self, kernels: Kernels, team: int, offset: int) -> list[Launch]:
        """The launch that adds up those terms, which lie at this offset of the workspace."""
        if not self.norm.has_terms:
            return []
        blocks = ceil_div(self.norm.channels * self.lanes_for(self.norm.images * team), self.threads)
        args = (Buffer(WORKSPACE, offset), Buffer("dscale"), Buffer("dbias"))
        return [kernels.launch("finfarm_groupnorm_parameter_gradients", blocks, *args)]

    def estimate_us(self, team: int, kept: int, pause_us: float, *, clustered: bool = False) -> float:
        """A rough time, if `kept` steps stay on chip and each block spends `pause_us` between its passes.

        The constants were fitted to times on an H200. They only put a solver's configurations in order.
        """
        norm, steps, units = self.norm, self.steps(team), self.target.num_cu
        blocks, resident, usable = self.slabs * self.tiles * team, self.resident, units
        # A cluster stays within one group of compute units, so some are left over.
        if clustered and team >= 4:
            fit = self.target.shared_per_cu // (self.static_bytes + 2048 + kept * self.step_bytes)
            usable = ceil_div(9 * units, 10)
            resident = usable * max(self.per_cu, min(fit, 1280 // self.threads))
        rounds = ceil_div(blocks, resident)
        moved = self.step_bytes * (steps * (norm.transfers / norm.streams - 1) + REREAD_COST * (steps - kept))
        busiest = max(ceil_div(blocks, usable) * 0.75, blocks / units)
        narrow = 1 + 5 / (self.vector * norm.dtype.size) ** 2
        streaming = moved * busiest * self._scatter(rounds > 1 and pause_us > 0) * narrow / BYTES_PER_US
        if not pause_us:
            return streaming
        if norm.epilogue.activation in (Activation.SILU, Activation.GELU):  # more threads hide their latency
            streaming *= 1 + 48 / (self.threads * min(self.per_cu, ceil_div(blocks, units)))
        overlap = min(self.per_cu, 4) ** 0.4 if rounds > 1 else 1
        total: float = streaming + rounds * (pause_us + team / 150 + self.tile / 256) / overlap
        short_of_registers = self.columns and self.vector > 4 and self.few_registers
        loops_over_slabs = kept and rounds > 1
        spills = short_of_registers and norm.backward and (loops_over_slabs or norm.through_activation)
        return total * 1.5 if spills else total

    def _scatter(self, in_rounds: bool) -> float:
        """Short runs waste memory bandwidth, most of all when their neighbours are read at another time."""
        norm, size = self.norm, self.norm.dtype.size
        if not self.columns and norm.rows == 1:  # a thread's next step reads the neighbours
            return 1 + 8 / (self.per_channel * self.vector * size)
        if self.slabs * self.tiles == norm.images:
            return 1
        run = (self.columns * self.vector or norm.plane) * size
        splits_sectors = norm.plane == 1 and run % 32
        return 1 + ((32 if in_rounds else 16) / run) ** 2 + (24 if splits_sectors else 8) / run

    def kernels(self, folder: str, team: int, **more: int | str) -> Kernels:
        """A `team` that depends on the batch or the image must be marked."""
        norm = self.norm
        wide = not norm.dynamic and norm.size + 2 * team * self.threads * self.vector >= 2**31
        macros: Macros = {
            "INDEX": "u64" if wide else "u32",
            "SLABS": Divisor(self.slabs) if norm.group_norm else self.slabs,
            "STEPS": Size(self.steps(team)),
            "TILE": self.tile,
            "COLUMNS": self.columns,
            "VECTOR": self.vector,
            "THREADS": self.threads,
            "PER_CU": self.per_cu,
            "TEAM": team,
            "SUMS_AT_ONCE": "SUMS" if self.sums_at_once > 1 else 1,
            "UNROLLED": max((4 if self.few_registers else 8) // norm.reads, 2),
        }
        if not self.columns:
            macros["PER_PLANE"] = Divisor(self._per_plane)
            macros["RAGGED"] = self.vector > 1 if norm.dynamic else norm.plane % self.vector > 0
        if norm.has_terms:
            macros["TERM_LANES"] = self.lanes_for(norm.images * team)
        defines, sizes = bind({**norm.macros, **macros, **more}, norm.dynamic)
        return Kernels(kernel_build(f"norm/{folder}/kernel.hip", defines), self.threads, sizes)


def tilings(norm: Norm, target: Target) -> Iterator[Tiling]:
    """Some may come twice."""
    shapes = BLOCK_SHAPES if target.arch != "cpu" else ((64, 1),)
    cuts = chain(
        ((0, *cut) for cut in _along_planes(norm)),
        ((columns, 1, vector) for columns, vector in _in_columns(norm)),
    )
    for columns, planes, vector in cuts:
        for most, per_cu in shapes:
            threads = most if columns else round_up(planes * power_of_two_within(most // planes), target.wave)
            tiling = Tiling(norm, target, columns, planes, vector, threads, per_cu)
            fits = max(columns, tiling.tile) <= most and most * per_cu <= target.threads_per_cu
            if (
                fits
                and tiling.static_bytes <= MAX_STATIC_BYTES
                and tiling.room() >= 0
                and tiling.slabs < 2**31
            ):
                yield tiling


def _along_planes(norm: Norm) -> Iterator[tuple[int, int]]:
    """(planes, vector). Group norm's planes may be short, so a tile may take several groups."""
    if not norm.planar:
        return
    widest = 16 // norm.dtype.size
    if norm.dynamic:  # the tensor must end with a whole vector
        vectors = [gcd(norm.channels, widest)]
    else:
        vectors = sorted(
            each for each in {gcd(norm.plane, widest), gcd(norm.size, widest)} if each <= norm.plane
        )
    for tile in (norm.group << doublings for doublings in range(8 if norm.group_norm else 1)):
        if tile == norm.group or (tile <= norm.channels and tile * norm.plane < 2**16):
            yield from ((tile, vector) for vector in vectors)
        if tile == norm.group > SMALL_TILE:
            yield from ((8, vector) for vector in vectors)


def _in_columns(norm: Norm) -> Iterator[tuple[int, int]]:
    """(columns, vector)."""
    if norm.planar and (norm.group_norm or norm.dynamic):
        return
    widest, width = 16 // norm.dtype.size, norm.channels * norm.plane
    longest = gcd(width, widest)
    # Each element of a vector takes six registers for its coefficients and sums behind an activation.
    for vector in (longest, 4) if norm.through_activation and longest > 4 else (longest,):
        narrowest, whole = lcm(norm.group * norm.plane, vector) // vector, width // vector
        choices = {narrowest << doublings for doublings in range(7)} | {whole}
        choices |= {whole // parts for parts in range(2, 9) if whole % (parts * narrowest) == 0}
        yield from ((columns, vector) for columns in sorted(choices) if columns <= min(whole, MAX_COLUMNS))
    if norm.group_norm and lcm(norm.group, longest) > SMALL_TILE:
        vector = gcd(norm.group, widest)
        yield min(norm.group, SMALL_TILE) // vector, vector


def fastest(estimates: list[tuple[float, Params]]) -> list[Params]:
    ranked = {tuple(params.items()): params for _, params in sorted(estimates, key=lambda pair: pair[0])}
    return list(ranked.values())[:MAX_SPACE]
