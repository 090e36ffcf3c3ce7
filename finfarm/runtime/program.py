"""A plan, loaded on a device and ready to launch on raw addresses."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any

from finfarm.backends.base import Device
from finfarm.backends.plan import Buffer, Clear, Launch, Plan, Scalar, Setting, TensorMap
from finfarm.problems.batchnorm import SCALARS

_CTYPES: dict[str, Any] = {"int": ctypes.c_int32, "i64": ctypes.c_int64, "float": ctypes.c_float}
DESCRIPTORS = 1024  # kept for each map: encoding one is slow, and a caching allocator repeats its addresses


class Call:
    """One launch with its arguments packed once; a call rewrites only those that the caller gives."""

    def __init__(self, device: Device, module: int, launch: Launch) -> None:
        self._kernel = device.kernel(module, launch)
        self._buffers: list[tuple[Any, str, int]] = []
        self._settings: list[tuple[Any, str]] = []
        self._maps: list[tuple[Any, Buffer, Callable[[int], bytes]]] = []
        self._slots: list[Any] = []
        for arg in launch.args:
            slot: Any
            match arg:
                case Buffer(name, offset):
                    slot = ctypes.c_uint64()
                    if name is not None:
                        self._buffers.append((slot, name, offset))
                case Scalar(ctype, value):
                    slot = _CTYPES[ctype](value)
                case Setting(name):
                    slot = ctypes.c_float()
                    self._settings.append((slot, name))
                case TensorMap():
                    slot = ctypes.create_string_buffer(128)
                    self._maps.append((slot, arg.buffer, lru_cache(DESCRIPTORS)(partial(device.encode, arg))))
            self._slots.append(slot)
        self._pointers = (ctypes.c_void_p * len(self._slots))(*map(ctypes.addressof, self._slots))
        self._arguments = ctypes.addressof(self._pointers)

    def __call__(self, addresses: Mapping[str, int], settings: Mapping[str, float], stream: int) -> None:
        for slot, name, offset in self._buffers:
            slot.value = addresses[name] + offset
        for slot, name in self._settings:
            slot.value = settings[name]
        for slot, buffer, describe in self._maps:
            slot.raw = describe(_locate(buffer, addresses))
        self._kernel(self._arguments, stream)


class Program:
    """`binaries` are the code objects of `plan.builds`, in order. One thread calls a program at a time."""

    def __init__(self, device: Device, plan: Plan, binaries: Sequence[bytes]) -> None:
        self.device, self.plan = device, plan
        device.activate()
        self._modules = {build: device.load(code) for build, code in zip(plan.builds, binaries, strict=True)}
        self._steps = [
            step if isinstance(step, Clear) else Call(device, self._modules[step.build], step)
            for step in plan.steps
        ]

    def __call__(
        self, addresses: Mapping[str, int], settings: Mapping[str, float] = SCALARS, stream: int | None = None
    ) -> None:
        """Enqueue the plan. `addresses` has every tensor by name, and the workspace if the plan needs one."""
        if stream is None:
            stream = self.device.stream
        for step in self._steps:
            if isinstance(step, Clear):
                self.device.fill(_locate(step.buffer, addresses), 0, step.nbytes, stream)
            else:
                step(addresses, settings, stream)

    def record(self, calls: Sequence[Mapping[str, int]]) -> AbstractContextManager[Callable[[], None]]:
        """A function that replays, as a graph, one call on each set of addresses."""

        def walk() -> None:
            for addresses in calls:
                self(addresses)

        return self.device.record(walk)

    def close(self) -> None:
        while self._modules:
            self.device.unload(self._modules.popitem()[1])


def _locate(buffer: Buffer, addresses: Mapping[str, int]) -> int:
    return 0 if buffer.name is None else addresses[buffer.name] + buffer.offset
