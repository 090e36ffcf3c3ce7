import time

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
