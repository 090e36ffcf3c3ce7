"""Convolution with small groups, as block-diagonal products on the matrix cores."""

from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache
from math import gcd, hypot, prod

from finfarm.backends.plan import Plan
from finfarm.problems import Conv, Direction, DType, Target
from finfarm.solvers.base import Params, Solver, ceil_div, combinations, round_up
from finfarm.solvers.conv.estimate import BYTES_A_CLOCK, LATENCY, REGISTER_FILE, even_lengths, shortlist
from finfarm.solvers.conv.matrix_cores import fragment_bytes, present
from finfarm.solvers.conv.splits import filtering_plan
from finfarm.solvers.conv.window import axes, index_type

SLAB = 16
MAX_REGISTERS = 240


@dataclass(frozen=True)
class Patch:
    """A window on a tensor, as the kernel's Patch takes it."""

    height: int
    width: int
    rows: int
    columns: int
    grain: int

    @property
    def pixels(self) -> int:
        return self.rows * (self.columns + 1)


@dataclass(frozen=True)
class Jobs:
    """What follows from the parameters. The kernel's opening comment explains the words."""

    problem: Conv
    target: Target
    slabs: int
    run: int  # this and the columns count steps
    runs: int
    columns: int
    images: int

    @property
    def gradient(self) -> bool:
        return self.problem.direction is Direction.BACKWARD_WEIGHTS

    @cached_property
    def patches(self) -> tuple[Patch, Patch, int]:
        """The source's, the target's, and the column at which the source's first begins."""
        down, across = axes(self.problem)
        most = 1 if self.problem.x_last else 4
        rows = down.last(self.run * self.runs) + 1 - down.first
        if self.columns >= across.steps:  # whole rows need no margin, as the zero column is their padding
            grain, corner, wide, columns = gcd(most, across.source), 0, across.source, across.target
        else:
            grain = gcd(most, across.source, self.columns * across.down)
            corner, columns = across.first // grain * grain, self.columns * across.up
            wide = round_up(across.last(self.columns) + 1 - corner, grain)
        target_rows, target_grain = self.run * self.runs * down.up, gcd(most, across.target, columns)
        source = Patch(down.source, across.source, rows, wide, grain)
        return source, Patch(down.target, across.target, target_rows, columns, target_grain), corner

    @property
    def team(self) -> int:
        """The waves that share a slab."""
        units = self.images * self.runs * self.patches[1].columns
        return ceil_div(units, fragment_bytes(self.target) // 2 if self.gradient else 16)

    @property
    def threads(self) -> int:
        return self.slabs * self.team * self.target.wave

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """The patches along the batch, the height and the width."""
        patch = self.patches[1]
        return (
            ceil_div(self.problem.n, self.images),
            ceil_div(patch.height, patch.rows),
            ceil_div(patch.width, patch.columns),
        )

    @property
    def slab_weights(self) -> int:
        return SLAB * self.problem.w.size // self.problem.k

    @cached_property
    def shared_bytes(self) -> int:
        source, target = (
            2 * self.images * patch.pixels * (SLAB * self.slabs + 8) for patch in self.patches[:2]
        )
        if self.gradient:
            return max(source + target, 4 * self.slabs * self.team * self.slab_weights)
        return source + max(target, 2 * self.slabs * prod(self.problem.filter) * SLAB * (SLAB + 8))

    def _items(self, patch: Patch) -> int:
        """Of one thread."""
        return ceil_div(
            self.images * patch.rows * patch.columns // patch.grain * 2 * self.slabs, self.threads
        )

    @cached_property
    def registers(self) -> int:
        source, target, _ = self.patches
        taps, fragment = prod(self.problem.filter), 8 if self.target.has("wmma_gfx11") else 4
        sums = 256 // self.target.wave
        held = (
            taps * sums + 6 * fragment
            if self.gradient
            else (taps + 2) * fragment + target.rows // self.runs * sums
        )
        words = [4 if self.problem.x_last else 8 * ceil_div(patch.grain, 2) for patch in (source, target)]
        loaded = self._items(source) * (words[0] + 2) + self._items(target) * (self.gradient * words[1] + 2)
        return held + loaded + 24 + 12 * (fragment - 4)  # compilers read a dozen fragments ahead

    @cached_property
    def resident(self) -> int:
        by_registers = REGISTER_FILE // round_up(self.registers, 8) // 128 * 128 // self.threads
        return min(by_registers, self.target.shared_per_cu // (self.shared_bytes + 1024))

    @property
    def chunks(self) -> int:
        return self.problem.c // (SLAB * self.slabs)

    @property
    def splits(self) -> int:
        """As many as are resident at once, so that a block reads or writes its filters once."""
        jobs = prod(self.counts)
        return ceil_div(jobs, ceil_div(jobs, max(1, self.resident * self.target.num_cu // self.chunks)))

    @property
    def valid(self) -> bool:
        fits = self.registers <= MAX_REGISTERS and self.shared_bytes <= self.target.shared_per_block
        return fits and self.threads <= 512 and self.resident > 0

    @property
    def clocks(self) -> float:
        """A rough time, only for ordering."""
        source, target, _ = self.patches
        turns, channels = ceil_div(prod(self.counts), self.splits), SLAB * self.slabs
        blocks = ceil_div(self.chunks * self.splits, self.target.num_cu)
        # Rows that two patches share come from the cache, and short runs of bytes waste part of what is fetched.
        moved = 2 * self.images * channels * (0.7 * source.pixels + 1.3 * target.pixels)
        run_bytes = 2 * (channels if self.problem.x_last else target.rows * target.columns)
        memory = moved * (1 + 24 / run_bytes) / BYTES_A_CLOCK
        products = self.slabs * self.team * target.rows // self.runs * prod(self.problem.filter) * 3.5
        work = products + (self._items(source) + self._items(target)) * self.threads / 4 * source.grain
        job = hypot(blocks * memory, blocks * work, work + 2 * LATENCY)
        filters = blocks * self.slabs * self.slab_weights * (8 / BYTES_A_CLOCK / 2 if self.gradient else 0.15)
        return ceil_div(blocks, self.resident) * LATENCY + (turns + 0.3) * job + filters


@lru_cache(maxsize=64)
def _ranked(problem: Conv, target: Target) -> list[Params]:
    down, across = axes(problem)
    candidates = combinations(
        slabs=[count for count in (1, 2, 3, 4) if problem.c % (SLAB * count) == 0],
        run=even_lengths(down.steps, (1, 2, 4, 8)),
        runs=(1, 2, 4),
        columns=sorted({min(across.steps, most) for most in (16, 32, 64, 128)}),
        images=(1, 2) if problem.n > 1 else [1],
    )
    tight = (p for p in candidates if p["run"] * (p["runs"] - 1) < down.steps)
    jobs = ((params, Jobs(problem, target, **params)) for params in tight)
    return shortlist([(job.clocks, params) for params, job in jobs if job.valid], ("slabs", "run"))


class SmallGroups(Solver[Conv]):
    """2, 4, 8 or 16 channels in a group, as in ResNeXt: every direction, either layout.

    The zeros between the groups are multiplied too, so an infinity or a NaN spreads over its 16 channels.
    """

    kind = Conv
    algorithm = "ImplicitGEMM"

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.dtype not in (DType.FP16, DType.BF16):
            return "it is for fp16 and bf16"
        if not present(target):
            return f"{target.arch} has no matrix cores"
        if problem.c != problem.k or problem.c // problem.groups not in (2, 4, 8, 16):
            return "it needs 2, 4, 8 or 16 channels in a group, as many out as in"
        if problem.c % SLAB:
            return f"it needs a multiple of {SLAB} channels"
        if problem.dims != 2:
            return "it is for 2D"
        if problem.x_last != problem.y_last:
            return "x and y have different layouts"
        if max(problem.x.size, problem.y.size) // problem.c >= 2**30:
            return "it counts a channel's pixels in 32 bits"
        if not _ranked(problem, target):
            return "the filter does not fit in registers"
        return None

    def space(self, problem: Conv, target: Target) -> list[Params]:
        return _ranked(problem, target)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        jobs = Jobs(problem, target, **params)
        down, across = axes(problem)
        *patches, corner = jobs.patches
        defines: dict[str, int | str] = {
            "T": problem.dtype.ctype,
            "Index": index_type(problem),
            "FLIPPED": problem.direction is Direction.BACKWARD_DATA,
            "WEIGHT_GRADIENT": jobs.gradient,
            "CHANNELS_LAST": problem.x_last,
            "FILTERS_LAST": problem.w_last,
            "N": problem.n,
            "C": problem.c,
            "GROUP": problem.c // problem.groups,
            "AXIS_H": down.arguments(down.first),
            "AXIS_W": across.arguments(corner),
            "CORNER_H": down.first,
            "CORNER_W": corner,
            "SLABS": jobs.slabs,
            "IMAGES": jobs.images,
            "RUNS": jobs.runs,
            "RUN_HEIGHT": jobs.run * down.up,
            "RUN_ROWS": down.last(jobs.run) + 1 - down.first,
            "COLUMNS": jobs.patches[1].columns,
            "PATCHES_H": jobs.counts[1],
            "PATCHES_W": jobs.counts[2],
            "JOBS": prod(jobs.counts),
            "SPLITS": jobs.splits,
            "RESIDENT": jobs.resident if target.platform == "nvidia" else 1,
            "SHARED_BYTES": jobs.shared_bytes,
        }
        for name, patch in zip(("SOURCE_PATCH", "TARGET_PATCH"), patches, strict=True):
            defines[name] = ", ".join(map(str, astuple(patch)))
        return filtering_plan(
            problem,
            target,
            "small_groups",
            defines,
            (jobs.chunks, jobs.splits),
            jobs.threads,
            jobs.shared_bytes,
        )
