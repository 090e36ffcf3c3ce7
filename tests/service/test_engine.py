from benchmarks.farm import until


def test_cancelling_takes_workflows_off_the_queue_and_pruning_deletes_them(any_api):
    api, engine = any_api, any_api.app.state.farm.engine
    api.add_worker("gfx942", 304)
    job = api.submit("conv -n 1").json()["id"]
    until(lambda: len(engine._workflows(status="ENQUEUED", queue_name="evaluate-gfx942-304")) == 3)
    api.delete(f"/v1/jobs/{job}")
    assert [workflow.status for workflow in engine._workflows()] == ["CANCELLED"] * 3
    api.post("/v1/prune?older_than_days=0")
    assert engine._workflows() == []
