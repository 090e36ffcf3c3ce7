"""The real hip-python over a double of the HIP runtime.

The binding keeps the first library that it opens, so each scenario runs in a process of its own.
"""

import ctypes
import os
import platform
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from finfarm import backends
from finfarm.backends.amd import device as amd
from finfarm.backends.base import DeviceError, DeviceInfo
from finfarm.backends.cpu import compiler as cpu
from finfarm.core import RefusedError, Target
from finfarm.core.plan import Build, Launch

needs_binding = pytest.mark.skipif(platform.machine() != "x86_64", reason="hip-python is for x86-64 only")


def whole_life():
    device = amd.create(0)
    target = Target.parse("gfx90a:sramecc+:xnack-", 104)
    assert device.info == DeviceInfo(
        target, "AMD Instinct MI210", "pci-0000:03:00.0", 64 << 30, 8 << 20, 1.7e9
    )
    with pytest.raises(RefusedError, match="no device amd:1"):
        amd.create(1)
    with pytest.raises(MemoryError):
        device.allocate(1 << 40)

    out = device.allocate(36)
    device.upload(out, b"abcd")
    device.fill(out + 4, 0x2E, 2, device.stream)
    device.copy(out + 6, out, 2)
    assert device.download(out, 8) == b"abcd..ab"

    source = 'extern "C" __attribute__((global)) void probe(int*, int) {}'
    with pytest.raises(DeviceError, match="hipErrorInvalidImage"):
        device.load(backends.compile_source(source, Target.parse("gfx908")).binary)
    module = device.load(backends.compile_source(source, target).binary)
    with pytest.raises(DeviceError, match="hipErrorNotFound"):
        device.kernel(module, Launch(Build(""), "absent", (1, 1, 1), 64, ()))

    values = ctypes.c_void_p(out), ctypes.c_int(-7)
    arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
    for cooperative in (False, True):
        kernel = device.kernel(module, Launch(Build(""), "probe", (2, 3, 4), 128, (), 512, 1, cooperative))
        device.fill(out, 0, 36, device.stream)
        with pytest.raises(ZeroDivisionError), device.record(lambda: 1 / 0):
            pass
        with device.record(
            lambda kernel=kernel: kernel(ctypes.addressof(arguments), device.stream)
        ) as replay:
            assert [device.time(replay), device.time(replay)] == [0.25, 0.25]
        assert struct.unpack("9i", device.download(out, 36)) == (2, -7, 2, 3, 4, 128, 1, 512, cooperative)
    device.unload(module)
    device.free(out)


def unusable():
    os.environ["HIP_DOUBLE_EMPTY"] = "1"
    with pytest.raises(RefusedError, match=r"has an AMD GPU.*hipErrorNoDevice"):
        amd.count()
    os.environ["HIP_VISIBLE_DEVICES"] = "-1"
    assert amd.count() == 0
    amd._DRIVER.unlink()
    with pytest.raises(RefusedError, match="kfd cannot be opened"):
        amd.count()


def add_node(root, number, gpu_id):
    (root / "nodes" / str(number)).mkdir(parents=True)
    (root / "nodes" / str(number) / "gpu_id").write_text(f"{gpu_id}\n")
    (root / "kfd").touch()


@needs_binding
@pytest.mark.parametrize("scenario", ["whole_life", "unusable"])
def test_through_the_binding(scenario, tmp_path):
    add_node(tmp_path, 1, 51234)
    (tmp_path / "lib").mkdir()
    double = cpu.create().compile_runtime(Path(__file__).with_name("hip_double.cpp").read_text())
    (tmp_path / "lib" / "libamdhip64.so").write_bytes(double)
    inherited = {name: value for name, value in os.environ.items() if name not in amd._VISIBILITY}
    env = inherited | {"ROCM_PATH": str(tmp_path), "PYTHONPATH": str(Path(backends.__file__).parents[2])}
    done = subprocess.run([sys.executable, __file__, scenario], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_without_the_binding_only_a_gpu_that_is_there_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(amd, "_TOPOLOGY", tmp_path / "nodes")
    monkeypatch.setattr(amd, "_DRIVER", tmp_path / "kfd")
    monkeypatch.setitem(sys.modules, "rocm.bindings.hip", None)
    amd._hip.cache_clear()
    assert amd.count() == 0
    add_node(tmp_path, 0, 0)
    assert amd.count() == 0
    add_node(tmp_path, 1, 51234)
    with pytest.raises(RefusedError, match=r"needs hip-python.*FINFARM_DEVICE=cpu"):
        amd.count()


def test_an_unusable_gpu_is_passed_over_for_another_but_never_for_the_cpu(monkeypatch):
    def refuse():
        raise RefusedError("no runtime")

    monkeypatch.delenv("FINFARM_DEVICE")
    monkeypatch.setattr(amd, "count", refuse)
    monkeypatch.setattr("finfarm.backends.nvidia.device.count", lambda: 1)
    assert backends.device_names() == ["nvidia:0"]
    monkeypatch.setattr("finfarm.backends.nvidia.device.count", lambda: 0)
    with pytest.raises(RefusedError, match="no runtime"):
        backends.device_names()


if __name__ == "__main__":
    amd._TOPOLOGY, amd._DRIVER = (Path(os.environ["ROCM_PATH"], name) for name in ("nodes", "kfd"))
    globals()[sys.argv[1]]()
