"""The work of one thread and one block of kernel.hip, whose opening comment defines the terms."""

from collections import Counter
from functools import cached_property, lru_cache
from math import hypot

from finfarm.core import Target
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import ceil_div, round_up
from finfarm.solvers.conv.estimate import balanced_length, balanced_lengths
from finfarm.solvers.conv.window import Strip, axes


class Thread:
    """It has `vec` channels of a strip, and slides down them step by step."""

    def __init__(self, problem: Conv, vec: int, strip: int, dynamic: bool) -> None:
        self.problem, self.vec, self.strip, self.dynamic = problem, vec, strip, dynamic
        self.gradient = problem.direction is Direction.BACKWARD_WEIGHTS
        self.down = down = axes(problem)[0]
        self.across = across = Strip(problem, strip, vec, vec, dynamic)
        self.taps = down.taps * across.axis.taps
        self.slots = (down.last(1) - down.first) // down.down + 1
        self.products = self.taps * strip * vec  # multiply-adds in a step
        # A step's elements, and the accesses that move them.
        self.sources, self.targets = down.down * across.reached * vec, down.up * across.targets * vec
        self.reads = down.down * across.span / across.vector_pixels[0]
        self.writes = down.up * across.targets / across.vector_pixels[1]

    def registers(self, ahead: int, target: Target) -> int:
        """In backward weights, AMD's compiler tends to hold prefetched rows as floats, and an address for each load."""
        widened = self.gradient and target.platform == "amd"
        packed = 1 if widened else min(4 // self.problem.dtype.size, self.vec * self.across.vector_pixels[0])
        prefetched = ahead * (self.sources + self.gradient * self.targets) // packed
        held = self.taps * self.vec + self.slots * self.targets + self.sources
        epilogue = self.problem.epilogue
        per_channel = self.vec * (epilogue.scale + epilogue.bias)
        fused = 4 * bool(epilogue) + per_channel + self.targets // packed * epilogue.add
        addresses = widened * ahead * int(2 * (self.reads + self.writes))
        return held + prefetched + addresses + fused + 30 + 12 * self.gradient

    def instructions(self, run: int) -> float:
        widened = self.problem.dtype.size == 2
        step = 3 * self.reads + self.sources * widened + 4 * self.slots
        row = self.products + 2 * self.writes + self.targets * widened
        return (run + self.slots - 1) * step + run * row + 2 * self.taps * self.vec + 120


class Block:
    """Up to `most` threads, as lanes times parts, each of which takes `run` steps.

    A dynamic block always has `most` threads. Unless it is staged, `run` is only the most that they take.
    """

    def __init__(self, thread: Thread, target: Target, run: int, staged: int, most: int) -> None:
        problem, down = thread.problem, thread.down
        if thread.dynamic and not staged:
            run = balanced_length(down.steps, run)
        self.thread, self.target, self.run, self.staged = thread, target, run, staged
        self.flat = thread.dynamic and staged == 2 and not thread.gradient
        self.steps = run + thread.slots - 1
        runs = ceil_div(down.steps, run)
        self.lanes, self.parts, self.bands = self._shape(runs, most)
        self.runs = round_up(runs, self.bands)
        self.band = self.runs // self.bands * run  # in steps
        self.threads = most if thread.dynamic else round_up(self.lanes * self.parts, target.wave)
        self.chunks = 1 if self.flat else ceil_div(problem.c, self.lanes * thread.vec)
        images = problem.n * problem.c if self.flat else problem.n
        self.jobs = ceil_div(images * self.runs * thread.across.count, self.parts)
        self.shared_sizes = self._flat_sizes() if self.flat else self._shared_sizes()
        reach = max(thread.across.span, thread.across.targets) + 2  # of a ShiftedSegment, at either end
        self.margin = round_up(reach, 8) if thread.dynamic and staged else 0
        sums = thread.gradient * 4 * thread.across.axis.taps * thread.vec * (self.threads + 1)
        self.shared_bytes = max((sum(self.shared_sizes) + 3 * self.margin) * problem.dtype.size, sums)
        self.fits = (
            self.lanes * self.parts <= max(most, target.wave) and self.shared_bytes <= target.shared_per_block
        )

    def _shape(self, runs: int, most: int) -> tuple[int, int, int]:
        """Lanes, parts and bands."""
        thread, wave = self.thread, self.target.wave
        problem, strips = thread.problem, thread.across.count
        vectors = problem.c // thread.vec
        if self.flat:
            return 1, max(1, most // strips) * strips, 1
        if self.staged:
            bands = ceil_div(runs, max(1, most // strips))
            parts = ceil_div(runs, bands) * strips
            if thread.dynamic:
                return balanced_length(vectors, max(1, most // (runs * strips))), parts, bands
            return (_filling_lanes(parts, vectors, most, wave) if bands == 1 else 1), parts, bands
        parts = most if thread.dynamic else min(problem.n * runs * strips, most)
        if not problem.x_last:
            return _filling_lanes(parts, vectors, most, wave), parts, 1
        lanes = _wide_lanes(parts, vectors, most, thread.vec * problem.dtype.size, thread.gradient)
        return lanes, min(parts, most // lanes), 1

    def _shared_sizes(self) -> tuple[int, int, int]:
        """The elements of shared memory for the source, the target and the filters."""
        thread, word = self.thread, 16 // self.thread.problem.dtype.size
        down, across, whole = thread.down, thread.across.axis, 1 // self.bands
        rows = (  # of a whole plane if there is one band. This has no branch, so it holds for every size
            whole * down.source + (1 - whole) * down.sources(self.band),
            whole * down.target + (1 - whole) * self.band * down.up,
        )

        def padded(count: int) -> int:
            return round_up(self.lanes * count, word) + word

        return (
            padded(rows[0] * across.source) if self.staged > 0 else 0,
            padded(rows[1] * across.target) if self.staged > 1 else 0,
            0 if thread.gradient else padded(thread.vec * thread.taps),
        )

    def _flat_sizes(self) -> tuple[int, int, int]:
        """As `_shared_sizes`. From one plane to the next, the source may advance by `more` rows than within one."""
        down, across, word = self.thread.down, self.thread.across, 16 // self.thread.problem.dtype.size
        later, advance = self.parts // across.count - 1, self.run * down.down
        left_over = max(0, down.source - (self.runs - 1) * advance - down.first)
        more = max(0, left_over + max(down.first, 0) - advance)
        rows = later * advance + down.sources(self.run) + ceil_div(later, self.runs) * more
        source, target = rows * across.axis.source, (later + 1) * self.run * down.up * across.axis.target
        return round_up(source, word) + word, round_up(target, word) + word, 0

    @cached_property
    def work(self) -> float:
        """A thread's instructions, or the clocks of the banks, which four schedulers share."""
        thread, run = self.thread, self.run
        if not self.staged:
            return thread.instructions(run)
        down, across, (read, written) = thread.down, thread.across.axis, thread.across.vector_pixels
        source = self._banks(thread.strip * across.down, run * down.down, down.source, across.source, read)
        target = self._banks(thread.across.targets, run * down.up, down.target, across.target, written)
        banks = self.steps * thread.reads * source + run * thread.writes * target
        return hypot(thread.instructions(run), 4 * banks)

    def _banks(self, columns: int, rows: int, height: int, width: int, vector_pixels: int) -> int:
        """The clocks of a wave's access to staged planes, if a unit is `rows` × `columns` of one."""
        size, strips = self.thread.problem.dtype.size, self.thread.across.count
        together = min(32, 128 // (vector_pixels * size))
        parts = min(self.parts, together)
        return _conflicts(together, parts, strips, size * height * width, size * rows * width, size * columns)

    @cached_property
    def waste(self) -> float:
        """How much longer its accesses to memory take than ideal ones."""
        thread, across, size = self.thread, self.thread.across, self.thread.problem.dtype.size
        if thread.problem.x_last:
            waste = 1 + 8 / (size * self.lanes * thread.vec)
        else:  # short rows and narrow accesses leave a wave's addresses scattered
            scatter = (1 + 20 / (size * across.axis.target)) * (
                across.targets / across.vector_pixels[1]
            ) ** 0.5
            waste = scatter ** (2 - self.staged)
        reread = 0 if self.staged else 0.3 * (thread.slots - 1) / self.run  # rows that two runs share
        return waste * (1 + reread)


@lru_cache(maxsize=1024)
def _filling_lanes(parts: int, vectors: int, threads: int, wave: int) -> int:
    """The lanes of a block in which the fewest threads idle."""
    most = max(1, min(vectors, threads // parts))
    return min(range(most, most // 2, -1), key=lambda n: ceil_div(vectors, n) * round_up(n * parts, wave))


@lru_cache(maxsize=1024)
def _wide_lanes(parts: int, vectors: int, threads: int, vector_bytes: int, narrowest: bool) -> int:
    """The lanes that span 64 bytes of channels or more, and need the fewest blocks."""
    fewest = 64 // vector_bytes
    wide = [n for n in balanced_lengths(vectors, (16, 32, 64)) if n >= min(fewest, vectors)] or [fewest]
    return min(
        wide if narrowest else wide[::-1], key=lambda n: ceil_div(vectors, n) / min(parts, threads // n)
    )


@lru_cache(maxsize=1024)
def _conflicts(together: int, parts: int, strips: int, plane: int, run: int, strip: int) -> int:
    """The clocks of a wave's access, `together` threads at a time. The last three are distances in bytes."""
    starts = [part // strips * run + part % strips * strip for part in range(parts)]
    words = {(i // parts * plane + starts[i % parts]) * together // 128 for i in range(together)}
    return 32 // together * max(Counter([word % together for word in words]).values())
