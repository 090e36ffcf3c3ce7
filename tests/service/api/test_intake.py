import gzip

import pytest

from finfarm.formats import logs
from finfarm.operations.conv import driver

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1"
BAD = "conv -n 3 -c 2 -H 8 -W 8 -k 4 -y 4 -x 4 -g 4 -F 4"


def refusal(response):
    (error,) = response.json()["errors"]
    return response.status_code, f"{error['where']}: {error['message']}"


@pytest.mark.parametrize("arch", ["", "gfx", "gfx9999", "gfx1100:xnack-", "gfx908 -O0"])
def test_a_bad_arch_is_refused_before_any_work(api, fin_job, arch):
    for response in (api.submit([fin_job | {"arch": arch}]), api.submit(CONV, arch=arch)):
        status, text = refusal(response)
        assert status == 422
        assert "arch" in text or "no such target" in text
    assert api.queued() == []


def test_a_fin_job_must_name_its_arch_and_agree_with_the_query(api, fin_job):
    unnamed = {name: value for name, value in fin_job.items() if name != "arch"}
    assert refusal(api.submit([unnamed], arch="gfx908"))[0] == 422
    status, text = refusal(api.submit([fin_job], arch="gfx942"))
    assert status == 422 and "gfx908" in text and "gfx942" in text
    assert refusal(api.submit([fin_job], num_cu=60))[1].startswith("num_cu: ")
    assert api.submit([fin_job], arch="gfx908", num_cu=120).status_code == 202


def test_timing_needs_a_worker_with_that_very_device(api, fin_job):
    assert refusal(api.submit(CONV))[0] == 409
    api.add_worker("gfx942", 304)
    api.add_worker("gfx908", 120, state="refused")
    evaluate = [fin_job | {"steps": ["alloc_buf", "miopen_find_eval"]}]
    for response in (api.submit(evaluate), api.submit(CONV, arch="gfx908")):
        status, text = refusal(response)
        assert status == 409 and "gfx908" in text and "gfx942 with 304" in text
    assert refusal(api.submit(CONV, arch="gfx942", num_cu=228))[0] == 409
    assert api.queued() == []


def test_what_is_left_out_is_taken_from_the_workers_unless_they_differ(api):
    api.add_worker("gfx942", 228)
    assert api.submit(CONV).status_code == 202
    api.add_worker("sm_90", 132)
    assert refusal(api.submit(CONV))[1].startswith("arch: name the arch")
    assert api.submit(CONV, arch="SM_90").status_code == 202
    api.add_worker("gfx942", 304)
    assert refusal(api.submit(CONV, arch="gfx942"))[1].startswith("num_cu: name the num_cu")
    assert api.submit(CONV, arch="gfx942:xnack-", num_cu=304).status_code == 202
    queues = [task.queue for task in api.queued()]
    assert queues == ["evaluate-gfx942-228", "evaluate-sm_90-132", "evaluate-gfx942-304"]


def test_a_bad_line_costs_only_itself(api):
    api.add_worker("gfx942", 304)
    response = api.submit(f"\ufeff{CONV}\r\n\r\n{BAD}\r\n{CONV}\r\n".encode())
    job = response.json()
    assert (response.status_code, job["state"], job["progress"]["total"]) == (202, "queued", 1)
    assert [error["where"] for error in job["errors"]] == ["body:3"]
    assert api.get(response.headers["Location"]).json() == job


@pytest.mark.parametrize(
    ("body", "query", "start"),
    [
        (BAD, {}, "body:1: 4 groups don't divide"),
        ("", {}, "body: it is empty"),
        (b"\xff\xfe\0\x80", {}, "body: no driver command"),
        (
            "MIOpenDriver pool -n 4",
            {},
            "body: it holds only calls of operations that this server lacks: 1 pool",
        ),
        ('[{"steps": ', {}, "body:1: not valid JSON"),
        ('[{"steps": ' + "[" * 100_000, {}, "body: the JSON is nested"),
        ('[{"steps": ["\\ud800"]}]', {}, "body: job 1: unknown step"),
        ('[{"steps": ["perf_db_test"], "db_path": "/"}]', {}, "body: job 1: the step perf_db_test"),
        ("conv -n 2000000 -c 1024 -H 512 -W 512 -F 1", {}, "body:1: x takes"),
        (CONV, {"budget": 0}, "budget: "),
        (CONV, {"budget": "nan"}, "budget: "),
        (CONV, {"priority": 101}, "priority: "),
        (CONV, {"solver": "Nobody"}, "solver: unknown solver"),
        (gzip.compress(CONV.encode())[:-9], {}, "body: cannot be unpacked"),
        (CONV, {"compile_only": True, "budget": 1}, "compile_only: nothing is timed"),
        (CONV, {"num_cu": 7, "wait_for_worker": True}, "arch: name the arch"),
        (CONV, {"budgett": 60}, "budgett: "),
    ],
    ids=lambda value: "gzip" if str(value).startswith(r"b'\x1f") else str(value)[:20],
)
def test_an_unusable_request_names_its_place(api, body, query, start):
    api.add_worker("gfx942", 304)
    status, text = refusal(api.submit(body, **query))
    assert status == 422
    assert text.startswith(start)


def test_the_limits_on_problems_and_jobs(make_api):
    api = make_api(max_problems=3, max_unfinished_jobs=1)
    api.add_worker("gfx942", 304)
    assert refusal(api.submit(f"{CONV}\nconv -n 1")) == (
        413,
        "body: a job may have at most 3 problems",
    )
    assert api.submit([{"steps": ["get_solvers"]}] * 4).status_code == 413
    job = api.submit("conv -n 1").json()
    full = api.submit(CONV)
    assert (full.status_code, full.headers["Retry-After"]) == (429, "10")
    api.delete(f"/v1/jobs/{job['id']}")
    assert api.submit(CONV).status_code == 202


def test_reading_stops_soon_after_the_limit(make_api, monkeypatch):
    monkeypatch.setattr(logs, "_BATCH", 10)
    parsed, parse = [], driver.parse
    monkeypatch.setattr(driver, "parse", lambda *args, **named: parsed.append(1) or parse(*args, **named))
    response = make_api(max_problems=15).submit("\n".join(f"conv -n {n} -F 1" for n in range(1, 1000)))
    assert (response.status_code, len(parsed)) == (413, 20)


def test_a_retry_gets_the_same_job_and_a_reused_key_is_refused(api):
    api.add_worker("gfx942", 304)
    api.headers["Idempotency-Key"] = "nightly 17"
    assert api.submit(CONV).json()["id"] == api.submit(CONV).json()["id"]
    assert refusal(api.submit(CONV, budget=1))[1].startswith("Idempotency-Key: ")
    assert len(api.get("/v1/jobs").json()["jobs"]) == 1


def test_the_baseline_reaches_the_task_and_is_not_for_fin_jobs(api, fin_job):
    api.add_worker("gfx942", 304)
    assert api.submit(CONV, baseline=True).status_code == 202
    assert [task.payload["baseline"] for task in api.queued()] == [True]
    assert "no step for the baseline" in refusal(api.submit([fin_job], baseline=True))[1]


def test_a_job_says_what_its_input_was_and_what_it_skipped_and_quotes_bad_lines(any_api):
    any_api.add_worker("gfx942", 304)
    log = (
        f"started\r\n{BAD}\0\r\n{CONV}\r\nMIOpenDriver pool -n 4\r\nMIOpenDriver pool -n 5\r\nconv -n 1 -F 1"
    )
    job = any_api.submit(gzip.compress(log.encode("utf-16"))).json()
    assert job["description"] == "3×3 convolution, 4 → 4, 6×6, batch 2, fp32, forward, and 1 more"
    assert (job["archs"], job["skipped"]) == (["gfx942"], {"pool": 2})
    assert [(error["where"], error["quote"]) for error in job["errors"]] == [("body:2", f"{BAD}\0")]
    assert any_api.submit(f"\n{BAD}").json()["errors"][0]["quote"] == BAD


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ('[{"steps":["get_solvers"],"x":[' + "[]," * 100 + "[]]}]", "Fin JSON may hold at most 200 values"),
        (gzip.compress(b'[{"steps":[]}]' + b" " * 1000), "Fin JSON may unpack to at most 1000 bytes"),
        (gzip.compress(b" " * 16_001), "a log may unpack to at most 16000 bytes"),
        ("\n" * 301, "a log may hold at most 300 lines"),
    ],
    ids=["values", "unpacked JSON", "unpacked log", "lines"],
)
def test_a_body_that_would_cost_too_much_is_refused_unparsed(make_api, monkeypatch, body, limit):
    monkeypatch.setattr("finfarm.service.api.body.read_stream", lambda *_: pytest.fail("it was parsed"))
    api = make_api(max_json_values=200, max_body_bytes=1000, max_lines=300)
    assert refusal(api.submit(body)) == (413, f"body: {limit}")


def test_a_job_may_wait_for_a_kind_of_worker_that_has_not_joined(api, fin_job):
    evaluate = [fin_job | {"steps": ["miopen_find_eval"]}]
    assert "wait_for_worker" in refusal(api.submit(CONV, arch="gfx942"))[1]
    assert "evaluate-gfx942-any" in api.submit(CONV, arch="gfx942", wait_for_worker=True).json()["waiting"]
    api.submit(CONV, arch="gfx942", num_cu=228, wait_for_worker=True)
    api.submit(evaluate, wait_for_worker=True)
    api.add_worker("gfx942", 304)
    api.submit(CONV, arch="gfx942", wait_for_worker=True)
    queues = [task.queue.removeprefix("evaluate-") for task in api.queued()]
    assert queues == ["gfx942-any", "gfx942-228", "gfx908-120", "gfx942-304"]
    assert "needs a GPU" in refusal(api.submit(evaluate, compile_only=True))[1]
