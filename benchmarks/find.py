"""How long `finfarm.find` takes in process, with a million perf-db rows stored.

python -m benchmarks.find [--rows N] [--arch ARCH] [--db PATH|URL]

The problems are random, and the times in the rows are made up. Each solver's best row has its real plan and
fingerprint, since `find` checks those; the other rows are copies with other parameters.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from sqlalchemy import Text, cast, func, literal, select, true

import finfarm
from finfarm.backends.base import DeviceInfo
from finfarm.core import TARGETS, Target
from finfarm.db import Store
from finfarm.db.schema import perf_db
from finfarm.formats import parse_problem, read_inputs
from finfarm.jobs.staleness import is_fresh
from finfarm.solvers import applicable
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict

ROWS_A_PROBLEM = 200
QUERIES = 300
SUITES = sorted(Path(__file__).with_name("suites").glob("bench-*.txt"))


def commands() -> Iterator[str]:
    """Distinct problems, convolutions and batch norms by turns, in few families so that each is crowded."""
    generator, seen = random.Random(0), set()
    pick = generator.choice
    while True:
        n, c, k, side = (
            pick(range(1, 257)),
            32 * pick(range(1, 33)),
            32 * pick(range(1, 33)),
            pick((7, 14, 28, 56)),
        )
        taps, image = pick((1, 3)), f"-n {n} -c {c} -H {side} -W {side}"
        if len(seen) % 2:
            command = f"bnormfp16 {image} -m 1 -s 1 " + pick(("--forw 1", "--forw 0 -b 1"))
        else:
            command = (
                f"convfp16 {image} -k {k} -y {taps} -x {taps} -p {taps // 2} -q {taps // 2} -F {pick('124')}"
            )
        if command not in seen:
            seen.add(command)
            yield command


def fill(store: Store, command: str, target: Target) -> None:
    problem, generator = parse_problem(command)[0].problem, random.Random(command)
    tuning = store.tuning(problem, DeviceInfo(target, "made-up times", "none", 2**37, 2**28, 2e9))
    solvers = applicable(problem, target)
    for solver in solvers:
        params = generator.choice(solver.space(problem, target))
        candidate = Candidate(solver.name, params, solver.plan(problem, target, params))
        store.record(tuning, Outcome(candidate, Measurement(Verdict.OK, generator.uniform(1, 2), 0.01)))
    with store.write() as connection:
        copy = select(literal(0).label("number")).cte(recursive=True)
        copy = copy.union_all(select(copy.c.number + 1).where(copy.c.number < ROWS_A_PROBLEM))
        row = dict(perf_db.c.items()[1:]) | {
            "params": '{"copy": ' + cast(copy.c.number, Text) + "}",
            "time_ms": perf_db.c.time_ms + 1 + copy.c.number,
        }
        copies = (
            select(*row.values()).join_from(perf_db, copy, true()).where(perf_db.c.tuning_id == tuning.id)
        )
        copies = copies.order_by(copy.c.number).limit(ROWS_A_PROBLEM - len(solvers))
        connection.execute(perf_db.insert().from_select(list(row), copies))


def renew(store: Store, command: str, target: Target) -> None:
    """What `tune --stale` does, for a database that was kept while the code changed."""
    [tuning] = store.served(parse_problem(command)[0].problem)
    if not all(is_fresh(row, tuning.problem, target) for row in store.ranking(tuning)):
        store.forget(tuning, store.rows(tuning))
        fill(store, command, target)


def measure(label: str, queries: list[str], source: str, **options: Any) -> None:
    """Each problem is asked for once, so no cache of answers could help."""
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--arch", choices=TARGETS, default="gfx942")
    parser.add_argument("--db", help="filled if it is empty, and kept; by default a temporary SQLite file")
    arguments = parser.parse_args()
    source, target = commands(), TARGETS[arguments.arch]
    stored = list(islice(source, arguments.rows // ROWS_A_PROBLEM // 2 * 2))
    unknown = list(islice(source, 2 * QUERIES))
    real = [request.problem.key for request in read_inputs(list(map(str, SUITES))).requests]
    with tempfile.TemporaryDirectory() as folder, Store(db := arguments.db or f"{folder}/find.db") as store:
        for command in [] if store.tunings() else stored:
            fill(store, command, target)
        with store.engine.connect() as connection:
            print(f"{connection.scalar(select(func.count()).select_from(perf_db)):,} rows in {store}")
        options = {"arch": arguments.arch, "db": db}
        finfarm.find(next(source), **options)  # imports, and the first connection
        for offset, operation in enumerate(("convolution", "batch norm")):
            known = random.sample(stored[offset::2], min(2 * QUERIES, len(stored) // 2))
            for command in known:
                renew(store, command, target)
            measure(operation, known[0::2], "measured", **options)
            measure(f"{operation}, no workspace", known[1::2], "measured", max_workspace=0, **options)
            measure(operation, unknown[offset::2], "predicted", **options)
        untuned = [key for key in real if not store.served(parse_problem(key)[0].problem)]
        measure("problems of the suites", untuned, "predicted", **options)


if __name__ == "__main__":
    main()
