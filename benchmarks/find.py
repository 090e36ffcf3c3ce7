"""How long `finfarm.find` takes in process, from a command's text to the result, with a million perf-db rows.

    python -m benchmarks.find [--rows N] [--arch ARCH] [--db PATH|URL]

The rows are made up, for 5,000 random problems. Each line of the output covers about 300 different problems, each
asked for once. A measured answer plans each solver's fastest row again, to check that it is not stale. A prediction
lists the configurations of the likeliest solver, which is most of its time. The process's first prediction, which
also reads the shipped winners, is not timed.
"""

import argparse
import random
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import finfarm
from benchmarks.made_up_rows import ROWS_A_PROBLEM, commands, fill
from finfarm.core import TARGETS
from finfarm.db import Store
from finfarm.formats import read_inputs

QUERIES = 300
SUITES = sorted(Path(__file__).with_name("suites").glob("bench-*.txt"))


def measure(label: str, queries: list[str], source: str, **options: Any) -> None:
    wall, busy = [], []
    for query in queries:
        start, used = time.perf_counter(), time.thread_time()
        [result] = finfarm.find(query, **options).results
        wall.append(1000 * (time.perf_counter() - start))
        busy.append(1000 * (time.thread_time() - used))
        assert result.source == source, result
    figures = (f"median {median(ms):5.2f}, p95 {quantiles(ms, n=20)[-1]:5.2f} ms" for ms in (wall, busy))
    print("{:<40} elapsed: {}   on the CPU: {}".format(f"{source} {label}", *figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--arch", choices=TARGETS, default="gfx942")
    parser.add_argument(
        "--db", help="where to keep the rows for the next run; by default a temporary SQLite file"
    )
    arguments = parser.parse_args()
    source, target = commands(), TARGETS[arguments.arch]
    stored = list(islice(source, arguments.rows // ROWS_A_PROBLEM // 2 * 2))
    unknown = list(islice(source, 2 * QUERIES))
    real = [request.problem for request in read_inputs(list(map(str, SUITES))).requests]
    with tempfile.TemporaryDirectory() as folder, Store(db := arguments.db or f"{folder}/find.db") as store:
        print(f"{fill(store, stored, target):,} rows in {store}")
        options = {"arch": arguments.arch, "db": db}
        finfarm.find(next(source), **options)  # imports, and the first connection
        for offset, operation in enumerate(("convolution", "batch norm")):
            known = random.Random(0).sample(stored[offset::2], min(QUERIES, len(stored) // 2))
            measure(operation, known, "measured", **options)
            measure(operation, unknown[offset::2], "predicted", **options)
        untuned = [problem.key for problem in real if not store.served(problem)]
        measure(f"{len(untuned)} problems of the suites", untuned, "predicted", **options)


if __name__ == "__main__":
    main()
