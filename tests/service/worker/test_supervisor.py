import socket
import time
from types import SimpleNamespace

import pytest

from finfarm.core import RefusedError
from finfarm.service.worker import supervisor


def test_a_host_gets_a_worker_for_each_gpu(monkeypatch):
    monkeypatch.setattr(supervisor, "device_names", lambda: ["amd:0", "amd:1"])
    assert supervisor.worker_devices("all") == [None, "amd:0", "amd:1"]
    assert supervisor.worker_devices("evaluate", ["amd:1", "amd:1"]) == ["amd:1"]
    assert supervisor.worker_devices("compile") == [None]
    with pytest.raises(RefusedError):
        supervisor.worker_devices("compile", ["amd:0"])


def test_a_driver_that_hangs_while_the_gpus_are_counted_has_a_deadline(monkeypatch):
    monkeypatch.setattr(supervisor, "device_names", lambda: time.sleep(600))
    monkeypatch.setattr(supervisor, "DRIVER_SECONDS", 0.1)
    with pytest.raises(RefusedError, match="no answer from the driver"):
        supervisor.worker_devices("all")


@pytest.mark.parametrize(
    ("states", "fault"),
    [
        (["running", "stopped"], None),
        (["running", "broken", "lost"], "w1 is broken; w2 is lost"),
        (["stopped"], "this host has no running worker"),
    ],
)
def test_the_health_check_says_what_is_wrong(monkeypatch, tmp_path, states, fault):
    rows = [
        SimpleNamespace(id=f"w{n}", host=socket.gethostname(), state=each) for n, each in enumerate(states)
    ]
    monkeypatch.setattr(supervisor.Workers, "all", lambda _: rows)
    assert supervisor.health_fault(str(tmp_path / "db")) == fault
