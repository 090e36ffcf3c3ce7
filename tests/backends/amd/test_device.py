"""The real hip-python over a double of the HIP runtime.

The binding keeps the first library that it opens, so each scenario runs in a process of its own.
"""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
import sys
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from random import Random

import pytest

from finfarm import backends
from finfarm.backends.amd import device as amd
from finfarm.backends.amd import library
from finfarm.backends.base import Chip, DeviceError, DeviceInfo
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


def probe_kernel(device, source="", **launch):
    source = f'extern "C" __attribute__((global)) {source} void probe(int*, int) {{}}'
    module = device.load(backends.compile_source(source, device.info.target).binary)
    values = ctypes.c_void_p(device.allocate(36)), ctypes.c_int(0)
    arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
    kernel = device.kernel(
        module, Launch(Build(""), "probe", **{"grid": (1, 1, 1), "threads": 64, "args": (), **launch})
    )
    return lambda stream=device.stream: (values, kernel(ctypes.addressof(arguments), stream))


def refusals():
    os.environ["HIP_DOUBLE_CHIPS"] = "gfx1100"
    device = amd.create(0)
    probe_kernel(device, grid=(96, 1, 1), shared_bytes=32768, cooperative=True)()
    with pytest.raises(DeviceError, match="CooperativeLaunchTooLarge"):
        probe_kernel(device, grid=(97, 1, 1), shared_bytes=32768, cooperative=True)()
    with pytest.raises(DeviceError, match="LaunchFailure"):
        probe_kernel(device, "__attribute__((amdgpu_flat_work_group_size(1, 32)))")()
    with pytest.raises(DeviceError, match="ContextIsDestroyed"):
        probe_kernel(device)(stream=12345)
    for launch in (
        {"grid": (2**26, 1, 1)},
        {"grid": (1, 2**17, 1)},
        {"shared_bytes": 65537},
        {"threads": 2048},
    ):
        with pytest.raises(DeviceError, match=r"cannot be launched|may have 65536 bytes"):
            probe_kernel(device, **launch)


def capturing():
    """In a graph of the user's, which finfarm does not record."""
    hip = library.bindings()
    for version, captures in (("60443483", False), ("70051831", True)):
        os.environ["HIP_DOUBLE_VERSION"] = version
        device = amd.create(0)
        launch = probe_kernel(device, cooperative=True)
        assert bool(device.driver.launch_cooperative) == captures
        hip.hipStreamBeginCapture(device.stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
        with nullcontext() if captures else pytest.raises(DeviceError, match="needs ROCm 7"):
            assert device.time(launch) == 0
        hip.hipStreamEndCapture(device.stream)
        assert device.time(launch) == 0.25


def beside_pytorch():
    """PyTorch is imported only after finfarm has opened the device."""
    own = Path(os.environ["ROCM_PATH"], "torch", "lib", "libamdhip64.so")
    own.parent.mkdir(parents=True)
    (own.parent.parent / "__init__.py").touch()
    shutil.copy(Path(os.environ["ROCM_PATH"], "lib", own.name), own)
    sys.path.insert(0, os.environ["ROCM_PATH"])
    launch = probe_kernel(device := amd.create(0))
    theirs, stream = ctypes.CDLL(own), ctypes.c_void_p()
    theirs.hipStreamCreateWithFlags(ctypes.byref(stream), 0)
    launch(stream.value)
    assert device.driver.launch == ctypes.cast(theirs.hipModuleLaunchKernel, ctypes.c_void_p).value
    assert f"{os.environ['ROCM_PATH']}/lib/" not in Path("/proc/self/maps").read_text()


def several_gpus():
    def names(chips):
        os.environ["HIP_DOUBLE_CHIPS"] = chips
        return backends.device_names()

    assert names("gfx1036* gfx1100") == names("gfx90c* gfx1100") == names("gfx90c gfx1036*") == ["amd:1"]
    assert "amd:0 is a gfx90c" in backends.survey().passed_over[0]
    assert names("gfx1100 gfx1036* gfx1030") == ["amd:0", "amd:2"]
    assert backends.open_device("amd:1").info.target.arch == "gfx1036"
    with pytest.raises(RefusedError, match=r"gfx90c, which finfarm does not support.*FINFARM_DEVICE=cpu"):
        names("gfx90c*")


def under_wsl():
    amd._TOPOLOGY, amd.WSL_GPU = Path("absent"), amd._DRIVER
    assert backends.device_names() == ["amd:0"]
    with pytest.raises(DeviceError, match="no cooperative launches"):
        probe_kernel(amd.create(0), cooperative=True)
    os.environ["HIP_DOUBLE_CHIPS"] = ""
    with pytest.raises(RefusedError, match="finds no GPU under WSL"):
        backends.device_names()


def cooperative_defaults():
    """The runtime admits the default of every solver that launches cooperatively, on a sample of the suites."""
    from finfarm.cli.inputs import read
    from finfarm.runtime.program import Program
    from finfarm.solvers import applicable, configurations
    from finfarm.tuning.compiler import CompilePool

    suites = Path(backends.__file__).parents[2] / "benchmarks" / "suites"
    requests = read([str(suites / "bench-bnorm.txt"), str(suites / "bench-groupnorm.txt")]).requests
    os.environ["HIP_DOUBLE_CHIPS"] = "gfx942 gfx1100 gfx1102"
    with CompilePool() as pool:
        for device in map(amd.create, range(3)):
            target = device.info.target
            plans = (
                (problem, solver.plan(problem, target, configurations(solver, problem, target)[0]))
                for problem in (request.problem for request in requests)
                for solver in applicable(problem, target)
            )
            cooperative = [each for each in plans if any(launch.cooperative for launch in each[1].launches)]
            assert cooperative
            for problem, plan in Random(0).sample(cooperative, 3):
                launches = replace(plan, steps=plan.launches)  # nothing runs, so no memory is needed
                binaries = [code.binary for code in pool.compile(plan, target)]
                Program(device, launches, binaries, problem.scalars)(defaultdict(int), stream=device.stream)


def unusable():
    os.environ["HIP_DOUBLE_CHIPS"] = ""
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
@pytest.mark.parametrize(
    "scenario",
    [
        "whole_life",
        "unusable",
        "refusals",
        "capturing",
        "beside_pytorch",
        "several_gpus",
        "under_wsl",
        pytest.param("cooperative_defaults", marks=pytest.mark.slow),
    ],
)
def test_through_the_binding(scenario, tmp_path):
    add_node(tmp_path, 1, 51234)
    (tmp_path / "lib").mkdir()
    double = cpu.create().compile_runtime(Path(__file__).with_name("hip_double.cpp").read_text())
    (tmp_path / "lib" / "libamdhip64.so").write_bytes(double)
    inherited = {
        name: value for name, value in os.environ.items() if name not in (*amd._VISIBILITY, "FINFARM_DEVICE")
    }
    env = inherited | {"ROCM_PATH": str(tmp_path), "PYTHONPATH": str(Path(backends.__file__).parents[2])}
    done = subprocess.run([sys.executable, __file__, scenario], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_without_the_binding_only_a_gpu_that_is_there_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(amd, "_TOPOLOGY", tmp_path / "nodes")
    monkeypatch.setattr(amd, "_DRIVER", tmp_path / "kfd")
    monkeypatch.setitem(sys.modules, "rocm.bindings.hip", None)
    library.bindings.cache_clear()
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
    monkeypatch.setattr("finfarm.backends.nvidia.device.describe", lambda _: Chip("sm_75", False))
    assert backends.device_names() == ["nvidia:0"]
    monkeypatch.setattr("finfarm.backends.nvidia.device.count", lambda: 0)
    with pytest.raises(RefusedError, match="no runtime"):
        backends.device_names()


def test_under_wsl_the_cpu_is_not_taken_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("FINFARM_DEVICE")
    monkeypatch.setattr(backends, "WSL_GPU", tmp_path)
    monkeypatch.setattr(backends, "survey", lambda: backends.Survey([], []))
    assert backends.device_names() == ["cpu"]
    assert "WSL offers a GPU" in caplog.text


def test_exported_c_captures_cooperative_launches_from_the_same_version():
    source = files("finfarm.runtime.c").joinpath("amd.c").read_text()
    assert f"FIRST_TO_CAPTURE_COOPERATIVE = {amd._FIRST_TO_CAPTURE_COOPERATIVE} " in source


if __name__ == "__main__":
    amd._TOPOLOGY, amd._DRIVER = (Path(os.environ["ROCM_PATH"], name) for name in ("nodes", "kfd"))
    globals()[sys.argv[1]]()
