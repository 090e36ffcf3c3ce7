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
