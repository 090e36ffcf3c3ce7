import base64
import bz2
import hashlib
import json
import threading

import pytest

from finfarm.backends import compiler
from finfarm.core import TARGETS
from tests.samples import BNORM_CONFIG
from tests.samples import job as sample

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1"
BACKWARD = "bnorm -n 4 -c 8 -H 6 -W 6 -m 1 --forw 0 -b 1 -r 1"
CPU = {"arch": "cpu", "num_cu": TARGETS["cpu"].num_cu, "config": BNORM_CONFIG, "direction": 2}


def test_a_fin_job_yields_gfx908_code_objects_with_no_gpu(any_api, fin_job):
    api, odd = any_api, {"steps": ["get_solvers"], "config_tuna_id": "\0\ud800"}
    job = api.submit(json.dumps([fin_job | {"arch": ""}, fin_job, 7, odd])).json()
    assert [error["where"] for error in job["errors"]] == ["body: job 1", "body: job 3"]
    assert api.get(f"/v1/jobs/{job['id']}/fin").status_code == 409
    api.run_tasks()

    job = api.get(f"/v1/jobs/{job['id']}").json()
    assert (job["state"], [result["source"] for result in job["results"]]) == ("succeeded", ["predicted"])
    (built,) = job["compilations"]
    head, refused, output, _, solvers = api.get(f"/v1/jobs/{job['id']}/fin").json()
    assert head == {"process_env": []}
    assert "arch" in refused["error"] and refused["config_tuna_id"] == 28
    assert (output["input"], solvers["input"]) == (fin_job, odd)
    objects = [each for item in output["miopen_find_compile_result"] for each in item["kernel_objects"]]
    listed = [code for kernel in built["kernels"] for code in kernel["objects"]]
    assert len(listed) == len(objects) > 0 and {code["arch"] for code in listed} == {"gfx908"}
    assert all(use["registers"] > 0 for code in listed for use in code["kernels"])
    for each in objects:
        binary = bz2.decompress(base64.b64decode(each["blob"]))
        assert hashlib.md5(binary).hexdigest() == each["md5_sum"]
        assert compiler("amd").inspect(binary)[0] == "gfx908"


def test_a_failed_fin_step_fails_the_job_and_keeps_its_output(api, fin_job):
    job = api.submit([fin_job | {"solvers": ["BnBwdTrainingSpatialSingle"]}]).json()
    api.run_tasks()
    job = api.get(f"/v1/jobs/{job['id']}").json()
    assert (job["state"], job["errors"][0]["where"]) == ("failed", "body: job 1")
    assert "not one of finfarm's solvers" in job["errors"][0]["message"]
    (item,) = api.get(f"/v1/jobs/{job['id']}/fin").json()[1]["miopen_find_compile_result"]
    assert item["reason"] == "Empty Solver"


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
    *before, last = [(event["event"], json.loads(event["data"])["state"]) for event in events]
    assert set(before) == {("progress", "queued")}  # its counts may change a moment before its state
    assert last == ("done", "cancelled")
    assert [job["progress"]["cancelled"] for job in api.get("/v1/jobs?state=cancelled").json()["jobs"]] == [1]


@pytest.mark.parametrize("request_line", ["GET ", "DELETE ", "GET /events", "GET /fin"])
def test_an_unknown_job(api, request_line):
    method, tail = request_line.split(" ")
    response = api.request(method, f"/v1/jobs/nothing{tail}")
    assert (response.status_code, response.json()["errors"][0]["where"]) == (404, "id")


def test_a_job_has_its_files_name_and_counts_what_was_refused(api):
    api.add_worker("gfx942", 304)
    job = api.submit(f"{CONV}\nconv -g 7", name="app.log").json()
    assert [error["where"] for error in job["errors"]] == ["app.log:2"]
    (listed,) = api.get("/v1/jobs").json()["jobs"]
    assert (listed["name"], listed["progress"]["total"], listed["progress"]["refused"]) == ("app.log", 1, 1)


def test_a_new_job_does_not_shift_the_pages(any_api):
    def submit():
        return any_api.submit([{"steps": ["get_solvers"]}]).json()["id"]

    ids = [submit() for _ in range(3)]
    first = any_api.get("/v1/jobs", params={"limit": 2}).json()
    submit()
    last = any_api.get("/v1/jobs", params={"limit": 2, "after": first["next"]}).json()
    assert ([job["id"] for job in first["jobs"] + last["jobs"]], last["next"]) == (ids[::-1], None)


def test_driver_text_is_compiled_with_no_gpu(any_api):
    api = any_api
    job = api.submit(
        f"{CONV}\n{CONV}\n{BACKWARD}", arch="gfx908", compile_only=True, solver="ConvDirect"
    ).json()
    api.run_tasks()
    job = api.get(f"/v1/jobs/{job['id']}").json()
    (built,), (error,) = job["compilations"], job["errors"]
    (code,) = built["kernels"][0]["objects"]
    assert (job["kind"], job["results"], built["count"], code["arch"]) == ("compile", [], 2, "gfx908")
    assert hashlib.sha256(api.get(f"/v1/objects/{code['sha256']}").content).hexdigest() == code["sha256"]
    assert api.get(f"/v1/objects/{'0' * 64}").status_code == 404
    assert "no solver applies" in job["failure"] and error["quote"].startswith("MIOpenDriver bnorm")


def test_jobs_are_searched_and_a_cancelled_one_still_lists_its_input(any_api):
    api = any_api
    api.add_worker("gfx942", 304)
    conv, norm = api.submit(CONV, name="100%.log").json()["id"], api.submit(BACKWARD).json()["id"]
    searches = {"3x3": [conv], "%": [conv], "Batch NORM": [norm], "gfx942": [norm, conv], norm[:16]: [norm]}
    for words, ids in (searches | {"norm 3x3": []}).items():
        assert [job["id"] for job in api.get("/v1/jobs", params={"q": words}).json()["jobs"]] == ids
    api.delete(f"/v1/jobs/{norm}")
    (item,) = api.get(f"/v1/jobs/{norm}", params={"unfinished": True}).json()["unfinished"]
    assert (item["state"], item["where"], item["description"][:10]) == ("cancelled", "body:1", "batch norm")


def outputs(api, *jobs, **query):
    accepted = api.submit(list(jobs), **query)
    assert accepted.status_code == 202, accepted.text
    api.run_tasks(), api.run_tasks("cpu")
    return api.get(f"/v1/jobs/{accepted.json()['id']}/fin").json()[1:]


@pytest.mark.parametrize("kind", ["find", pytest.param("perf", marks=pytest.mark.slow)])
def test_the_service_runs_only_the_bytes_that_it_built(api, kind):
    api.add_worker("cpu", CPU["num_cu"])
    solvers, applies = outputs(api, {"steps": ["get_solvers"]}, sample(**CPU))
    name = applies["applicable_solvers"][0]
    assert name in {each["name"] for each in solvers["all_solvers"]}
    key = f"miopen_{kind}_compile_result"
    (compiled,) = outputs(api, sample(f"miopen_{kind}_compile", solvers=[name], **CPU))
    objects = compiled[key][0]["kernel_objects"]

    binary = (
        bz2.decompress(base64.b64decode(objects[0]["blob"])) + b"\0"
    )  # it would load, and give the right result
    blob = {
        "blob": base64.b64encode(bz2.compress(binary)).decode(),
        "md5_sum": hashlib.md5(binary).hexdigest(),
    }
    changed = objects[0] | blob | {"uncompressed_size": len(binary)}
    steps = ("alloc_buf", "fill_buf", f"miopen_{kind}_eval", "copy_buf_from_device")
    honest, altered, old = outputs(
        api,
        *(
            sample(*steps, **CPU, **{key: [{"solver_name": name, "kernel_objects": each}]})
            for each in (objects, [changed])
        ),
        sample("miopen_find", solvers=[name], **CPU),
    )
    assert honest[f"miopen_{kind}_eval_result"][0]["time"] > 0 and old["miopen_find_result"][0]["time"] > 0
    assert "not loaded" in altered["error"]
