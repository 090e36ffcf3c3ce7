"""Static analysis of the main loops in AMD's machine code. It measures no speed.

    python -m benchmarks.amd_loops [INPUT]... [--arch ARCH]... [--every N] [--solver NAME] [--rows]

For each problem, by default those of the benchmark suites, it reads the assembly of the kernel that `finfarm find`
predicts. The main loop is the smallest that holds a global load and most of the matrix instructions. Each instruction
in it counts once, whatever the trip count of an inner loop, and every branch counts as not taken. A loop that
only waits for other blocks is left out.
"""

import argparse
import os
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from finfarm import kernels
from finfarm.backends.amd.compiler import FLAGS
from finfarm.backends.clang import Clang
from finfarm.core import Problem, Target
from finfarm.core.plan import Build, Launch, Plan
from finfarm.core.registry import operation_of
from finfarm.db import Store
from finfarm.formats import read_inputs
from finfarm.jobs.find.neighbours import examples
from finfarm.solvers import applicable
from finfarm.tuning.predict import predict

ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
SUITES = sorted(Path(__file__).with_name("suites").glob("bench-*.txt"))
MATRIX, LOAD = ("v_mfma", "v_wmma"), ("global_load", "buffer_load", "flat_load")
STORE = ("global_store", "buffer_store", "flat_store", "global_atomic", "buffer_atomic")


@dataclass(frozen=True)
class Loop:
    """A kernel's main loop; or all of the kernel, if no loop of it loads."""

    is_loop: bool
    matrix: int
    overlapped: int  # the matrix instructions that issue while a global load is in flight
    valu: int
    kernel_valu: int  # in the loop and outside it
    in_flight: int  # the most loads at one time
    spill_bytes: int
    waves_per_simd: float


@lru_cache(maxsize=64)
def _assembly(build: Build, target: Target) -> str:
    return Clang.bundled().assembly(kernels.source(build, target), (*FLAGS, f"--offload-arch={target.id}"))


def analyse(launch: Launch, target: Target) -> Loop:
    assembly = _assembly(launch.build, target)
    code, _, rest = assembly.partition(f"\n{launch.kernel}:")[2].partition("\n.Lfunc_end")
    whole, *loops = bodies(code)
    most = max((_count(loop, MATRIX) for loop in loops), default=0)
    loading = [loop for loop in loops if _loads_data(loop) and 2 * _count(loop, MATRIX) >= most]
    if most:
        body = min(loading, key=len, default=whole)
    else:
        body = max(loading, key=lambda loop: (_count(loop, LOAD), -len(loop)), default=whole)

    def fact(name: str) -> int:
        return int(re.search(rf"; {name}: (\d+)", rest)[1])

    blocks = target.shared_per_cu // max(fact("LDSByteSize") + launch.shared_bytes, 1)
    overlapped, in_flight = follow_loads(body, target, turns=1 if body is whole else 2)
    return Loop(
        is_loop=body is not whole,
        matrix=_count(body, MATRIX),
        overlapped=overlapped,
        valu=_count(body, ("v_",)) - _count(body, MATRIX),
        kernel_valu=_count(whole, ("v_",)),
        in_flight=in_flight,
        spill_bytes=fact("ScratchSize"),
        waves_per_simd=min(fact("Occupancy"), blocks * launch.threads / target.wave / 4),
    )


def bodies(code: str) -> list[list[str]]:
    """The instructions of the kernel, and of each loop with its inner loops, going by LLVM's comments."""
    blocks = re.split(r"\n(?=\.LBB\w+:|; %bb\.\d+:)", code)
    parents = {}  # by loop header
    for block in blocks:
        if "Loop Header: Depth" in block:
            parents[re.match(r"\.L(\w+)", block)[1]] = re.findall(r"Parent Loop (\w+)", block)
    owned = defaultdict(list, {"kernel": []})
    for block in blocks:
        found = (
            re.match(r"\.L(\w+)", block)
            if "Loop Header: Depth" in block
            else re.search(r"Header=(\w+)", block)
        )
        for owner in ("kernel", *([found[1], *parents[found[1]]] if found else ())):
            owned[owner] += re.findall(r"^\t([a-z][^;\n]*)", block, re.MULTILINE)
    return list(owned.values())


def _count(body: Sequence[str], prefixes: tuple[str, ...]) -> int:
    return sum(line.startswith(prefixes) for line in body)


def _loads_data(body: Sequence[str]) -> bool:
    """A loop that waits for another block has only atomic loads, which bypass the cache."""
    return any(line.startswith(LOAD) and not re.search(r" (glc|sc1|scope:SCOPE_\w+)", line) for line in body)


def follow_loads(body: Sequence[str], target: Target, turns: int) -> tuple[int, int]:
    """In the last turn: the matrix instructions that issue with a load in flight, and the most loads in flight."""
    counted = LOAD + STORE * target.arch.startswith("gfx9")  # RDNA has another counter for stores
    pending: deque[bool] = deque()  # whether each access is a load
    for _ in range(turns):
        overlapped = most = 0
        for line in body:
            if line.startswith(counted):
                pending.append(line.startswith(LOAD))
            elif line.startswith(MATRIX):
                overlapped += any(pending)
            elif (allowed := _allowed_pending(line)) is not None:
                while len(pending) > allowed:
                    pending.popleft()
            most = max(most, sum(pending))
    return overlapped, most


def _allowed_pending(line: str) -> int | None:
    if wait := re.match(r"s_waitcnt .*vmcnt\((\d+)\)|s_wait_loadcnt (\w+)", line):
        return int(wait[1] or wait[2], 0)
    if wait := re.match(r"s_wait_loadcnt_dscnt (\w+)", line):
        return int(wait[1], 0) >> 8
    return None


def main_loop(plan: Plan, target: Target) -> Loop:
    """Of the launch with the most matrix instructions, or else with the most arithmetic; and any launch's spills."""
    loops = [analyse(launch, target) for launch in plan.launches]
    main = max(loops, key=lambda loop: (loop.matrix, loop.kernel_valu))
    return replace(main, spill_bytes=max(loop.spill_bytes for loop in loops))


def _kind(problem: Problem, loop: Loop) -> str:
    operation = operation_of(problem).name
    return f"matrix, {problem.direction.name.lower()}" if loop.matrix else f"other, {operation}"


def _summary(loops: Sequence[Loop]) -> list[str]:
    cells = [str(len(loops)), "", ""]
    if repeated := [loop for loop in loops if loop.matrix and loop.is_loop]:
        cells[1] = f"{sum(loop.overlapped >= 0.8 * loop.matrix for loop in repeated)} of {len(repeated)}"
        cells[2] = f"{median(loop.valu / loop.matrix for loop in repeated):.1f}"
    lacks = (
        lambda loop: loop.in_flight < 4,
        lambda loop: loop.spill_bytes > 0,
        lambda loop: loop.waves_per_simd < 2,
    )
    return cells + [str(sum(map(lack, loops))) for lack in lacks]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", nargs="*", default=list(map(str, SUITES)))
    parser.add_argument("--arch", action="append")
    parser.add_argument("--every", type=int, default=1, help="take every Nth problem")
    parser.add_argument("--solver", help="this solver's kernel, where it applies")
    parser.add_argument("--rows", action="store_true", help="print each kernel too")
    options = parser.parse_args()
    problems = [request.problem for request in read_inputs(options.inputs).requests][:: options.every]

    jobs, groups = [], defaultdict(list)
    with (
        TemporaryDirectory() as folder,
        Store(Path(folder, "empty.db")) as store,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads,
    ):
        for target in map(Target.parse, options.arch or ARCHS):
            for problem in problems:
                if solvers := [
                    each for each in applicable(problem, target) if options.solver in (None, each.name)
                ]:
                    best = next(predict(problem, target, examples(store, problem, target), solvers=solvers))
                    jobs.append((target, problem, best, threads.submit(main_loop, best.plan, target)))
        for target, problem, best, job in jobs:
            groups[target.arch, _kind(problem, loop := job.result())].append(loop)
            if options.rows:
                print(target.arch, problem.key, best.solver, loop, flush=True)

    print("| Target | Kernels | Count | Loops 80% overlapped | VALU a matrix instruction | Under 4 loads in flight "
          "| Spill | Under 2 waves a SIMD |")  # fmt: skip
    print("|---|---|" + "--:|" * 6)
    for names, loops in sorted(groups.items()):
        print(f"| {' | '.join([*names, *_summary(loops)])} |")


if __name__ == "__main__":
    main()
