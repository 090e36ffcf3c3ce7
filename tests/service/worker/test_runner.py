from contextlib import closing

import pytest
from sqlalchemy import func, select

from benchmarks.farm import until
from finfarm.core import TARGETS
from finfarm.db import Store
from finfarm.db.farm import Task
from finfarm.db.schema import code_objects
from finfarm.service.work import COMPILE, TUNE, CompileWork, TuneWork
from finfarm.service.worker.device import BrokenDeviceError
from finfarm.service.worker.runner import JobRunner

WORK = TuneWork("conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1", "cpu", TARGETS["cpu"].num_cu, 60, ["ConvDirect"])
TASK = Task(1, 0, 1, TUNE, vars(WORK))


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "finfarm.db") as store:
        yield store


def test_code_objects_travel_through_the_database(store, monkeypatch):
    monkeypatch.setattr("finfarm.service.worker.device.IDLE_SECONDS", 0)
    with closing(JobRunner(store, None)) as runner:
        runner.prepare(TASK, lambda: None)
    with store.engine.connect() as connection:
        compiled = connection.scalar(select(func.count()).select_from(code_objects))
    monkeypatch.setattr(type(store.objects), "put", lambda *_: pytest.fail("it compiled again"))
    with closing(JobRunner(store, "cpu")) as runner:
        result, tally = runner.run(TASK, lambda: None).result, runner.counters()
        until(
            lambda: runner._device._evaluator._child._process is None, 10
        )  # an idle worker frees its device
        runner.prepare(TASK, lambda: pytest.fail("it compiled for a problem that is tuned"))
    assert len(result["candidates"]) == compiled > 0
    assert tally["ok"] > 0 and tally["device_seconds"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["dead", "wrong"])
def test_a_device_that_breaks_costs_no_candidate_its_verdict(store, fragile, monkeypatch, damage):
    monkeypatch.syspath_prepend(fragile)
    with closing(JobRunner(store, "cpu")) as runner:
        for _ in ("after the first verdict", "in setting the problem up"):
            with pytest.raises(BrokenDeviceError):
                runner.run(TASK, (fragile / damage).touch)
        assert [row.measurement.verdict for row in store.rows(*store.tunings())] == ["ok"]
        assert runner.fault()
        (fragile / damage).unlink()
        assert runner.fault() is None
        assert runner.run(TASK, lambda: None).error is None


def test_a_worker_that_lacks_an_operation_says_so(store):
    task = Task(1, 0, 1, COMPILE, vars(CompileWork("negate --size 8", "gfx942", 304)))
    with closing(JobRunner(store, None)) as runner:
        assert "lacks this operation" in runner.run(task, lambda: None).error
