"""How the blocks of kernel.hip fill the chip, and their estimated time."""

from functools import lru_cache
from math import hypot, lcm

from finfarm.core import Target
from finfarm.core.plan import Plan
from finfarm.solvers.base import ceil_div
from finfarm.solvers.conv.depthwise.block import Block, Thread
from finfarm.solvers.conv.estimate import (
    BYTES_PER_CLOCK,
    LATENCY,
    SPILL_PENALTY,
    clocks_for_blocks,
    is_amd,
    issue_clocks,
    max_resident_threads,
)
from finfarm.solvers.conv.matrix_cores import lone_wave_slowdown
from finfarm.solvers.conv.splits import filtering_plan
from finfarm.solvers.sizes import Divisor, Size

MAX_REGISTERS = 240
SAFE_FP32_REGISTERS = 216  # with fp32, the compiler takes up to a sixth more than the estimate
MAX_SPAN = 64
CODE_BUDGET = 1000  # multiply-adds in the unrolled loop; more would overflow the instruction cache


def fits(thread: Thread, target: Target, ahead: int) -> bool:
    """Whether a thread has the registers to load its rows `ahead` steps early."""
    return (
        thread.across.span <= MAX_SPAN
        and (ahead == 1 or ahead * thread.products <= CODE_BUDGET)
        and thread.registers(ahead, target) <= MAX_REGISTERS - 24 * (target.platform == "amd")
    )


class Schedule:
    """A compute unit holds `resident` blocks. A chunk's jobs go to `splits` blocks, `repeat` to each.

    In dynamic backward weights, `splits` is a parameter, since the kernel that adds them up is compiled for it.
    """

    def __init__(self, block: Block, ahead: int, splits: int | None = None) -> None:
        self.block, self.ahead, target = block, ahead, block.target
        self.registers = block.thread.registers(ahead, target)
        threads = min(max_resident_threads(self.registers), target.threads_per_cu // 2)
        by_registers = max(1, threads // block.threads)
        self.resident = max(1, min(by_registers, target.shared_per_cu // (block.shared_bytes + 1024)))
        self.launch_bound = by_registers if block.thread.dynamic else self.resident
        if splits:
            self.repeat, self.splits = ceil_div(block.jobs, splits), splits
        else:
            room = self.resident * target.num_cu
            self.repeat = _repeat(block.chunks, block.jobs, room) if block.thread.gradient else 1
            self.splits = ceil_div(block.jobs, self.repeat)

    def clocks(self) -> float:
        """An estimate for ranking, from the instruction count, the memory bandwidth and the latency."""
        block, thread, blocks = self.block, self.block.thread, self.block.chunks * self.splits
        memory = thread.problem.traffic / (blocks * self.repeat) / BYTES_PER_CLOCK * block.waste
        streamed = not block.staged or (block.staged == 1 and thread.gradient)
        latency = (2 + streamed * block.steps / self.ahead) * LATENCY
        if block.staged:  # it copies, then computes
            latency += 1.3 * (block.work + memory)

        def concurrent_clocks(count: int) -> float:
            return hypot(block.work * issue_clocks(count * block.threads), count * memory, latency)

        clocks = self.repeat * clocks_for_blocks(
            ceil_div(blocks, block.target.num_cu), self.resident, concurrent_clocks
        )
        clocks *= lone_wave_slowdown(block.target, self.resident * block.threads // block.target.wave)
        may_spill = self.registers > SAFE_FP32_REGISTERS and thread.problem.dtype.size == 4
        return clocks * SPILL_PENALTY if may_spill else clocks

    def _unrolled(self) -> int:
        block, thread = self.block, self.block.thread
        if block.staged == 2 and block.run * thread.products <= CODE_BUDGET:
            return block.steps
        # In backward weights, unrolling removes the register moves that shift the rows of dy.
        periods = (thread.slots, 2) if thread.gradient else ()
        wanted = (lcm(self.ahead, period) for period in periods)
        # LLVM's registers grow with the loop.
        budget = CODE_BUDGET // 2 if is_amd(block.target) else CODE_BUDGET
        return next((count for count in wanted if count * thread.products <= budget), self.ahead)

    def plan(self) -> Plan:
        block, thread, target = self.block, self.block.thread, self.block.target
        problem, down = thread.problem, thread.down
        # What depends on the sizes: a staged block's shape, or else the length of a run.
        shape, divisor, run = (Size, Divisor, int) if block.staged else (int, int, Size)
        defines: dict[str, int | str] = thread.across.defines | {
            "WEIGHT_GRADIENT": thread.gradient,
            "CHANNELS_LAST": problem.x_last,
            "STAGED": block.staged,
            "N": Size(problem.n),
            "C": problem.c,
            "AXIS_H": down.arguments(down.first),
            "CORNER_H": down.first,
            "SOURCE_H": Size(down.source),
            "TARGET_H": Size(down.target),
            "RUN": run(block.run),
            "RUNS": Divisor(block.runs),
            "RUN_ROWS": run(down.sources(block.run)),
            "SLOTS": thread.slots,
            "AHEAD": self.ahead,
            "UNROLLED": self._unrolled(),
            "RESIDENT": self.launch_bound if target.platform == "nvidia" else 1,
            "MARGIN": block.margin,
            "TARGET_AT": shape(block.shared_sizes[0]),
            "FLAT": block.flat,
        }
        if block.flat:
            defines["BLOCK_RUNS"] = Size(block.parts // thread.across.count)
        else:
            defines |= {
                "LANES": shape(block.lanes),
                "PARTS": divisor(block.parts),
                "BANDS": divisor(block.bands),
                "BAND": Size(block.band),
                "CHUNKS": divisor(block.chunks),
                "REPEAT": Size(self.repeat) if thread.gradient else 1,
                "FILTER_AT": shape(sum(block.shared_sizes[:2])),
            }
        grid = (block.chunks, self.splits)
        return filtering_plan(
            problem, target, "depthwise", defines, grid, block.threads, block.shared_bytes, thread.dynamic
        )


@lru_cache(maxsize=1024)
def _repeat(chunks: int, jobs: int, room: int) -> int:
    """Each block ends with a reduction, so use few blocks, in a number that divides evenly among the compute units."""
    counts = range(max(1, chunks * jobs // (3 * room)), min(jobs, 2 * ceil_div(chunks * jobs, room)) + 1)
    return min(
        counts[:: len(counts) // 32 + 1] or [jobs],
        key=lambda count: ceil_div(chunks * ceil_div(jobs, count), room) * (count + 0.5),
    )
