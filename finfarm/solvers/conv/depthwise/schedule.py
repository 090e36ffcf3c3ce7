"""How the blocks of kernels/conv/depthwise.hip fill the chip, and their likely time."""

from functools import lru_cache
from math import hypot, lcm

from finfarm.core import Target
from finfarm.core.plan import Plan
from finfarm.solvers.base import ceil_div
from finfarm.solvers.conv.depthwise.block import Block, Thread
from finfarm.solvers.conv.estimate import BYTES_A_CLOCK, LATENCY, SPILLING, in_rounds, issuing, threads_with
from finfarm.solvers.conv.splits import filtering_plan

MAX_REGISTERS = 240
SAFE_FP32_REGISTERS = 216  # with fp32, the compiler takes up to a sixth more than the estimate
MAX_SPAN = 64
CODE_BUDGET = 1000  # multiply-adds in the unrolled loop; more would crowd the instruction cache


def fits(thread: Thread, target: Target, ahead: int) -> bool:
    """Whether a thread can request its rows so many steps early."""
    return (
        thread.across.span <= MAX_SPAN
        and (ahead == 1 or ahead * thread.products <= CODE_BUDGET)
        and thread.registers(ahead, target) <= MAX_REGISTERS - 24 * (target.platform == "amd")
    )


class Schedule:
    """A compute unit holds `resident` blocks. A chunk's jobs go to `splits` blocks, `repeat` to each."""

    def __init__(self, block: Block, ahead: int) -> None:
        self.block, self.ahead, target = block, ahead, block.target
        self.registers = block.thread.registers(ahead, target)
        threads = min(threads_with(self.registers), target.threads_per_cu // 2)
        self.resident = max(
            1, min(threads // block.threads, target.shared_per_cu // (block.shared_bytes + 1024))
        )
        room = self.resident * target.num_cu
        self.repeat = _repeat(block.chunks, block.jobs, room) if block.thread.gradient else 1
        self.splits = ceil_div(block.jobs, self.repeat)

    def clocks(self) -> float:
        """A rough time, only for ordering: what instructions, memory and waiting would each take."""
        block, thread, blocks = self.block, self.block.thread, self.block.chunks * self.splits
        memory = thread.problem.traffic / (blocks * self.repeat) / BYTES_A_CLOCK * block.waste
        streamed = not block.staged or (block.staged == 1 and thread.gradient)
        waiting = (2 + streamed * block.steps / self.ahead) * LATENCY
        if block.staged:  # it copies, then computes
            waiting += 1.3 * (block.work + memory)

        def side_by_side(count: int) -> float:
            return hypot(block.work * issuing(count * block.threads), count * memory, waiting)

        clocks = self.repeat * in_rounds(ceil_div(blocks, block.target.num_cu), self.resident, side_by_side)
        may_spill = self.registers > SAFE_FP32_REGISTERS and thread.problem.dtype.size == 4
        return clocks * SPILLING if may_spill else clocks

    def _unrolled(self) -> int:
        block, thread = self.block, self.block.thread
        if block.staged == 2 and block.run * thread.products <= CODE_BUDGET:
            return block.steps
        # Unrolling saves backward weights the moves that age its rows of dy.
        periods = (thread.slots, 2) if thread.gradient else ()
        wanted = (lcm(self.ahead, period) for period in periods)
        return next((count for count in wanted if count * thread.products <= CODE_BUDGET), self.ahead)

    def plan(self) -> Plan:
        block, thread, target = self.block, self.block.thread, self.block.target
        problem, down = thread.problem, thread.down
        defines: dict[str, int | str] = thread.across.defines | {
            "WEIGHT_GRADIENT": thread.gradient,
            "CHANNELS_LAST": problem.x_last,
            "STAGED": block.staged,
            "N": problem.n,
            "C": problem.c,
            "AXIS_H": down.arguments(down.first),
            "CORNER_H": down.first,
            "SOURCE_H": down.source,
            "TARGET_H": down.target,
            "RUN": block.run,
            "RUNS": block.runs,
            "RUN_ROWS": down.sources(block.run),
            "SLOTS": thread.slots,
            "AHEAD": self.ahead,
            "UNROLLED": self._unrolled(),
            "LANES": block.lanes,
            "PARTS": block.parts,
            "BANDS": block.bands,
            "REPEAT": self.repeat,
            "RESIDENT": self.resident if target.platform == "nvidia" else 1,
            "TARGET_AT": block.mirrors[0],
            "FILTER_AT": sum(block.mirrors[:2]),
        }
        grid = (block.chunks, self.splits)
        return filtering_plan(problem, target, "depthwise", defines, grid, block.threads, block.shared_bytes)


@lru_cache(maxsize=1024)
def _repeat(chunks: int, jobs: int, room: int) -> int:
    """Each block ends with a reduction, so take few, but a number that the compute units share evenly."""
    counts = range(max(1, chunks * jobs // (3 * room)), min(jobs, 2 * ceil_div(chunks * jobs, room)) + 1)
    return min(
        counts[:: len(counts) // 32 + 1] or [jobs],
        key=lambda count: ceil_div(chunks * ceil_div(jobs, count), room) * (count + 0.5),
    )
