"""Tune real problems on a farm while its parts are killed, and check that nothing is lost or doubled.

    python -m benchmarks.farm_chaos [--problems 200]

Four evaluate workers on the CPU stand for four hosts. There is also a compile worker, and a PostgreSQL of
the run's own. Each fault in FAULTS strikes while two jobs that share problems arrive and run.
"""

import argparse
import os
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from pathlib import Path

from sqlalchemy import func, select

from benchmarks.farm import Farm, Node, until
from benchmarks.postgres import Postgres
from finfarm import Client
from finfarm.db import Store
from finfarm.db.farm.tables import tasks
from finfarm.db.schema import perf_db, tunings
from finfarm.formats import command, parse_problem
from finfarm.service.models import Job, Worker

TIMEOUT = 8  # seconds of silence after which a worker is dead
OPTIONS = {"arch": "cpu", "budget": 0.01, "solvers": ["ConvDirect"]}


def problems(count: int) -> list[str]:
    shapes = islice(product(range(1, 100), range(2, 7), range(4, 9)), count)
    texts = (f"conv -n {n} -c {c} -H {side} -W {side} -k 4 -F 1" for n, c, side in shapes)
    return [command(parse_problem(text)[0].problem) for text in texts]


class Chaos:
    def __init__(self, farm: Farm, postgres: Postgres) -> None:
        self.farm, self.postgres = farm, postgres
        self.server = farm.serve("--no-worker")
        self.client = Client(farm.url)
        farm.start("worker", "--role", "compile")
        self.hosts = [self._start(number) for number in range(4)]
        for host in self.hosts:
            host.wait_for("worker started")

    def kill_a_host_and_restart_it(self) -> None:
        number = self._catch_busy()
        self.hosts[number].kill()
        self.hosts[number] = self._start(number)

    def kill_the_server(self) -> None:
        self.server.kill()
        self.server = self.farm.serve("--no-worker")

    def freeze_a_host_until_its_task_has_moved(self) -> None:
        number = self._catch_busy()
        until(lambda: self._worker(number).state == "lost" and not self._worker(number).task, 600, 0.5)
        self.hosts[number].signal(signal.SIGCONT)

    def crash_the_database(self) -> None:
        self.postgres.crash()
        time.sleep(TIMEOUT + 2)
        self.postgres.start()

    def kill_a_worker_process(self) -> None:
        number = self._catch_busy()
        os.kill(self._worker(number).pid, signal.SIGKILL)
        self.hosts[number].signal(signal.SIGCONT)

    def kill_a_host_for_good(self) -> None:
        self.hosts[self._catch_busy()].kill()

    def _start(self, number: int) -> Node:
        """A temporary folder of its own gives it device locks of its own, as another host would have."""
        (folder := self.farm.folder / f"host{number}").mkdir(exist_ok=True)
        arguments = ("--role", "evaluate", "--device", "cpu", "--name", folder.name)
        return self.farm.start("worker", *arguments, TMPDIR=str(folder))

    def _worker(self, number: int) -> Worker:
        return next(worker for worker in self.client.workers() if worker.id == f"host{number}-cpu")

    def _catch_busy(self) -> int:
        """Freeze a host at a moment when it holds a task, so that the fault is sure to cost one."""
        while True:
            busy = until(lambda: next((worker for worker in self.client.workers() if worker.task), None))
            number = int(busy.id.removeprefix("host").removesuffix("-cpu"))
            self.hosts[number].signal(signal.SIGSTOP)
            if self._worker(number).task:
                return number
            self.hosts[number].signal(signal.SIGCONT)


FAULTS = [
    Chaos.kill_a_host_and_restart_it,
    Chaos.kill_the_server,
    Chaos.freeze_a_host_until_its_task_has_moved,
    Chaos.crash_the_database,
    Chaos.kill_a_worker_process,
    Chaos.kill_a_host_for_good,
]


def run(count: int, folder: Path) -> str:
    """What happened, in a sentence. Raises AssertionError if anything was lost or doubled."""
    began, everything = time.monotonic(), problems(count)
    with Postgres() as postgres, Farm(folder, postgres.url, worker_timeout_seconds=TIMEOUT) as farm:
        chaos = Chaos(farm, postgres)
        client, asked = chaos.client, dict[str, list[str]]()
        with ThreadPoolExecutor() as pool:
            for number, fault in enumerate(FAULTS):
                until(lambda: all(job.finished_at for job in client.jobs()), 1200, 0.5)
                share = everything[number :: len(FAULTS)]
                asked[client.submit("\n".join(share), **OPTIONS).id] = share
                striking = pool.submit(fault, chaos)
                asked[client.submit("\n".join(share[::2]), priority=1, **OPTIONS).id] = share[::2]
                striking.result()
        assert {job.id for job in client.jobs()} == set(asked), "a job was lost, or accepted twice"
        for job, commands in asked.items():
            _check_job(client, client.wait(job), commands)
        ends = Counter(event["task"] for node in farm.nodes for event in node.events("task ended"))
        assert max(ends.values()) == 1, "a task was finished twice"
        retried, rows = _check_store(postgres.url, count)
    return (
        f"{count} problems in {len(asked)} jobs came through {len(FAULTS)} faults in "
        f"{time.monotonic() - began:.0f} s: {retried} attempts were repeated, and {rows} perf rows stored"
    )


def _check_job(client: Client, job: Job, commands: list[str]) -> None:
    assert (job.state, job.errors) == ("succeeded", []), job
    assert [result.command for result in job.results] == commands, "a result is missing or doubled"
    for result in job.results:
        (found,) = client.find(result.command).results
        assert found.source == "measured" and found.best and result.best, "a winner was not stored"


def _check_store(url: str, count: int) -> tuple[int, int]:
    with Store(url) as store, store.engine.connect() as connection:
        assert connection.scalar(select(func.count()).select_from(tunings)) == count
        rows = connection.execute(select(*perf_db.c["tuning_id", "solver", "params", "verdict"])).all()
        retried = connection.execute(select(func.sum(tasks.c.attempts - 1))).scalar_one()
    assert len({row[:3] for row in rows}) == len(rows), "a candidate is stored twice"
    assert {row.verdict for row in rows} <= {"ok", "pruned"}, "a fault of the farm was blamed on a kernel"
    assert retried >= 4, "four of the faults should each have cost an attempt"
    return retried, len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--problems", type=int, default=200, help="at least 24")
    parser.add_argument("--logs", type=Path, help="a folder to keep the processes' logs in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(run(options.problems, options.logs or Path(folder)))


if __name__ == "__main__":
    main()
