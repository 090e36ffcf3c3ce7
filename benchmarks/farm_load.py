"""How the service bears load, on loopback.

    python -m benchmarks.farm_load find [--rows 1000000] [--rate 500] [--seconds 20]
    python -m benchmarks.farm_load accept [--problems 10000]
    python -m benchmarks.farm_load schedule [--workers 16] [--task-seconds 2] [--problems 320]

Each runs on a PostgreSQL of its own, or on the database that --db names, which it fills with made-up rows.
`schedule` SIMULATES the devices: its workers are real, but they sleep where they would tune.
"""

import argparse
import asyncio
import os
import random
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import quantiles
from urllib.parse import urlencode, urlsplit

import uvloop
from sqlalchemy import func, select

from benchmarks.farm import Farm, Node, until
from benchmarks.find import ROWS_A_PROBLEM, commands, fill
from benchmarks.postgres import Postgres
from finfarm import Client
from finfarm.core import TARGETS
from finfarm.db import Store
from finfarm.db.farm import Tasks
from finfarm.db.schema import perf_db

ARCH = "gfx942"
CONNECTIONS = 32


def find(farm: Farm, options: argparse.Namespace) -> None:
    stored = list(islice(commands(), options.rows // ROWS_A_PROBLEM))
    with Store(farm.database) as store:
        for command in [] if store.tunings() else stored:
            fill(store, command, TARGETS[ARCH])
        with store.write() as connection:
            connection.exec_driver_sql("ANALYZE")
            rows = connection.scalar(select(func.count()).select_from(perf_db))
    farm.serve("--no-worker")
    uvloop.run(_ask(farm.url, [f"{command} -t 1" for command in stored[:20]], 20))  # the first imports
    print(f"/v1/find over {rows:,} perf rows of {len(stored):,} problems")
    random.Random(0).shuffle(stored)
    _time_finds(farm, "each asked for the first time", stored, options.rate)
    drawn = random.Random(1).choices(stored, k=int(options.rate * options.seconds))
    _time_finds(farm, "asked again at random", drawn, options.rate)


def _time_finds(farm: Farm, label: str, problems: list[str], rate: float) -> None:
    before = _cpu_seconds(farm.nodes[0])
    waits, seconds = uvloop.run(_ask(farm.url, problems, rate))
    cpu_ms = 1000 * (_cpu_seconds(farm.nodes[0]) - before) / len(waits)
    cuts = quantiles(waits, n=100)
    print(
        f"  {label}: {len(waits) / seconds:.0f} requests a "
        f"second, p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms; {cpu_ms:.2f} ms of the server's CPU each"
    )


async def _ask(url: str, problems: list[str], rate: float) -> tuple[list[float], float]:
    """Ask for the problems on a fixed schedule. A wait counts from when its request was due."""
    address = urlsplit(url)
    streams = [await asyncio.open_connection(address.hostname, address.port) for _ in range(CONNECTIONS)]
    waits, began = [], time.perf_counter()
    due = ((began + number / rate, problem) for number, problem in enumerate(problems))

    async def visit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for moment, problem in due:
            await asyncio.sleep(moment - time.perf_counter())
            query = urlencode({"problem": problem, "arch": ARCH, "num_cu": TARGETS[ARCH].num_cu})
            writer.write(f"GET /v1/find?{query} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            waits.append(1000 * (time.perf_counter() - moment))
            assert b'"source":"measured"' in body, body
        writer.close()

    await asyncio.gather(*(visit(*stream) for stream in streams))
    return waits, time.perf_counter() - began


def accept(farm: Farm, options: argparse.Namespace) -> None:
    problems = options.problems or 10_000
    farm.serve("--no-worker")
    _simulate(farm, 1)[0].kill()  # so that the farm knows the device
    text = "\n".join(islice(commands(), problems))
    with Client(farm.url) as client, Store(farm.database) as store:
        began, before = time.perf_counter(), _cpu_seconds(farm.nodes[0])
        job = client.submit(text)
        accepted, cpu = time.perf_counter() - began, _cpu_seconds(farm.nodes[0]) - before
        assert (job.progress.total, job.errors) == (problems, [])
        until(lambda: not Tasks(store.engine).any_undispatched(), 600, 0.5)
        queued = time.perf_counter() - began
    print(
        f"{problems:,} problems accepted in {accepted:.2f} s ({cpu:.2f} s of the server's CPU); "
        f"the last was on its queue after {queued:.0f} s"
    )


def schedule(farm: Farm, options: argparse.Namespace) -> None:
    problems = options.problems or 20 * options.workers
    farm.serve("--no-worker")
    workers = _simulate(farm, options.workers)
    with Client(farm.url) as client:
        text = "\n".join(islice(commands(), problems))
        began, before = time.perf_counter(), sum(map(_cpu_seconds, workers))
        job = client.submit(text, budget=options.task_seconds)
        *_, end = client.events(job.id)
        seconds, cpu = time.perf_counter() - began, sum(map(_cpu_seconds, workers)) - before
    assert end.progress.succeeded == problems
    ideal = problems * options.task_seconds / options.workers
    print(
        f"SIMULATED devices: {problems} tasks of {options.task_seconds:g} s on {options.workers} workers took "
        f"{seconds:.1f} s against an ideal {ideal:.1f} s, an efficiency of {ideal / seconds:.1%}; "
        f"{problems / seconds:.0f} tasks a second, and {1000 * cpu / problems:.0f} ms of a worker's CPU each"
    )


def _simulate(farm: Farm, count: int) -> list[Node]:
    nodes = [farm.python("-m", "benchmarks.farm_simulated", f"simulated-{n}", ARCH) for n in range(count)]
    for node in nodes:
        node.wait_for("worker started")
    return nodes


def _cpu_seconds(node: Node) -> float:
    fields = Path(f"/proc/{node.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    runs: dict[str, Callable[..., None]] = {"find": find, "accept": accept, "schedule": schedule}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--db", help="a path or a URL; `find` keeps its rows there for the next time")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rate", type=float, default=500)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--problems", type=int)
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--task-seconds", type=float, default=2)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        farm = stack.enter_context(Farm(folder, options.db or stack.enter_context(Postgres()).url))
        runs[options.run](farm, options)
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} over the last minute")


if __name__ == "__main__":
    main()
