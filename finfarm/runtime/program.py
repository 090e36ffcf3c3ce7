"""A plan, loaded on a device and ready to launch on raw addresses."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from typing import Any

from finfarm.backends.base import Device, Kernel
from finfarm.core.plan import Argument, Buffer, Clear, Launch, Plan, Scalar, Setting, TensorMap

CTYPES: dict[str, Any] = {"int": ctypes.c_int32, "i64": ctypes.c_int64, "float": ctypes.c_float}
NO_SCALARS: Mapping[str, float] = {}
DESCRIPTORS = 1024  # kept for each map: encoding one is slow, and a caching allocator repeats its addresses


class Arguments:
    """The arguments of some launches, packed once. Launches that take the same one share its slot."""

    def __init__(self, device: Device, defaults: Mapping[str, float] = NO_SCALARS) -> None:
        self._device, self._defaults = device, defaults
        self._slots: dict[Argument, Any] = {}
        self._packed: list[object] = []  # kept alive, since a launch holds only an address
        self._buffers: list[tuple[Any, str, int]] = []
        self._settings: list[tuple[Any, str, float]] = []
        self._maps: list[tuple[Any, Any, Callable[[int], bytes]]] = []

    def pack(self, args: Sequence[Argument]) -> int:
        """The address of an array of pointers to these, which is good for as long as this object lives."""
        slots = [self.slot(arg) for arg in args]
        pointers = (ctypes.c_void_p * len(slots))(*map(ctypes.addressof, slots))
        self._packed.append((slots, pointers))
        return ctypes.addressof(pointers)

    def slot(self, arg: Argument) -> Any:
        if arg in self._slots:
            return self._slots[arg]
        slot: Any
        match arg:
            case Scalar(ctype, value):
                return CTYPES[ctype](value)  # never rewritten, so not worth sharing
            case Buffer(name, offset):
                slot = ctypes.c_uint64()
                if name is not None:
                    self._buffers.append((slot, name, offset))
            case Setting(name):
                slot = ctypes.c_float()
                self._settings.append((slot, name, self._defaults[name]))
            case TensorMap():
                slot = ctypes.create_string_buffer(128)
                describe = lru_cache(DESCRIPTORS)(partial(self._device.encode, arg))
                self._maps.append((slot, self.slot(arg.buffer), describe))
        self._slots[arg] = slot
        return slot

    def rewrite(self, addresses: Mapping[str, int], settings: Mapping[str, float]) -> None:
        """Fill in what the caller gives. A setting that is left out has its default."""
        for slot, name, offset in self._buffers:
            slot.value = addresses[name] + offset
        for slot, name, default in self._settings:
            slot.value = settings.get(name, default)
        for slot, address, describe in self._maps:
            slot.raw = describe(address.value)


class Program:
    """`binaries` are the code objects of `plan.builds`, in order, and `scalars` the problem's defaults.

    One thread calls a program at a time. A `resident` one shares its modules with the other sizes that they serve,
    and is never closed, because a captured graph may launch them at any later time. C++ may launch it instead, so it
    packs its arguments only when it is called.
    """

    def __init__(
        self,
        device: Device,
        plan: Plan,
        binaries: Sequence[bytes],
        scalars: Mapping[str, float] = NO_SCALARS,
        resident: bool = False,
    ) -> None:
        self.device, self.plan, self.scalars = device, plan, scalars
        device.activate()
        load = partial(_resident_module, device) if resident else device.load
        self.modules = {build: load(code) for build, code in zip(plan.builds, binaries, strict=True)}
        self._arguments = Arguments(device, scalars)
        self._steps = None if resident else [self._prepared(step) for step in plan.steps]

    def _prepared(self, step: Launch | Clear) -> tuple[Kernel, int]:
        """What enqueues a step, and its packed arguments."""
        if isinstance(step, Launch):
            return self.device.kernel(self.modules[step.build], step), self._arguments.pack(step.args)
        address, fill = self._arguments.slot(step.buffer), self.device.fill
        return (lambda _, stream: fill(address.value, 0, step.nbytes, stream)), 0

    def __call__(
        self,
        addresses: Mapping[str, int],
        settings: Mapping[str, float] = NO_SCALARS,
        stream: int | None = None,
    ) -> None:
        """Enqueue the plan. `addresses` has every tensor by name, and the workspace if the plan needs one."""
        if stream is None:
            stream = self.device.stream
        if self._steps is None:
            self._steps = [self._prepared(step) for step in self.plan.steps]
        self._arguments.rewrite(addresses, settings)
        for enqueue, arguments in self._steps:
            enqueue(arguments, stream)

    def record(self, calls: Sequence[Mapping[str, int]]) -> AbstractContextManager[Callable[[], None]]:
        """A function that replays, as a graph, one call on each set of addresses."""

        def enqueue() -> None:
            for addresses in calls:
                self(addresses)

        return self.device.record(enqueue)

    def close(self) -> None:
        while self.modules:
            self.device.unload(self.modules.popitem()[1])


@cache
def _resident_module(device: Device, binary: bytes) -> int:
    return device.load(binary)
