"""The service under load. The server, PostgreSQL, the workers and the load generator share this machine.

    python -m benchmarks.farm_load find [--rows 1000000] [--rate 500]... [--seconds 10] [--keep FOLDER]
    python -m benchmarks.farm_load accept [--problems 10000]
    python -m benchmarks.farm_load schedule [--workers 16] [--task-seconds 2] [--problems 320]

Each runs on a PostgreSQL of its own, or on the database that --db names.

`find` stores made-up rows, 200 for each problem, and asks /v1/find for measured answers over 32 connections. Requests
are due on a fixed schedule, and a wait counts from when its request was due. First answers are timed at a low rate,
at which they share no query. Cached answers are then timed at each --rate: alone, and beside back-to-back
predictions and imports for the same chip. With --keep, PostgreSQL's files stay in that folder, and the next run
only renews the rows that a changed kernel would make stale.

`accept` times one large job until it is accepted, and until all of its tasks are queued.

`schedule` SIMULATES the devices: its workers are real, but they sleep where they would tune, and store no verdicts.
With --task-seconds 0.001 it gives the scheduler's ceiling, which on a small machine is set by the workers' own CPU.
"""

import argparse
import asyncio
import os
import random
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from math import inf
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlencode, urlsplit

import httpx
import uvloop

from benchmarks.farm import Farm, Node, until
from benchmarks.made_up_rows import ROWS_A_PROBLEM, commands, fill
from benchmarks.postgres import Postgres
from finfarm import Client
from finfarm.core import TARGETS
from finfarm.db import Store
from finfarm.db.farm import Tasks
from finfarm.formats import parse_problem

ARCH = "gfx942"
DEVICE = {"arch": ARCH, "num_cu": TARGETS[ARCH].num_cu}
CONNECTIONS = 32
IMPORT_LINES = 20_000
FIRST_RATE = 100  # requests a second, for problems that are not cached yet


def find(farm: Farm, options: argparse.Namespace) -> None:
    source = commands()
    stored = list(islice(source, options.rows // ROWS_A_PROBLEM))
    began = time.perf_counter()
    with Store(farm.database) as store:
        rows = fill(store, stored, TARGETS[ARCH])
    print(
        f"/v1/find over {rows:,} perf rows of {len(stored):,} problems, prepared in {time.perf_counter() - began:.0f} s"
    )
    files = _find_db_files(list(islice(source, IMPORT_LINES)))
    farm.serve("--no-worker")
    uvloop.run(_ask(farm.url, [f"{command} -t 1" for command in stored[:20]], 20))  # loads the last modules
    random.Random(0).shuffle(stored)
    _time_finds(
        farm, "each asked for the first time", stored[: int(FIRST_RATE * options.seconds)], FIRST_RATE
    )
    uvloop.run(_ask(farm.url, stored, inf))  # fills the cache

    def predict(http: httpx.Client) -> None:
        answer = http.get("/v1/find", params={"problem": next(source), **DEVICE})
        assert answer.json()["results"][0]["source"] == "predicted"

    def import_file(http: httpx.Client) -> None:
        assert http.post("/v1/import", params=DEVICE, content=next(files)).json()["results"][0]["changed"]

    def check_health(http: httpx.Client) -> None:
        assert http.get("/healthz").is_success

    for rate in options.rate or [500]:
        drawn = random.Random(1).choices(stored, k=int(rate * options.seconds))
        _time_finds(farm, "asked again at random", drawn, rate)
        with (
            _repeating(farm, "predictions", predict),
            _repeating(farm, f"imports of {IMPORT_LINES:,} lines", import_file),
            _repeating(farm, "health checks", check_health, pause=0.5),
        ):
            _time_finds(farm, "the same, beside the requests below", drawn, rate)


def _find_db_files(problems: list[str]) -> Iterator[bytes]:
    """Each has other times than the one before, so that every line is written."""
    keys = [parse_problem(text)[0].problem.key for text in problems]
    lines = "".join(f"{key}=Gemm:TIME,0,miopenConvolutionFwdAlgoGEMM\n" for key in keys).encode()
    return (lines.replace(b"TIME", b"%f" % random.uniform(1, 9)) for _ in count())


@contextmanager
def _repeating(
    farm: Farm, label: str, request: Callable[[httpx.Client], None], pause: float = 0
) -> Iterator[None]:
    """Repeat a request on a thread meanwhile, and then print how long it took."""
    done, seconds = threading.Event(), list[float]()

    def repeat() -> None:
        with httpx.Client(base_url=farm.url, timeout=600) as http:
            while not done.wait(pause):
                began = time.perf_counter()
                request(http)
                seconds.append(time.perf_counter() - began)

    with ThreadPoolExecutor(1) as pool:
        repeated = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
    repeated.result()
    print(
        f"    {len(seconds)} {label}: median {1000 * median(seconds):.0f} ms, at most {1000 * max(seconds):.0f} ms"
    )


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
    """Returns each request's wait in milliseconds, and the seconds that all took."""
    address = urlsplit(url)
    streams = [await asyncio.open_connection(address.hostname, address.port) for _ in range(CONNECTIONS)]
    waits, began = [], time.perf_counter()
    due = ((began + number / rate, problem) for number, problem in enumerate(problems))

    async def visit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for moment, problem in due:
            await asyncio.sleep(moment - time.perf_counter())
            query = urlencode({"problem": problem, **DEVICE})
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
        began = time.perf_counter()
        job = client.submit(text)
        accepted = time.perf_counter() - began
        assert (job.progress.total, job.errors) == (problems, [])
        until(lambda: not Tasks(store.engine).any_undispatched(), 600, 0.5)
        queued = time.perf_counter() - began
    print(
        f"{problems:,} problems accepted in {accepted:.2f} s; the last was on its queue after {queued:.0f} s"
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


def _simulate(farm: Farm, workers: int) -> list[Node]:
    nodes = [farm.python("-m", "benchmarks.farm_simulated", f"simulated-{n}", ARCH) for n in range(workers)]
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
    parser.add_argument("--keep", type=Path, help="a folder to keep the PostgreSQL of `find` in")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rate", type=float, action="append", help="500 by default; may be repeated")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--problems", type=int)
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--task-seconds", type=float, default=2)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        farm = stack.enter_context(
            Farm(folder, options.db or stack.enter_context(Postgres(keep=options.keep)).url)
        )
        runs[options.run](farm, options)
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} over the last minute")


if __name__ == "__main__":
    main()
