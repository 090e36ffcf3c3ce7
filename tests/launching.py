"""Fixtures that run a test twice: with kernels launched from Python, and from C++."""

import ctypes
from ctypes import CFUNCTYPE, c_int, c_size_t, c_ubyte, c_uint, c_uint64
from functools import partial
from types import SimpleNamespace

import pytest

from finfarm.backends import open_device
from finfarm.backends.base import Driver
from finfarm.runtime import native
from finfarm.runtime.arrays import InPlace

ACTIVATE = CFUNCTYPE(c_int, c_uint64)
CONFIG = ctypes.create_string_buffer(64)
KEPT = []  # what C++ holds only the address of


def address(signature, function):
    """Of a C function that calls this one, and reports success."""
    KEPT.append(signature(lambda *arguments: (function(*arguments), 0)[1]))
    return ctypes.cast(KEPT[-1], ctypes.c_void_p).value


def drive_as_cuda(cpu, monkeypatch):
    """Put the CPU behind the CUDA driver's functions."""

    def handles(self, module, launch):
        KEPT.append(self.kernel(module, launch))
        return len(KEPT), ctypes.addressof(CONFIG)

    driver = Driver(
        context=0,
        activate=address(ACTIVATE, lambda _: None),
        launch=address(
            CFUNCTYPE(c_int, *[c_uint64] * 4), lambda _, number, args, __: KEPT[number - 1](args, 0)
        ),
        fill=address(CFUNCTYPE(c_int, c_uint64, c_ubyte, c_size_t, c_uint64), cpu.fill),
        retarget=address(
            CFUNCTYPE(c_int, c_uint64, c_uint64), lambda at, to: ctypes.memmove(at, bytes(c_uint64(to)), 8)
        ),
    )
    monkeypatch.setattr(type(cpu), "driver", driver)
    monkeypatch.setattr(type(cpu), "handles", handles)


def drive_as_hip(cpu, monkeypatch):
    """Put the CPU behind HIP's functions, which take a launch's shape as arguments. Gives the shapes launched."""
    drive_as_cuda(cpu, monkeypatch)
    shapes, with_config = [], type(cpu).handles

    def launch(cooperative, number, *rest):
        shapes.append((rest[:3], rest[3:6], rest[6], cooperative))
        KEPT[number - 1](rest[8], 0)

    types = (c_uint64, *[c_uint] * 7, c_uint64, c_uint64)
    driver = cpu.driver._replace(
        launch=address(CFUNCTYPE(c_int, *types, c_uint64), partial(launch, False)),
        launch_cooperative=address(CFUNCTYPE(c_int, *types), partial(launch, True)),
    )
    monkeypatch.setattr(type(cpu), "driver", driver)
    monkeypatch.setattr(type(cpu), "handles", lambda *arguments: (with_config(*arguments)[0], 0))
    return shapes


@pytest.fixture(params=["python", "c++"])
def language(request, monkeypatch):
    pytest.importorskip("torch")
    if request.param == "python":
        monkeypatch.setattr(native, "module", lambda: None)
    else:
        assert native.module()
        if not open_device().driver:
            drive_as_cuda(open_device(), monkeypatch)
    return request.param


@pytest.fixture
def launched(language, monkeypatch):
    """The name of the first output of each launch of a plan on tensors."""
    calls, in_python, build = [], InPlace.__call__, native.launcher

    def noting(self, inputs):
        calls.append(next(iter(outputs := in_python(self, inputs))))
        return outputs

    def launcher(program, tensors, *rest):
        """C++ activates the context once a call."""
        device, name = program.device, next(name for name, t in tensors.items() if t.role.value == "out")
        if language == "python":
            return build(program, tensors, *rest)
        activate = address(ACTIVATE, lambda _: (calls.append(name), device.activate()))
        spy = SimpleNamespace(info=device.info, driver=device.driver._replace(activate=activate))
        spy.handles, spy.encode, spy.activate = device.handles, device.encode, device.activate
        return build(SimpleNamespace(**vars(program) | {"device": spy}), tensors, *rest)

    monkeypatch.setattr(InPlace, "__call__", noting)
    monkeypatch.setattr(native, "launcher", launcher)
    return calls
