"""Candidates a second, compiled from empty caches, verified and timed, by finfarm and by Kernel Tuner.

    pip install kernel_tuner cupy-cuda13x
    python -m benchmarks.rate [--seconds LIMIT]

Both get the same sources and launches, of batch norm's inference kernel: Kernel Tuner takes one plain launch a
candidate. It runs as it does by default, in one process, on a random sample until the time limit.
"""

import argparse
import os
import tempfile
import time

import numpy as np

from benchmarks.record import COLUMNS, Stopwatch, record
from finfarm import kernels
from finfarm.core import Problem, Role, Target
from finfarm.core.plan import Setting
from finfarm.core.registry import reference
from finfarm.formats import parse_problem
from finfarm.operations.batchnorm.problem import SCALARS
from finfarm.solvers import applicable
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator

PROBLEM = "bnorm -n 16 -c 96 -H 35 -W 35 -m 1 --forw 2 -r 1 --layout NHWC"
NVRTC_OPTIONS = ["--std=c++20", "--minimal", "--no-cache", "-default-device"]


def ours(problem: Problem, evaluator: Evaluator) -> tuple[int, float]:
    """The candidates that passed and the seconds they took, starting the compilers and the checker included."""
    began, watch = time.monotonic(), Stopwatch()
    with CompilePool(watch) as pool:
        _, *rows = record(problem, pool, watch, evaluator)
        return sum(row[COLUMNS.index("verdict")] == "ok" for row in rows), time.monotonic() - began


def theirs(problem: Problem, target: Target, seconds: float) -> tuple[int, float]:
    """The same for Kernel Tuner, counting only its own figures for compiling, verifying and timing."""
    from kernel_tuner import tune_kernel

    [solver] = applicable(problem, target)
    launches = [solver.plan(problem, target, params).launches[0] for params in solver.space(problem, target)]
    generator = np.random.default_rng(0)
    arrays = {t.name: generator.uniform(0.5, 1.5, t.shape).astype(t.dtype.numpy) for t in problem.tensors}
    expected = reference(problem, {t.name: arrays[t.name] for t in problem.tensors if t.role is Role.IN})
    packed = {t.name: np.ravel(t.pack(arrays[t.name])) for t in problem.tensors}
    answers = {
        t.name: np.ravel(t.pack(expected[t.name].astype(t.dtype.numpy)))
        for t in problem.tensors
        if t.name in expected
    }
    names = [arg.setting if isinstance(arg, Setting) else arg.name for arg in launches[0].args]
    values = {None: np.uint64(0), **packed, **{name: np.float32(value) for name, value in SCALARS.items()}}
    threads = [launch.threads for launch in launches]
    results, _ = tune_kernel(
        launches[0].kernel,
        lambda params: kernels.source(launches[params["candidate"]].build, target),
        lambda params: launches[params["candidate"]].grid[0],
        [values[name] for name in names],
        {"candidate": list(range(len(launches))), "block_size_x": sorted(set(threads))},
        restrictions=[f"block_size_x == {threads}[candidate]"],
        grid_div_x=[],
        answer=[answers.get(name) for name in names],
        atol=1e-4,
        lang="CUPY",
        compiler_options=NVRTC_OPTIONS,
        defines={},
        strategy="random_sample",
        strategy_options={"fraction": 1, "time_limit": seconds},
        quiet=True,
    )
    passed = [result for result in results if "__error__" not in result]
    milliseconds = sum(r[f"{part}_time"] for r in passed for part in ("compile", "verification", "benchmark"))
    return len(passed), milliseconds / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=5, help="Kernel Tuner's time limit")
    seconds = parser.parse_args().seconds
    problem = parse_problem(PROBLEM)[0].problem

    def report(name: str, count: int, took: float) -> None:
        print(f"{name}: {count} candidates in {took:.1f} s, {count / took:.1f} a second", flush=True)

    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(FINFARM_CACHE=cache, CUPY_CACHE_DIR=cache)
        with Evaluator() as evaluator:
            print(f"{PROBLEM} on {evaluator.info.name}, {len(os.sched_getaffinity(0))} cores")
            report("finfarm", *ours(problem, evaluator))
        report("Kernel Tuner", *theirs(problem, evaluator.info.target, seconds))


if __name__ == "__main__":
    main()
