import base64
import bz2
import hashlib
import json
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update
from sqlalchemy.exc import OperationalError

from benchmarks.farm import until
from finfarm import Client
from finfarm.backends import compiler
from finfarm.cli import main
from finfarm.db.farm import Workers
from finfarm.db.schema import perf_db
from finfarm.problems import TARGETS

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1"
BACKWARD = "bnorm -n 4 -c 8 -H 6 -W 6 -m 1 --forw 0 -b 1 -r 1"


def test_a_fin_job_yields_gfx908_code_objects_with_no_gpu(any_api, fin_job):
    api, odd = any_api, {"steps": ["get_solvers"], "config_tuna_id": "\0\ud800"}
    job = api.submit(json.dumps([fin_job | {"arch": ""}, fin_job, 7, odd])).json()
    assert [error["where"] for error in job["errors"]] == ["body: job 1", "body: job 3"]
    assert api.get(f"/v1/jobs/{job['id']}/fin").status_code == 409
    api.run_tasks()

    job = api.get(f"/v1/jobs/{job['id']}").json()
    assert (job["state"], [result["source"] for result in job["results"]]) == ("succeeded", ["predicted"])
    head, refused, output, _, solvers = api.get(f"/v1/jobs/{job['id']}/fin").json()
    assert head == {"process_env": []}
    assert "arch" in refused["error"] and refused["config_tuna_id"] == 28
    assert (output["input"], solvers["input"]) == (fin_job, odd)
    objects = [each for item in output["miopen_find_compile_result"] for each in item["kernel_objects"]]
    assert objects
    for each in objects:
        binary = bz2.decompress(base64.b64decode(each["blob"]))
        assert hashlib.md5(binary).hexdigest() == each["md5_sum"]
        assert compiler("amd").inspect(binary)[0] == "gfx908"


def test_a_failed_fin_step_fails_the_job_and_keeps_its_output(api, fin_job):
    job = api.submit([fin_job | {"solvers": ["BnBwdTrainingSpatialSingle"]}]).json()
    api.run_tasks()
    job = api.get(f"/v1/jobs/{job['id']}").json()
    assert (job["state"], job["errors"][0]["where"]) == ("failed", "body: job 1")
    (item,) = api.get(f"/v1/jobs/{job['id']}/fin").json()[1]["miopen_find_compile_result"]
    assert item["reason"] == "Empty Solver"


def test_a_tuned_problem_is_found_and_listed(any_api):
    api = any_api
    api.add_worker("cpu", TARGETS["cpu"].num_cu)
    assert api.get("/v1/find", params={"problem": CONV}).json()["results"][0]["source"] == "predicted"
    job = api.submit(f"{CONV}\n{CONV}", budget=0.01, solver="convdirect").json()
    api.run_tasks("cpu")

    (result,) = api.get(f"/v1/jobs/{job['id']}").json()["results"]
    assert (result["count"], result["source"], result["best"]["solver"]) == (2, "measured", "ConvDirect")
    assert api.get(f"/v1/jobs/{job['id']}", params={"offset": 1}).json()["results"] == []
    assert api.get(f"/v1/jobs/{job['id']}/fin").status_code == 409
    for spelling in (CONV, result["key"], result["command"]):
        assert (
            api.get("/v1/find", params={"problem": spelling}).json()["results"][0]["best"] == result["best"]
        )

    def rows(table, **query):
        found, query = [], query | {"limit": 1, "after": 0}
        while query["after"] is not None:
            page = api.get(f"/v1/{table}", params=query).json()
            found, query["after"] = found + page["rows"], page["next"]
        return found

    assert len(rows("perf-db", problem=CONV, arch="CPU", solver="ConvDirect")) == len(result["candidates"])
    (leader,) = rows("find-db")
    assert (leader["rank"], leader["time_ms"], leader["stale"]) == (1, result["best"]["time_ms"], False)
    for query in ({"problem": BACKWARD}, {"arch": "gfx942"}, {"num_cu": 4096}, {"verdict": "crashed"}):
        assert rows("perf-db", **query) == []

    with api.store.write() as connection:
        connection.execute(update(perf_db).values(fingerprint="of an older kernel"))
    assert rows("find-db")[0]["stale"]
    with type(api)(api.store) as upgraded:
        assert (
            upgraded.get("/v1/find", params={"problem": CONV}).json()["results"][0]["source"] == "predicted"
        )


def test_find_answers_for_any_target_with_no_worker(api):
    query = {"problem": "conv -n 2 -c 4 -H 6 -W 6 -k 4", "arch": "gfx942", "num_cu": 228, "max_workspace": 0}
    results = api.get("/v1/find", params=query).json()["results"]
    assert [(r["device"]["num_cu"], r["best"]["workspace"]) for r in results] == [(228, 0)] * 3
    for query, field in [({"problem": CONV}, "arch"), ({"problem": "/etc/passwd", "arch": "cpu"}, "problem")]:
        response = api.get("/v1/find", params=query)
        assert (response.status_code, response.json()["errors"][0]["where"]) == (422, field)


def test_a_job_waits_for_workers_that_are_away_and_says_why(api):
    api.add_worker("gfx942", 304, timeout=-1)
    job = api.submit(BACKWARD).json()
    assert job["state"] == "queued" and "evaluate-gfx942-304" in job["waiting"]
    assert [worker["state"] for worker in api.get("/v1/workers").json()["workers"]] == ["lost"]
    api.add_worker("gfx942", 304)
    assert api.get(f"/v1/jobs/{job['id']}").json()["waiting"] is None


def test_events_follow_a_job_to_its_end(api):
    api.add_worker("gfx942", 304)
    path = f"/v1/jobs/{api.submit(BACKWARD).json()['id']}"
    threading.Timer(1, api.delete, [path]).start()
    response = api.get(f"{path}/events")
    assert response.headers["content-type"].startswith("text/event-stream")
    events = [
        dict(line.split(": ", 1) for line in block.splitlines())
        for block in response.text.strip().split("\n\n")
    ]
    states = [(event["event"], json.loads(event["data"])["state"]) for event in events]
    assert states == [("progress", "queued"), ("done", "cancelled")]
    assert [job["progress"]["cancelled"] for job in api.get("/v1/jobs?state=cancelled").json()["jobs"]] == [1]


@pytest.mark.parametrize("request_line", ["GET ", "DELETE ", "GET /events", "GET /fin"])
def test_an_unknown_job(api, request_line):
    method, tail = request_line.split(" ")
    response = api.request(method, f"/v1/jobs/nothing{tail}")
    assert (response.status_code, response.json()["errors"][0]["where"]) == (404, "id")


def test_metrics(any_api):
    api = any_api
    api.add_worker("gfx942", 304)
    api.submit("conv -n 1")
    tally = {"ok": 7, "wrong_result": 2, "device_seconds": 1e9}
    Workers(api.store.engine).beat("evaluate-gfx942-304", "", 30, "running", tally)
    samples = {
        (sample.name, sample.labels.get("state") or sample.labels.get("verdict")): sample.value
        for family in text_string_to_metric_families(api.get("/metrics").text)
        for sample in family.samples
    }
    assert samples["finfarm_queue_depth", "queued"] == 3
    assert samples["finfarm_queue_depth", "running"] == 0
    assert samples["finfarm_verdicts_total", "wrong_result"] == 2
    assert samples["finfarm_device_busy_ratio", None] == 1


def test_pruning(any_api, fin_job):
    api = any_api
    api.add_worker("gfx942", 304)
    api.add_worker("gfx908", 120, state="stopped")
    api.submit([fin_job | {"solvers": ["BatchNormBlock"]}])
    waiting = api.submit(CONV, arch="gfx942").json()["id"]
    api.run_tasks()
    assert api.post("/v1/prune?older_than_days=1").json() == {"jobs": 0, "workers": 0, "code_objects": 0}
    assert api.post("/v1/prune?older_than_days=0").json() == {"jobs": 1, "workers": 1, "code_objects": 1}
    assert [job["id"] for job in api.get("/v1/jobs").json()["jobs"]] == [waiting]


def test_the_catalogues(api):
    assert [target["arch"] for target in api.get("/v1/targets").json()["targets"]] == list(TARGETS)
    solvers = {each["name"]: each for each in api.get("/v1/solvers").json()["solvers"]}
    assert (solvers["ConvDirect"]["operation"], solvers["ConvDirect"]["algorithm"]) == (
        "convolution",
        "Direct",
    )
    assert api.get("/").headers["content-type"].startswith("text/html")


def test_a_database_that_is_away_is_a_503_that_gives_nothing_away(api, monkeypatch):
    def away(_):
        raise OperationalError("SELECT", {}, Exception("password=hunter2"))

    assert api.get("/healthz").json()["status"] == "ok"
    monkeypatch.setattr(Workers, "required_version", away)
    response = api.get("/healthz")
    assert (response.status_code, "hunter2" in response.text) == (503, False)


def test_cancelling_takes_workflows_off_the_queue_and_pruning_deletes_them(any_api):
    api, engine = any_api, any_api.app.state.farm.engine
    api.add_worker("gfx942", 304)
    job = api.submit("conv -n 1").json()["id"]
    until(lambda: len(engine._workflows(status="ENQUEUED", queue_name="evaluate-gfx942-304")) == 3)
    api.delete(f"/v1/jobs/{job}")
    assert [workflow.status for workflow in engine._workflows()] == ["CANCELLED"] * 3
    api.post("/v1/prune?older_than_days=0")
    assert engine._workflows() == []


def test_the_solvers_are_listed_as_on_the_command_line(api, capsys):
    with pytest.raises(SystemExit):
        main(["solvers", "--json"])
    assert api.get("/v1/solvers").json() == json.loads(capsys.readouterr().out)


def test_the_client_takes_one_fin_job_and_one_solver_without_a_list(api, monkeypatch):
    monkeypatch.setattr("httpx.Client", lambda **_: api)
    api.add_worker("gfx942", 304)
    client = Client("127.0.0.1")
    assert client.submit({"steps": ["get_solvers"]}).kind == "fin"
    client.submit("conv -n 1 -F 1", solvers="ConvDirect")
    assert api.queued()[-1].payload["solvers"] == ["ConvDirect"]
