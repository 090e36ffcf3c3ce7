import pytest

from finfarm.core import RefusedError
from finfarm.service.worker import supervisor as crew


def test_a_host_gets_a_worker_for_each_gpu(monkeypatch):
    monkeypatch.setattr(crew, "device_names", lambda: ["amd:0", "amd:1"])
    assert crew.posts("all") == [None, "amd:0", "amd:1"]
    assert crew.posts("evaluate", ["amd:1", "amd:1"]) == ["amd:1"]
    assert crew.posts("compile") == [None]
    with pytest.raises(RefusedError):
        crew.posts("compile", ["amd:0"])
