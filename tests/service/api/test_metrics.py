from prometheus_client.parser import text_string_to_metric_families


def test_metrics(any_api):
    api = any_api
    api.add_worker("gfx942", 304)
    api.submit("conv -n 1")
    api.add_worker("gfx942", 304, tally={"ok": 7, "wrong_result": 2, "device_seconds": 1e9})
    samples = {
        (sample.name, sample.labels.get("state") or sample.labels.get("verdict")): sample.value
        for family in text_string_to_metric_families(api.get("/metrics").text)
        for sample in family.samples
    }
    assert samples["finfarm_queue_depth", "queued"] == 3
    assert samples["finfarm_queue_depth", "running"] == 0
    assert samples["finfarm_verdicts_total", "wrong_result"] == 2
    assert samples["finfarm_device_busy_ratio", None] == 1
