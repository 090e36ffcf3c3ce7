"""`finfarm serve` as a process, with the client and the commands that use it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from benchmarks.farm import Farm, until
from finfarm import Client, RefusedError
from finfarm.cli import main

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1"
OTHER = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 2"
QUICK = {"budget": 0.01, "solvers": ["ConvDirect"]}


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return exit.value.code, *capsys.readouterr()


def alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.slow
def test_a_job_survives_kill_9_and_finished_work_is_not_repeated(farm):
    first = farm.serve()
    with Client(farm.url) as client:
        job, workers = client.submit(f"{CONV}\n{OTHER}", **QUICK), client.workers()
        until(lambda: len(list(first.events("task begun"))) == 2, pause=0.005)
        first.process.kill()
        until(lambda: not any(alive(worker.pid) for worker in workers), 20)

        second = farm.serve()
        job = client.wait(job.id)
        assert (job.state, [result.source for result in job.results]) == ("succeeded", ["measured"] * 2)
        assert [(event["task"], event["attempt"]) for event in second.events("task begun")] == [(2, 2)]
        assert client.find(OTHER).results[0].best == job.results[1].best


def test_a_port_in_use_and_a_server_that_is_not_there(capsys, tmp_path):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        status, _, errors = run(capsys, "serve", "--port", port, "--db", tmp_path / "finfarm.db")
        assert status == 2 and "in use" in errors
        status, _, errors = run(capsys, "jobs", "--server", f"me:hunter2@127.0.0.1:{port}")
        assert status == 2 and f"cannot reach the server at http://127.0.0.1:{port}" in errors


@pytest.mark.slow
def test_the_commands_use_a_server_with_a_token(tmp_path, capsys, monkeypatch, fin_job):
    token = "a token of some length"
    (listing := tmp_path / "list.txt").write_text(
        f"conv -g 7\n{CONV}\n{CONV}\nconv -n 90000 -H 9000 -W 9000 -F 1\n"
    )
    with Farm(tmp_path, token=token) as farm:
        server = farm.serve()
        tune = ["tune", listing, "--server", farm.url, "--budget", 0.01, "--solver", "ConvDirect", "--json"]
        status, _, errors = run(capsys, *tune)
        assert status == 2 and "bearer token" in errors

        monkeypatch.setenv("FINFARM_TOKEN", token)
        status, output, _ = run(capsys, *tune)
        report = json.loads(output)
        assert (status, [(each["count"], each["source"]) for each in report["results"]]) == (
            1,
            [(2, "measured")],
        )
        assert [error["where"] for error in report["errors"]] == [f"{listing}:1", f"{listing}:4"]
        status, output, _ = run(capsys, "find", CONV, "--db", farm.database, "--json")
        assert json.loads(output)["results"][0]["best"] == report["results"][0]["best"]

        monkeypatch.setenv("FINFARM_SERVER", farm.url)
        (job,) = json.loads(run(capsys, "jobs", "--json")[1])["jobs"]
        assert "succeeded, 1/1 done" in run(capsys, "jobs")[1]
        assert "ConvDirect" in run(capsys, "jobs", "show", job["id"], "--wait")[1]
        assert json.loads(run(capsys, "jobs", "--json", "cancel", job["id"])[1])["state"] == "succeeded"
        assert "deleted 1 jobs" in run(capsys, "jobs", "prune", "--older-than", 0)[1]
        assert run(capsys, "jobs", "show", job["id"])[0] == 2

        with Client() as client:
            output = client.fin(client.wait(client.submit([fin_job]).id).id)
            assert any(item["kernel_objects"] for item in output[1]["miopen_find_compile_result"])
            (jobs := tmp_path / "jobs.json").write_text(json.dumps([fin_job]))
            mixed = client.tune(jobs, CONV, **QUICK)
            assert (len(mixed.results), "gfx908" in mixed.errors[0].message) == (1, True)
            with pytest.raises(RefusedError, match="gfx908"):
                client.tune(jobs)
        assert server.stop() == 0
        assert token not in server.log.read_text()
        assert all(json.loads(line)["level"] != "error" for line in server.log.read_text().splitlines())


@pytest.mark.full
def test_32_clients_at_once_beside_a_local_tune(database, tmp_path):
    with Farm(tmp_path, database) as farm:
        server = farm.serve()
        local = farm.start("tune", OTHER, "--budget", "0.01", "--solver", "ConvDirect")

        def visit(number):
            """Every status that one busy client gets, and its job's winner."""
            statuses, query = set(), {"budget": 0.01, "solver": "ConvDirect"}
            hooks = {"response": [lambda response: statuses.add(response.status_code)]}
            with httpx.Client(base_url=farm.url, timeout=120, event_hooks=hooks) as http:
                job = http.post("/v1/jobs", content=CONV, params=query).json()["id"]
                for round in range(3):
                    own = [{"steps": ["get_solvers"], "config_tuna_id": [number, round]}]
                    http.delete(f"/v1/jobs/{http.post('/v1/jobs', json=own).json()['id']}")
                    for path in ("/v1/jobs?limit=5", f"/v1/find?problem={CONV}", "/v1/perf-db", "/metrics"):
                        http.get(path)
                http.get(f"/v1/jobs/{job}/events")
                return statuses, json.dumps(http.get(f"/v1/jobs/{job}").json()["results"][0]["best"])

        with ThreadPoolExecutor(32) as pool:
            statuses, winners = zip(*pool.map(visit, range(32)), strict=True)
        assert set().union(*statuses) == {200, 202}
        assert (
            len(set(winners)) == 1 and "ConvDirect" in winners[0]
        )  # tuned again, it would have another time
        assert local.process.wait(120) == 0
        assert "locked" not in server.log.read_text() and "deadlock" not in server.log.read_text()


@pytest.mark.full
def test_a_users_own_operation_is_compiled_and_tuned_by_workers_that_join_later(tmp_path, own_operation):
    with Farm(tmp_path, operations=own_operation) as farm:
        farm.serve("--no-worker")
        with Client(farm.url) as client:
            job = client.submit("negate --size 8", arch="cpu", budget=0.01, wait_for_worker=True)
            assert (job.description, "no worker" in job.waiting) == ("negate, size 8", True)
            farm.start("worker")
            (result,) = client.wait(job.id).results
            found = httpx.get(f"{farm.url}/v1/find", params={"problem": result.key}, timeout=60).json()
            assert found["results"][0]["best"] == result.best.model_dump()

        flags = ["--server", farm.url, "--arch", "gfx942", "--out", str(tmp_path / "out")]
        node = farm.start("compile", "negate --size 8", *flags)
        assert node.process.wait(120) == 0, node.log.read_text()
        (path,) = (tmp_path / "out").glob("*-gfx942-*.hsaco")
        assert path.read_bytes().startswith(b"\x7fELF") and str(path) in node.log.read_text()
