"""Tune benchmark suites on the local GPU, then time the winners beside PyTorch and the floor.

    python -m benchmarks.suite benchmarks/suites/bench-bnorm.txt [--budget SECONDS] [--db PATH] [--out DIR]

With a database that already has the winners, nothing is searched and they are only timed again.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import psutil
import torch

from benchmarks import peers
from benchmarks.tables import RESULTS, write_csv
from finfarm.backends import open_device
from finfarm.core import Problem
from finfarm.db import Store
from finfarm.formats import command, read_inputs
from finfarm.jobs.find.lookup import choose
from finfarm.jobs.find.run import kernel
from finfarm.runtime.program import Program


def tune(problems: list[Problem], db: Path, budget: float, tuners: int) -> str:
    """Run `finfarm tune` from an empty cache, and say what it took."""
    commands = [command(problem) for problem in problems]
    began, peak = time.monotonic(), 0
    with tempfile.TemporaryDirectory() as cache:
        tuner = [sys.executable, "-m", "finfarm", "tune", "--db", db, "--budget", str(budget)]
        env = {**os.environ, "FINFARM_CACHE": cache}
        running = [
            subprocess.Popen([*tuner, *commands[share::tuners]], env=env, stdout=subprocess.DEVNULL)
            for share in range(tuners)
        ]
        while None in [process.poll() for process in running]:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in psutil.Process().children(recursive=True)))
            time.sleep(0.25)
    if any(process.returncode for process in running):
        sys.exit("finfarm tune failed")
    return f"tuned in {time.monotonic() - began:.0f} s and {peak / 1e9:.1f} GB of host memory"


def measure(problems: list[Problem], db: Path) -> Iterator[dict]:
    if compiled := [problem for problem in problems if peers.compiled_peers(problem)]:
        with ProcessPoolExecutor(min(os.cpu_count(), 12), get_context("spawn")) as pool:
            list(pool.map(peers.warm_compile_cache, compiled))
    bandwidth, rates = peers.ceilings()
    device = open_device()
    with Store(db) as store:
        for problem in problems:
            choice = choose(store, problem, device.info.target, name=device.info.name)
            if not choice.rows:
                sys.exit(f"{problem.key} has no verified winner")
            plan, binaries = kernel(store, problem, device.info)
            with closing(Program(device, plan, binaries, problem.scalars)) as program:
                times = peers.race(problem, {"finfarm": peers.ours(problem, program), **peers.peers(problem)})
            torch.cuda.empty_cache()
            own, best = times.pop("finfarm"), min(times, key=times.get)
            rate = rates[problem.tensors[0].dtype.size, "tf32" in problem.additions]
            floor = max(problem.traffic / bandwidth, problem.flops / rate)
            yield (
                {
                    "command": command(problem),
                    "solver": choice.candidates[0].solver,
                    "workspace": plan.workspace,
                    "finfarm_us": round(own, 2),
                    "best_peer": best,
                    "best_peer_us": round(times[best], 2),
                    "eager_us": round(min(us for name, us in times.items() if "inductor" not in name), 2),
                    "floor_us": round(floor, 2),
                    "card": device.info.name,
                }
            )


def summary(rows: list[dict]) -> str:
    def ratios(column: str) -> list[float]:
        return [float(row[column]) / float(row["finfarm_us"]) for row in rows]

    best = ratios("best_peer_us")
    return (
        f"{len(rows)} problems on {rows[0]['card']}: {geometric_mean(best):.2f}× the best peer "
        f"(from {min(best):.2f}× to {max(best):.2f}×), {geometric_mean(ratios('eager_us')):.2f}× eager PyTorch, "
        f"{1 / geometric_mean(ratios('floor_us')):.2f}× the floor"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="+", type=Path)
    parser.add_argument("--budget", type=float, default=2.0, help="seconds of search a problem")
    parser.add_argument("--tuners", type=int, default=1, help="tune processes that share a suite")
    parser.add_argument("--db", type=Path, help="keep the results here; by default they are thrown away")
    parser.add_argument("--out", type=Path, default=RESULTS, help="for a CSV file a suite")
    parser.add_argument(
        "--match", default="", help="only the commands in which this regular expression is found"
    )
    parser.add_argument("--every", type=int, default=1, help="only every so many of those")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        db = options.db or Path(scratch, "results.db")
        for suite in options.suites:
            listed = [request.problem for request in read_inputs([str(suite)]).requests]
            problems = [each for each in listed if re.search(options.match, command(each))][:: options.every]
            print(f"{suite.stem}: {tune(problems, db, options.budget, options.tuners)}", flush=True)
            rows = []
            for row in measure(problems, db):
                rows.append(row)
                write_csv(rows, options.out / f"{suite.stem}.csv")
            print(f"{suite.stem}: {summary(rows)}", flush=True)


if __name__ == "__main__":
    main()
