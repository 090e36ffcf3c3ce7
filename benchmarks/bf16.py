"""Time bf16 against fp16: a sample of a suite's tuned fp16 winners, and the same configurations in bf16.

python -m benchmarks.bf16 --db PATH SUITE... [--every N]
"""

import argparse
from dataclasses import replace
from statistics import geometric_mean

from finfarm.core import DType
from finfarm.db import Store
from finfarm.formats import read_inputs
from finfarm.jobs.find.lookup import choose
from finfarm.solvers import registry
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+")
    parser.add_argument("--db", required=True)
    parser.add_argument("--every", type=int, default=7)
    options = parser.parse_args()
    problems = [r.problem for r in read_inputs(options.suites).requests if r.problem.dtype is DType.FP16]
    with Store(options.db) as store, CompilePool() as pool, Evaluator() as evaluator:
        target, pairs = evaluator.info.target, []
        for problem in problems[:: options.every]:
            winner = choose(store, problem, target).candidates[0]
            twins = (problem, replace(problem, dtype=DType.BF16))
            pairs.append(
                [(twin, registry()[winner.solver].plan(twin, target, winner.params)) for twin in twins]
            )
        for build in (build for pair in pairs for _, plan in pair for build in plan.builds):
            pool.submit(build, target)
        ratios = []
        for pair in pairs:
            fp16, bf16 = (evaluator.evaluate(twin, plan, pool.compile(plan, target)) for twin, plan in pair)
            if not (fp16.time_ms and bf16.time_ms):
                raise SystemExit(f"{pair[0][0].key}: {fp16}, {bf16}")
            ratios.append(bf16.time_ms / fp16.time_ms)
            print(f"{ratios[-1]:.3f} {pair[0][0].key}", flush=True)
    print(f"bf16 ÷ fp16 over {len(ratios)} problems: {geometric_mean(ratios):.3f}, at most {max(ratios):.3f}")


if __name__ == "__main__":
    main()
