"""Workers as processes, and what befalls them."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks import farm_chaos, postgres
from benchmarks.farm import ROOT, until
from finfarm import Client
from finfarm.db import Store
from finfarm.db.farm import Workers

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1"
ENDLESS = "conv -n 8 -c 256 -H 56 -W 56 -k 256 -y 15 -x 15 -p 7 -q 7 -F 1"  # hours, on a CPU
QUICK = {"budget": 0.01, "solvers": ["ConvDirect"]}


def children(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, listing.read_text().split())
    return found


def stat(pid):
    """The fields of /proc/PID/stat from the state on, or nothing if the process has ended."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields if fields[0] != "Z" else None


def kernel_process(worker):
    """The worker's child that has spent three seconds of CPU at normal priority, so is not a compiler."""

    def busy(fields):
        return fields and int(fields[11]) > 3 * os.sysconf("SC_CLK_TCK") and int(fields[16]) == os.nice(0)

    return until(lambda: next((pid for pid in children(worker) if busy(stat(pid))), None))


@pytest.fixture
def client(farm):
    farm.serve("--no-worker")
    with Client(farm.url) as client:
        yield client


def evaluator(farm, *arguments, **variables):
    node = farm.start("worker", "--role", "evaluate", *arguments, **variables)
    node.wait_for("worker started")
    return node


@pytest.mark.full
def test_cancelling_stops_the_kernel_and_the_most_urgent_job_is_next(farm, client):
    node = evaluator(farm)
    endless = client.submit(ENDLESS, **QUICK)
    kernel = kernel_process(client.workers()[0].pid)
    budgets = {priority: 0.01 + priority / 1000 for priority in (-1, 5, 0)}
    jobs = {p: client.submit(CONV, priority=p, budget=budgets[p], solvers=["ConvDirect"]) for p in budgets}
    assert client.cancel(endless.id).state == "cancelled"
    until(lambda: not stat(kernel), 10)
    ended = {priority: client.wait(job.id) for priority, job in jobs.items()}
    assert {job.state for job in ended.values()} == {"succeeded"}
    assert sorted(ended, key=lambda priority: ended[priority].finished_at) == [5, 0, -1]
    assert {json.loads(line)["level"] for line in node.log.read_text().splitlines()} == {"info"}


@pytest.mark.full
def test_a_task_that_keeps_killing_workers_fails_and_no_child_outlives_one(farm, client):
    node = evaluator(farm)
    deadly, harmless = client.submit(ENDLESS, **QUICK), client.submit(CONV, **QUICK)
    for attempt in (1, 2, 3):
        until(lambda n=attempt: any(event["attempt"] == n for event in node.events("task begun")))
        worker = client.workers()[0].pid
        orphans = [kernel_process(worker)] if attempt == 1 else children(worker)
        os.kill(worker, signal.SIGKILL)
        until(lambda pids=orphans: not any(map(stat, pids)), 10)
    failed = client.wait(deadly.id)
    assert failed.state == "failed" and "3 attempts" in failed.errors[0].message
    assert client.wait(harmless.id).state == "succeeded"


@pytest.mark.full
def test_sigterm_lets_a_short_task_end_and_hands_a_long_one_back(farm, client):
    node = evaluator(farm, FINFARM_DRAIN_SECONDS="100")
    short, long = client.submit(CONV, **QUICK), client.submit(ENDLESS, **QUICK)
    node.wait_for("task begun")
    assert node.stop() == 0
    assert (client.job(short.id).state, client.job(long.id).state) == ("succeeded", "queued")

    node = evaluator(farm, FINFARM_DRAIN_SECONDS="0.5")
    node.wait_for("task begun")
    assert node.stop() == 0
    job = client.job(long.id)
    assert job.state == "queued" and "no worker" in job.waiting
    assert [worker.state for worker in client.workers()] == ["stopped"]


@pytest.mark.full
def test_a_worker_with_a_broken_device_stands_down_until_it_is_mended(farm, client, fragile):
    path = os.pathsep.join([str(fragile), str(ROOT)])
    node = evaluator(farm, "--name", "fragile", PYTHONPATH=path, FINFARM_WORKER_TIMEOUT_SECONDS="12")
    (fragile / "dead").touch()
    job = client.submit(f"{CONV}\n{CONV.replace('-F 1', '-F 2')}", **QUICK)
    assert "no worker" in until(lambda: client.job(job.id).waiting)
    assert [(each.state, "off the bus" in each.reason) for each in client.workers()] == [("broken", True)]
    assert farm.start("worker", "--check").process.wait(60) == 1

    sound = evaluator(farm, "--name", "sound")
    assert client.wait(job.id).state == "succeeded"
    assert (len(list(node.events("task begun"))), sound.stop()) == (1, 0)

    (fragile / "dead").unlink()
    assert client.wait(client.submit(CONV.replace("-F 1", "-F 4"), **QUICK).id).state == "succeeded"
    until(lambda: (client.workers()[0].state, client.workers()[0].reason) == ("running", None))


@pytest.mark.full
def test_a_twin_and_a_worker_of_another_version_are_refused_aloud(farm, client):
    def refused(node):
        return node.process.wait(60) == 2 and node.log.read_text()

    first = farm.start("worker", "--role", "compile")
    first.wait_for("worker started")
    assert "running already" in refused(farm.start("worker", "--role", "compile"))
    assert farm.start("worker", "--check").process.wait(60) == 0

    with Store(farm.database) as store:
        Workers(store.engine).require_version("99.0")
    assert "server is 99.0" in refused(first)
    assert "server is 99.0" in refused(farm.start("worker", "--role", "compile"))
    assert [(each.state, "99.0" in each.reason) for each in client.workers()] == [("refused", True)]
    assert farm.start("worker", "--check").process.wait(60) == 1


@pytest.mark.full
@pytest.mark.skipif(not postgres.programs(), reason="PostgreSQL is not installed")
def test_chaos(tmp_path):
    assert farm_chaos.run(24, tmp_path).startswith("24 problems")
