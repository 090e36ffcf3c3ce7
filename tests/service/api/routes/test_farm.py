from finfarm.db.farm import Tasks

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1"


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


def test_workers_and_queues_show_who_does_what_for_which_jobs(any_api, fin_job):
    api = any_api
    api.add_worker("gfx942", 304)
    api.add_worker("gfx908", 120, state="broken", reason="it fell\0 off the bus")
    first, second, cancelled = (api.submit(CONV, arch="gfx942").json()["id"] for _ in range(3))
    api.delete(f"/v1/jobs/{cancelled}")
    api.submit([fin_job, fin_job | {"config_tuna_id": 29}])
    assert "evaluate-gfx908-120" in api.submit(CONV, arch="gfx908").json()["waiting"]
    row = api.queued()[0]
    Tasks(api.store.engine).claim(row.id, row.round, row.queue)

    broken, busy = api.get("/v1/workers").json()["workers"]
    assert (broken["state"], broken["reason"], broken["task"]) == ("broken", "it fell off the bus", None)
    assert busy["task"]["command"].startswith("MIOpenDriver conv -n 2 ")
    assert busy["task"]["jobs"] == sorted([first, second])
    assert api.get("/v1/queues").json()["queues"] == [
        {"name": "compile", "workers": 0, "queued": 2, "running": 0},
        {"name": "evaluate-gfx908-120", "workers": 0, "queued": 1, "running": 0},
        {"name": "evaluate-gfx942-304", "workers": 1, "queued": 0, "running": 1},
    ]
