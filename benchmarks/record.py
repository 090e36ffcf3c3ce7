"""Record exhaustive searches on the local GPU, for benchmarks.search to replay.

    python -m benchmarks.record benchmarks/suites/search.txt benchmarks/results/search.jsonl

Every candidate is compiled from an empty cache, verified and timed in full, with no pruning. The file has a JSON
object for each problem, followed by a JSON array of COLUMNS for each of its candidates.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator
from math import prod
from pathlib import Path

from finfarm import backends
from finfarm.backends.base import CodeObject, CompileError
from finfarm.core import Problem
from finfarm.core.plan import Plan
from finfarm.formats import command, read_inputs
from finfarm.solvers import applicable
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.records import Measurement, Verdict

COLUMNS = ("solver", "position", "values", "verdict", "time_us", "compile_s", "launches")


class Stopwatch:
    """A cache that keeps nothing, and notes how long each build took from its miss to its arrival."""

    def __init__(self) -> None:
        self._began: dict[str, float] = {}
        self.seconds: dict[str, float] = {}

    def get(self, key: str) -> None:
        self._began[key] = time.monotonic()

    def put(self, key: str, code: CodeObject) -> None:
        self.seconds[code.digest] = time.monotonic() - self._began[key]


def launches(plan: Plan, objects: list[CodeObject]) -> Iterator[list[int]]:
    """For each launch: blocks, threads, registers, bytes of shared memory, and bytes spilled."""
    for launch in plan.launches:
        code = objects[plan.builds.index(launch.build)]
        [used] = (used for used in code.kernels if used.kernel == launch.kernel)
        shared = used.shared_bytes + launch.shared_bytes
        yield [prod(launch.grid), launch.threads, used.registers, shared, used.spill_bytes]


def record(problem: Problem, pool: CompilePool, watch: Stopwatch, evaluator: Evaluator) -> Iterator[object]:
    """The problem's header, then its rows."""
    target = evaluator.info.target
    solvers = applicable(problem, target)
    spaces = {solver: solver.space(problem, target) for solver in solvers}
    names = {solver: list({name: 0 for params in spaces[solver] for name in params}) for solver in solvers}
    yield {
        "problem": command(problem),
        "card": evaluator.info.name,
        "toolchain": backends.compiler(target.platform).toolchain,
        "solvers": {s.name: {"precedence": s.precedence, "params": names[s]} for s in solvers},
    }
    jobs = []
    for solver in solvers:
        for position, params in enumerate(spaces[solver]):
            plan = solver.plan(problem, target, params)
            row = [solver.name, position, [params.get(name, 0) for name in names[solver]]]
            jobs.append((row, plan, {b: pool.submit(b, target) for b in plan.builds}))
    evaluator.prepare(problem)
    for row, plan, builds in jobs:
        try:
            objects = [build.result() for build in builds.values()]
        except CompileError as error:
            objects, result = [], Measurement(Verdict.COMPILE_ERROR, evidence=str(error))
        else:
            result = evaluator.evaluate(problem, plan, objects)
        if not result.time_ms:
            print(*row, result.verdict, result.evidence[:200], flush=True)
        seconds = max((watch.seconds[code.digest] for code in objects), default=0)
        used = list(launches(plan, objects)) if objects else []
        yield [
            *row,
            result.verdict,
            result.time_ms and round(1e3 * result.time_ms, 2),
            round(seconds, 2),
            used,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    watch = Stopwatch()
    with (
        tempfile.TemporaryDirectory() as cache,
        CompilePool(watch) as pool,
        Evaluator() as evaluator,
        options.out.open("w", buffering=1) as file,
    ):
        os.environ["FINFARM_CACHE"] = cache  # for the checker's kernels
        print(f"{evaluator.info.name}, {pool.workers} compilers", flush=True)
        for request in read_inputs([options.suite]).requests:
            began, valid = time.monotonic(), 0
            for line in record(request.problem, pool, watch, evaluator):
                print(json.dumps(line, separators=(",", ":")), file=file)
                valid += isinstance(line, list) and line[COLUMNS.index("verdict")] == Verdict.OK
            seconds = time.monotonic() - began
            print(
                f"{valid} valid in {seconds:.1f} s, {valid / seconds:.1f} a second: {command(request.problem)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
