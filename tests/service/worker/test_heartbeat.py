from types import SimpleNamespace

import pytest
from sqlalchemy.exc import OperationalError, ProgrammingError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from finfarm.db.farm import WorkerReport, Workers
from finfarm.service.worker import heartbeat, loop


def test_after_a_silent_outage_the_other_workers_get_a_full_timeout_to_report(store, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=lambda: clock.now))
    own = heartbeat.Heartbeat(Workers(store.engine), "worker", None, timeout=30)
    own.join()

    def beat_for(seconds):
        for _ in range(seconds // 5):
            clock.now += 5
            assert own.beat(WorkerReport()) is None
        return own.long_connected

    assert (beat_for(30), beat_for(5)) == (False, True)
    clock.now += 60
    assert (own.long_connected, beat_for(35), beat_for(5)) == (False, False, True)


def test_a_task_outlasts_an_outage_but_not_a_faulty_statement(monkeypatch):
    monkeypatch.setattr(loop, "time", SimpleNamespace(sleep=lambda _: None))
    errors = [
        PoolTimeoutError(),
        *(kind("", {}, Exception()) for kind in (OperationalError, ProgrammingError)),
    ]

    def action():
        raise errors.pop(0)

    with pytest.raises(ProgrammingError):
        loop._retrying(action)
