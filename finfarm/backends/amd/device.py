"""An AMD GPU, through hip-python."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from finfarm.backends.amd import library
from finfarm.backends.base import (
    WSL_GPU,
    Chip,
    Device,
    DeviceError,
    DeviceInfo,
    Driver,
    Kernel,
    block_shape,
    check_launch,
)
from finfarm.core import RefusedError, Target
from finfarm.core.plan import Launch

_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_DRIVER = Path("/dev/kfd")
_VISIBILITY = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_NON_BLOCKING = 1
# An older runtime may run a module's cooperative launch at once, and leave it out of the graph.
_FIRST_TO_CAPTURE_COOPERATIVE = 70_000_000

# HIP reports only the L2 cache. These chips have up to this many MiB of Infinity Cache behind it.
_INFINITY_CACHE = {
    **{
        "gfx942": 256,
        "gfx950": 256,
        "gfx1030": 128,
        "gfx1031": 96,
        "gfx1032": 32,
        "gfx1034": 16,
        "gfx1100": 96,
    },
    **{"gfx1101": 64, "gfx1102": 32, "gfx1151": 32, "gfx1200": 32, "gfx1201": 64},
}


def _call(function: str, *args: object) -> Any:
    """The result of a HIP function, if it has one."""
    try:
        status, *results = getattr(library.bindings(), function)(*args)
    except (ImportError, RuntimeError) as error:  # no binding; no library, or one without the function
        raise DeviceError(f"{function} is not available: {error}") from None
    if status:
        kind = MemoryError if status.name == "hipErrorOutOfMemory" else DeviceError
        raise kind(f"{function} failed: {status.name}")
    return results[0] if results else None


def _address(function: str) -> int:
    return ctypes.cast(ctypes.CDLL(library.path())[function], ctypes.c_void_p).value or 0


class AmdDevice(Device):
    def __init__(self, index: int) -> None:
        self._index = index
        version = _call("hipRuntimeGetVersion")
        chip = _call("hipGetDeviceProperties", index)
        target = Target.parse(chip.gcnArchName, chip.multiProcessorCount)
        self.info = DeviceInfo(
            target=target,
            name=chip.name or target.arch,
            uuid=f"pci-{_call('hipDeviceGetPCIBusId', 32, index)}",  # many cards have no UUID
            memory=chip.totalGlobalMem,
            cache_bytes=max(chip.l2CacheSize, _INFINITY_CACHE.get(target.arch, 0) << 20),
            clock_hz=chip.clockRate * 1e3,
            runtime=f"HIP {version // 10**7}.{version // 10**5 % 100}.{version % 10**5}",
        )
        self.stream = int(self._call("hipStreamCreateWithFlags", _NON_BLOCKING))
        self._events = self._call("hipEventCreate"), self._call("hipEventCreate")
        self._images: dict[int, bytes] = {}  # the runtime may read a code object after loading it
        self._recording = self._left_out = False
        self._cooperates = bool(chip.cooperativeLaunch)
        self._captures_all = version >= _FIRST_TO_CAPTURE_COOPERATIVE
        self.driver = Driver(
            context=index,
            activate=_address("hipSetDevice"),
            launch=_address("hipModuleLaunchKernel"),
            fill=_address("hipMemsetD8Async"),
            retarget=0,
            launch_cooperative=_address("hipModuleLaunchCooperativeKernel") if self._captures_all else 0,
        )

    def _call(self, function: str, *args: object) -> Any:
        """HIP's current device belongs to the thread, so each call selects this one."""
        _call("hipSetDevice", self._index)
        return _call(function, *args)

    def _copy(self, destination: object, source: object, nbytes: int, kind: str) -> None:
        direction = library.bindings().hipMemcpyKind[f"hipMemcpy{kind}"]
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

    def _function(self, module: int, launch: Launch) -> Any:
        if launch.cluster > 1:
            raise DeviceError(f"{self.info.name} has no clusters")
        if launch.cooperative and not self._cooperates:
            raise DeviceError(f"the driver of {self.info.name} has no cooperative launches")
        check_launch(launch, self.info.target)
        return self._call("hipModuleGetFunction", module, launch.kernel)

    def handles(self, module: int, launch: Launch) -> tuple[int, int]:
        return int(self._function(module, launch)), 0

    def kernel(self, module: int, launch: Launch) -> Kernel:
        shape = (self._function(module, launch), *launch.grid, *block_shape(launch), launch.shared_bytes)

        def enqueue(arguments: int, stream: int) -> None:
            if not launch.cooperative:
                self._call("hipModuleLaunchKernel", *shape, stream, arguments, None)
            elif self._recording:
                self._left_out = True
            elif not self._captures_all and self._call("hipStreamIsCapturing", stream):
                raise DeviceError(
                    f"{launch.kernel} is a cooperative launch, which needs ROCm 7 or later in a graph: "
                    "run it outside the capture"
                )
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
            "hipStreamBeginCapture",
            self.stream,
            library.bindings().hipStreamCaptureMode.hipStreamCaptureModeThreadLocal,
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


def _count_under_wsl() -> int:
    """WSL has one device file for any make of GPU, so only an installed runtime suggests that it is AMD's."""
    os.environ.setdefault("HSA_ENABLE_DXG_DETECTION", "1")  # runtimes before 7.13 do not look unless told
    try:
        library.bindings()
    except (ImportError, RuntimeError):
        return 0
    try:
        return int(_call("hipGetDeviceCount"))
    except DeviceError as error:
        if _hidden(error):
            return 0
        raise RefusedError(
            f"ROCm is installed, but finds no GPU under WSL ({error}): it needs librocdxg and AMD's Windows "
            "driver. Set FINFARM_DEVICE=cpu to work without it"
        ) from None


def _hidden(error: DeviceError) -> bool:
    return "hipErrorNoDevice" in str(error) and any(name in os.environ for name in _VISIBILITY)


def count() -> int:
    if not _installed():
        return _count_under_wsl() if WSL_GPU.exists() else 0
    try:
        return int(_call("hipGetDeviceCount"))
    except DeviceError as error:
        if not os.access(_DRIVER, os.R_OK | os.W_OK):
            cause = f"{_DRIVER} cannot be opened (join the render group; give a container that and /dev/dri)"
        elif _hidden(error):
            return 0
        else:
            cause = f"{error} (it needs hip-python, and ROCm 6 or later: PyTorch's, or the one in ROCM_PATH)"
        raise RefusedError(
            f"this machine has an AMD GPU, but {cause}. Set FINFARM_DEVICE=cpu to work without it"
        ) from None


def describe(index: int) -> Chip:
    chip = _call("hipGetDeviceProperties", index)
    return Chip(chip.gcnArchName, bool(chip.integrated))


def create(index: int) -> AmdDevice:
    if index >= (found := count()):
        raise RefusedError(f"there is no device amd:{index}: this machine has {found} AMD GPUs")
    return AmdDevice(index)
