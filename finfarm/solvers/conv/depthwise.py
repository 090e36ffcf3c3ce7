"""Depthwise convolution with the filter in registers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import hypot, lcm

from finfarm.backends.plan import Plan
from finfarm.problems import Conv, Direction, DType, Target
from finfarm.solvers.base import Params, Solver, ceil_div, combinations, round_up
from finfarm.solvers.conv.estimate import (
    BYTES_A_CLOCK,
    LATENCY,
    REGISTER_FILE,
    even_lengths,
    in_rounds,
    issuing,
    shortlist,
)
from finfarm.solvers.conv.splits import filtering_plan
from finfarm.solvers.conv.window import Axis, Strip, axes

MAX_REGISTERS = 240
MAX_SPAN = 64
MAX_DILATION = 4
CODE_BUDGET = 1000  # multiply-adds in the unrolled loop; more would crowd the instruction cache


_strip = lru_cache(Strip)  # hundreds of schedules share a few


@dataclass(frozen=True)
class Schedule:
    """What follows from the parameters. The kernel's opening comment explains the words."""

    problem: Conv
    target: Target
    vec: int
    strip: int
    run: int
    staged: int
    threads: int  # at most
    ahead: int

    @cached_property
    def across(self) -> Strip:
        return _strip(self.problem, self.strip, self.vec, self.vec)

    @cached_property
    def down(self) -> Axis:
        return axes(self.problem)[0]

    @property
    def gradient(self) -> bool:
        return self.problem.direction is Direction.BACKWARD_WEIGHTS

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.axis.taps

    @cached_property
    def slots(self) -> int:
        return (self.down.last(1) - self.down.first) // self.down.down + 1

    @property
    def steps(self) -> int:
        return self.run + self.slots - 1

    @property
    def products(self) -> int:
        """A thread's multiply-adds in a step."""
        return self.taps * self.strip * self.vec

    @cached_property
    def unrolled(self) -> int:
        if self.staged == 2 and self.run * self.products <= CODE_BUDGET:
            return self.steps
        # Unrolling saves backward weights the moves that age its rows of dy.
        periods = (self.slots, 2) if self.gradient else ()
        wanted = (lcm(self.ahead, period) for period in periods)
        return next((count for count in wanted if count * self.products <= CODE_BUDGET), self.ahead)

    @cached_property
    def registers(self) -> int:
        across, size = self.across, self.problem.dtype.size
        window, strip = self.down.down * across.reached * self.vec, self.down.up * across.targets * self.vec
        packed = min(4 // size, self.vec * across.grains[0])
        requested = self.ahead * (window + self.gradient * strip) // packed
        return self.taps * self.vec + self.slots * strip + window + requested + 30 + 12 * self.gradient

    @cached_property
    def block(self) -> tuple[int, int, int]:
        """Lanes, parts and bands."""
        problem, strips = self.problem, self.across.count
        runs = ceil_div(self.down.steps, self.run)
        vectors = problem.c // self.vec
        if self.staged:
            bands = ceil_div(runs, max(1, self.threads // strips))
            parts = ceil_div(runs, bands) * strips
            return (self._fill(parts, vectors) if bands == 1 else 1), parts, bands
        units = problem.n * runs * strips
        if problem.x_last:
            fewest = 64 // (self.vec * problem.dtype.size)
            wide = [
                lanes for lanes in even_lengths(vectors, (16, 32, 64)) if lanes >= min(fewest, vectors)
            ] or [fewest]
            shapes = [
                (lanes, min(units, self.threads // lanes), 1) for lanes in wide[:: 1 if self.gradient else -1]
            ]
            return min(shapes, key=lambda shape: ceil_div(vectors, shape[0]) / shape[1])
        parts = min(units, self.threads)
        return self._fill(parts, vectors), parts, 1

    def _fill(self, group: int, needed: int) -> int:
        """How many groups of threads make a block in which the fewest idle."""
        most = max(1, min(needed, self.threads // group))

        def launched(count: int) -> int:
            return ceil_div(needed, count) * round_up(count * group, self.target.wave)

        return min(range(most, most // 2, -1), key=launched)

    @property
    def block_threads(self) -> int:
        return round_up(self.block[0] * self.block[1], self.target.wave)

    @property
    def runs(self) -> int:
        return round_up(ceil_div(self.down.steps, self.run), self.block[2])

    @property
    def run_rows(self) -> int:
        return self.down.last(self.run) + 1 - self.down.first

    @cached_property
    def mirrors(self) -> tuple[int, int, int]:
        """The elements of shared memory for the source, the target and the filters."""
        lanes, _, bands = self.block
        down, across, word = self.down, self.across.axis, 16 // self.problem.dtype.size
        band = self.runs // bands * self.run
        rows = (
            (down.source, down.target) if bands == 1 else (down.last(band) + 1 - down.first, band * down.up)
        )
        source, target, filters = (
            round_up(lanes * count, word) + word if count else 0
            for count in (
                (self.staged > 0) * rows[0] * across.source,
                (self.staged > 1) * rows[1] * across.target,
                0 if self.gradient else self.vec * self.taps,
            )
        )
        return source, target, filters

    @cached_property
    def shared_bytes(self) -> int:
        sums = self.gradient * 4 * self.across.axis.taps * self.vec * (self.block_threads + 1)
        return max(sum(self.mirrors) * self.problem.dtype.size, sums)

    @cached_property
    def resident(self) -> int:
        """The blocks that a compute unit holds at once."""
        by_registers = REGISTER_FILE // round_up(self.registers, 8) // 128 * 128
        by_threads = min(by_registers, self.target.threads_per_cu // 2) // self.block_threads
        return max(1, min(by_threads, self.target.shared_per_cu // (self.shared_bytes + 1024)))

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """Chunks of channels, splits of the jobs, and the jobs that a block takes in turn."""
        lanes, parts, _ = self.block
        chunks = ceil_div(self.problem.c, lanes * self.vec)
        jobs = ceil_div(self.problem.n * self.runs * self.across.count, parts)
        if not self.gradient:
            return chunks, jobs, 1
        # Each block ends with a reduction, so take few, but a number that the compute units share evenly.
        room = self.resident * self.target.num_cu
        counts = range(max(1, chunks * jobs // (3 * room)), min(jobs, 2 * ceil_div(chunks * jobs, room)) + 1)
        repeat = min(
            counts[:: len(counts) // 32 + 1] or [jobs],
            key=lambda count: ceil_div(chunks * ceil_div(jobs, count), room) * (count + 0.5),
        )
        return chunks, ceil_div(jobs, repeat), repeat

    @property
    def valid(self) -> bool:
        return (
            self.across.span <= MAX_SPAN
            and (self.ahead == 1 or self.ahead * self.products <= CODE_BUDGET)
            and (self.ahead == 1 or self.gradient or not self.staged)
            and self.registers <= MAX_REGISTERS - 24 * (self.target.platform == "amd")
            and self.block_threads <= max(self.threads, self.target.wave)
            and self.shared_bytes <= self.target.shared_per_block
        )

    def _bank_clocks(self, columns: int, rows: int, axis: tuple[int, int], grain: int) -> int:
        """What a wave's access to a staged plane takes, if a unit is `rows` × `columns` of it."""
        (height, width), size, strips = axis, self.problem.dtype.size, self.across.count
        together = min(32, 128 // (grain * size))
        parts = min(self.block[1], together)
        return _conflicts(together, parts, strips, size * height * width, size * rows * width, size * columns)

    @cached_property
    def clocks(self) -> float:
        """A rough time, only for ordering: what instructions, memory and waiting would each take."""
        down, across, size = self.down, self.across, self.problem.dtype.size
        chunks, splits, repeat = self.grid
        reads, writes = (
            down.down * across.span / across.grains[0],
            down.up * across.targets / across.grains[1],
        )
        step = 3 * reads + down.down * across.reached * self.vec * (size == 2) + 4 * self.slots
        row = self.products + 2 * writes + across.targets * down.up * self.vec * (size == 2)
        work = self.steps * step + self.run * row + 2 * self.taps * self.vec + 120
        if self.staged:  # four schedulers share the banks
            source = self.strip * across.axis.down, self.run * down.down, (down.source, across.axis.source)
            target = across.targets, self.run * down.up, (down.target, across.axis.target)
            banks = self.steps * reads * self._bank_clocks(*source, across.grains[0])
            work = hypot(work, 4 * (banks + self.run * writes * self._bank_clocks(*target, across.grains[1])))
        memory = self.problem.traffic / (chunks * splits * repeat) / BYTES_A_CLOCK
        if self.problem.x_last:
            memory *= 1 + 8 / (size * self.block[0] * self.vec)
        else:  # short rows and narrow accesses leave a wave's addresses scattered
            scatter = (1 + 20 / (size * across.axis.target)) * (across.targets / across.grains[1]) ** 0.5
            memory *= scatter ** (2 - self.staged)
        if not self.staged:  # neighbouring runs read the same rows
            memory *= 1 + 0.3 * (self.slots - 1) / self.run
        streamed = not self.staged or (self.staged == 1 and self.gradient)
        waiting = (2 + streamed * self.steps / self.ahead) * LATENCY
        waiting += bool(self.staged) * 1.3 * (work + memory)  # a staged block copies, then computes

        def side_by_side(count: int) -> float:
            return hypot(work * issuing(count * self.block_threads), count * memory, waiting)

        return repeat * in_rounds(ceil_div(chunks * splits, self.target.num_cu), self.resident, side_by_side)


@lru_cache(maxsize=1024)
def _conflicts(together: int, parts: int, strips: int, plane: int, run: int, strip: int) -> int:
    """The clocks of a wave's access, `together` threads at a time. The last three are distances in bytes."""
    units = (divmod(thread, parts) for thread in range(together))
    starts = (lane * plane + part // strips * run + part % strips * strip for lane, part in units)
    banks = Counter([word % together for word in {start * together // 128 for start in starts}])
    return 32 // together * max(banks.values())


def _candidates(problem: Conv) -> Iterator[Params]:
    down, across = axes(problem)
    runs = even_lengths(down.steps, (2, 4, 8, 16, 32, 64))
    if problem.x_last:
        vecs = [vec for vec in (1, 2, 4, 8) if problem.c % vec == 0 and vec * problem.dtype.size <= 16]
        strips = even_lengths(across.steps, (1, 2, 4, 8))
        yield from combinations(
            vec=vecs[-3:], strip=strips, run=runs, staged=[0], threads=(128, 256), ahead=(1, 2, 3, 4)
        )
        yield from combinations(vec=[1], strip=[1], run=runs[-1:], staged=[0], threads=[128], ahead=[1])
        return
    strips = sorted({*(s for s in (1, 2, 4, 8) if s <= across.steps), *even_lengths(across.steps, (8, 16))})
    yield from combinations(vec=[1], strip=strips, run=runs, staged=(1, 2), threads=(64, 128, 256), ahead=[1])
    yield from combinations(vec=[1], strip=strips, run=runs, staged=(0, 1), threads=[128], ahead=(2, 4))
    yield from combinations(vec=[1], strip=strips, run=runs, staged=[0], threads=[128], ahead=[1])


def _schedules(problem: Conv, target: Target) -> Iterator[tuple[Params, Schedule]]:
    schedules = ((params, Schedule(problem, target, **params)) for params in _candidates(problem))
    return ((params, schedule) for params, schedule in schedules if schedule.valid)


@lru_cache(maxsize=64)
def _ranked(problem: Conv, target: Target) -> list[Params]:
    estimates = [(schedule.clocks, params) for params, schedule in _schedules(problem, target)]
    return shortlist(estimates, ("vec", "strip", "staged"))


class ConvDepthwise(Solver[Conv]):
    """One filter for each channel, in 2D: every direction, either layout."""

    kind = Conv
    precedence = 2

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if not problem.groups == problem.c == problem.k:
            return "it needs one input and one output channel in each group"
        if problem.dims != 2:
            return "it is for 2D"
        if max(problem.dilation) > MAX_DILATION:
            return f"past a dilation of {MAX_DILATION}, its window is mostly gaps"
        if problem.dtype is DType.INT8:
            return "it is for floating-point types"
        if problem.x_last != problem.y_last:
            return "x and y have different layouts"
        if max(problem.x.size, problem.y.size) // problem.c >= 2**30:
            return "it counts a channel's pixels in 32 bits"
        if not any(_schedules(problem, target)):
            return "the filter's window does not fit in registers"
        return None

    def space(self, problem: Conv, target: Target) -> list[Params]:
        return _ranked(problem, target)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        schedule = Schedule(problem, target, **params)
        down = schedule.down
        lanes, parts, bands = schedule.block
        chunks, splits, repeat = schedule.grid
        defines: dict[str, int | str] = schedule.across.defines | {
            "WEIGHT_GRADIENT": schedule.gradient,
            "CHANNELS_LAST": problem.x_last,
            "STAGED": schedule.staged,
            "N": problem.n,
            "C": problem.c,
            "AXIS_H": down.arguments(down.first),
            "CORNER_H": down.first,
            "SOURCE_H": down.source,
            "TARGET_H": down.target,
            "RUN": schedule.run,
            "RUNS": schedule.runs,
            "RUN_ROWS": schedule.run_rows,
            "SLOTS": schedule.slots,
            "AHEAD": schedule.ahead,
            "UNROLLED": schedule.unrolled,
            "LANES": lanes,
            "PARTS": parts,
            "BANDS": bands,
            "REPEAT": repeat,
            "RESIDENT": schedule.resident if target.platform == "nvidia" else 1,
            "TARGET_AT": schedule.mirrors[0],
            "FILTER_AT": sum(schedule.mirrors[:2]),
        }
        return filtering_plan(
            problem,
            target,
            "depthwise",
            defines,
            (chunks, splits),
            schedule.block_threads,
            schedule.shared_bytes,
        )
