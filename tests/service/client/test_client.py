import subprocess
import sys

import httpx
import pytest

from finfarm import Client, RefusedError
from finfarm.db.farm import TaskResult, Tasks
from finfarm.formats import parse_problem

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1"


@pytest.fixture
def client(api, monkeypatch):
    monkeypatch.setattr("httpx.Client", lambda **_: api)
    api.add_worker("gfx942", 304)
    return Client("127.0.0.1")


def test_one_fin_job_and_one_solver_need_no_list(api, client):
    assert client.submit({"steps": ["get_solvers"]}).kind == "fin"
    client.submit("conv -n 1 -F 1", solvers="ConvDirect")
    assert api.queued()[-1].payload["solvers"] == ["ConvDirect"]


def test_a_job_is_put_together_from_its_pages(api, client, monkeypatch):
    monkeypatch.setattr("finfarm.service.client.client.PAGE", 2)
    job, tasks = client.submit("conv -g 7\nconv -n 1", name="list"), Tasks(api.store.engine)
    for row in api.queued():
        tasks.finish(tasks.claim(row.id, row.round, row.queue), TaskResult(error=f"task {row.id}"))
    job = client.wait(job.id)
    assert [error.where for error in job.errors] == ["list:1", "list:2", "list:2", "list:2"]
    assert ([error.message for error in job.errors[1:]], job.next) == (["task 1", "task 2", "task 3"], None)


def test_find_takes_the_inputs_that_the_local_one_takes(client, tmp_path):
    (listing := tmp_path / "list.txt").write_text(f"{CONV}\nconv -g 7\n{CONV}\n")
    report = client.find(listing, "conv -n 1 -F 2")
    assert [(each.count, each.device.arch) for each in report.results] == [(2, "gfx942"), (1, "gfx942")]
    assert [error.where for error in report.errors] == [f"{listing}:2"]
    assert client.find(report.results[0].key, arch="sm_90").results[0].device.arch == "sm_90"
    assert client.find(parse_problem(CONV)[0].problem).results[0].key == report.results[0].key


def test_other_operations_are_reported(client, caplog):
    pool = "MIOpenDriver pool -n 1 -c 2"
    assert "1 pool" in client.tune(pool).errors[0].message
    assert not client.find(pool, CONV).errors and "1 pool" in caplog.text


@pytest.mark.parametrize("reply", ["<html>", '{"items": []}'])
def test_another_kind_of_server_is_refused(api, client, monkeypatch, reply):
    monkeypatch.setattr(api, "send", lambda *_, **__: httpx.Response(200, text=reply))
    with pytest.raises(RefusedError, match="does not answer as a finfarm server"):
        client.workers()


def test_it_imports_neither_the_database_nor_the_server():
    script = "import sys; from finfarm import Client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"sqlalchemy", "fastapi", "dbos"}.intersection(modules)


def test_an_operation_that_the_server_lacks_is_named(api, client, monkeypatch):
    monkeypatch.setattr("finfarm.service.api.routes.results.catalogue", list)
    assert "the server lacks the operation convolution" in client.tune(CONV).errors[0].message
    assert api.queued() == []


def test_a_bundle_that_lacks_problems_comes_with_a_warning(api, client, monkeypatch, tmp_path):
    reply = httpx.Response(200, content=b"bundle", headers={"Finfarm-Left-Out": "2"})
    monkeypatch.setattr(api, "send", lambda *_, **__: reply)
    with pytest.warns(UserWarning, match="2 in all"):
        client.bundle(tmp_path / "out.bundle")
    assert (tmp_path / "out.bundle").read_bytes() == b"bundle"
