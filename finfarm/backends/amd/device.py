"""An AMD GPU, through hip-python."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from finfarm.backends.base import Device, DeviceError, DeviceInfo, Kernel, block_shape, check_launch
from finfarm.core import RefusedError, Target
from finfarm.core.plan import Launch

_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_DRIVER = Path("/dev/kfd")
_VISIBILITY = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_NON_BLOCKING = 1

# HIP reports only the L2 cache. These chips have up to this many MiB of Infinity Cache behind it.
_INFINITY_CACHE = {
    **{"gfx942": 256, "gfx950": 256, "gfx1030": 128, "gfx1031": 96, "gfx1100": 96},
    **{"gfx1101": 64, "gfx1102": 32, "gfx1151": 32, "gfx1200": 32, "gfx1201": 64},
}


@cache
def _hip() -> Any:
    return import_module("rocm.bindings.hip")


def _call(function: str, *args: object) -> Any:
    """The result of a HIP function, if it has one."""
    try:
        status, *results = getattr(_hip(), function)(*args)
    except (ImportError, RuntimeError) as error:  # no binding; no library, or one without the function
        raise DeviceError(f"{function} is not available: {error}") from None
    if status:
        kind = MemoryError if status.name == "hipErrorOutOfMemory" else DeviceError
        raise kind(f"{function} failed: {status.name}")
    return results[0] if results else None


class AmdDevice(Device):
    def __init__(self, index: int) -> None:
        self._index = index
        chip = _call("hipGetDeviceProperties", index)
        target = Target.parse(chip.gcnArchName, chip.multiProcessorCount)
        self.info = DeviceInfo(
            target=target,
            name=chip.name or target.arch,
            uuid=f"pci-{_call('hipDeviceGetPCIBusId', 32, index)}",  # many cards have no UUID
            memory=chip.totalGlobalMem,
            cache_bytes=max(chip.l2CacheSize, _INFINITY_CACHE.get(target.arch, 0) << 20),
            clock_hz=chip.clockRate * 1e3,
        )
        self.stream = int(self._call("hipStreamCreateWithFlags", _NON_BLOCKING))
        self._events = self._call("hipEventCreate"), self._call("hipEventCreate")
        self._images: dict[int, bytes] = {}  # the runtime may read a code object after loading it
        self._recording = self._left_out = False

    def _call(self, function: str, *args: object) -> Any:
        """HIP's current device belongs to the thread, so each call selects this one."""
        _call("hipSetDevice", self._index)
        return _call(function, *args)

    def _copy(self, destination: object, source: object, nbytes: int, kind: str) -> None:
        direction = _hip().hipMemcpyKind[f"hipMemcpy{kind}"]
        self._call("hipMemcpyAsync", destination, source, nbytes, direction, self.stream)

    def allocate(self, nbytes: int) -> int:
        return int(self._call("hipMalloc", max(nbytes, 1)))

    def free(self, address: int) -> None:
        self._call("hipFree", address)

    def upload(self, address: int, data: bytes) -> None:
        self._copy(address, data, len(data), "HostToDevice")
        self._call("hipStreamSynchronize", self.stream)

    def download(self, address: int, nbytes: int) -> bytes:
        data = bytearray(nbytes)
        self._copy(data, address, nbytes, "DeviceToHost")
        self._call("hipStreamSynchronize", self.stream)
        return bytes(data)

    def fill(self, address: int, byte: int, nbytes: int, stream: int) -> None:
        self._call("hipMemsetAsync", address, byte, nbytes, stream)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        self._copy(destination, source, nbytes, "DeviceToDevice")

    def load(self, binary: bytes) -> int:
        module = int(self._call("hipModuleLoadData", binary))
        self._images[module] = binary
        return module

    def unload(self, module: int) -> None:
        self._call("hipStreamSynchronize", self.stream)
        self._call("hipModuleUnload", module)
        del self._images[module]

    def kernel(self, module: int, launch: Launch) -> Kernel:
        if launch.cluster > 1:
            raise DeviceError(f"{self.info.name} has no clusters")
        check_launch(launch, self.info.target)
        function = self._call("hipModuleGetFunction", module, launch.kernel)
        shape = (function, *launch.grid, *block_shape(launch), launch.shared_bytes)

        def enqueue(arguments: int, stream: int) -> None:
            if not launch.cooperative:
                self._call("hipModuleLaunchKernel", *shape, stream, arguments, None)
            elif self._recording:
                self._left_out = True
            else:
                self._call("hipModuleLaunchCooperativeKernel", *shape, stream, arguments)

        return enqueue

    @contextmanager
    def record(self, enqueue: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Work with a cooperative launch is enqueued anew each time.

        A runtime that doesn't capture such a launch would give a graph without it, and so a time too short.
        """
        graph = self._capture(enqueue)
        try:
            if self._left_out:
                yield enqueue
                return
            ready = self._call("hipGraphInstantiateWithFlags", graph, 0)
            try:
                yield lambda: self._call("hipGraphLaunch", ready, self.stream)
            finally:
                self._call("hipStreamSynchronize", self.stream)
                self._call("hipGraphExecDestroy", ready)
        finally:
            self._call("hipGraphDestroy", graph)

    def _capture(self, enqueue: Callable[[], None]) -> Any:
        self._call(
            "hipStreamBeginCapture", self.stream, _hip().hipStreamCaptureMode.hipStreamCaptureModeThreadLocal
        )
        self._recording, self._left_out = True, False
        try:
            enqueue()
        finally:
            self._recording = False
            graph = self._call("hipStreamEndCapture", self.stream)
        return graph

    def time(self, enqueue: Callable[[], None]) -> float:
        start, stop = self._events
        self._call("hipEventRecord", start, self.stream)
        enqueue()
        self._call("hipEventRecord", stop, self.stream)
        self._call("hipEventSynchronize", stop)
        return float(self._call("hipEventElapsedTime", start, stop))


def _installed() -> bool:
    """Whether the kernel's driver lists a GPU. Its other nodes are processors, whose gpu_id is 0."""
    try:
        return any(node.read_text().strip() != "0" for node in _TOPOLOGY.glob("*/gpu_id"))
    except PermissionError:  # the nodes of GPUs that a container was not given
        return _DRIVER.exists()


def count() -> int:
    if not _installed():
        return 0
    try:
        return int(_call("hipGetDeviceCount"))
    except DeviceError as error:
        if not os.access(_DRIVER, os.R_OK | os.W_OK):
            cause = f"{_DRIVER} cannot be opened (join the render group; give a container that and /dev/dri)"
        elif "hipErrorNoDevice" in str(error) and any(name in os.environ for name in _VISIBILITY):
            return 0
        else:
            cause = f"{error} (it needs hip-python and ROCm's HIP runtime; ROCM_PATH says where that is)"
        raise RefusedError(
            f"this machine has an AMD GPU, but {cause}. Set FINFARM_DEVICE=cpu to work without it"
        ) from None


def create(index: int) -> AmdDevice:
    if index >= (found := count()):
        raise RefusedError(f"there is no device amd:{index}: this machine has {found} AMD GPUs")
    return AmdDevice(index)
