"""An NVIDIA GPU, through the driver API in its primary context, which PyTorch and CuPy use too."""

import ctypes
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

from cuda.bindings import driver as cu

from finfarm.backends.base import (
    FENCE_BYTES,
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
from finfarm.backends.nvidia.compiler import nvrtc_version
from finfarm.core import RefusedError, Target
from finfarm.core.plan import Launch, TensorMap

PORTABLE_CLUSTER = 8
_ATTRIBUTE_LOCK = Lock()
_DRIVER = Path("/dev/nvidiactl")
_FIRST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
_DRIVER_API = 12000  # the version whose signatures compiled code assumes
_DRIVER_CALLS = (b"cuCtxSetCurrent", b"cuLaunchKernelEx", b"cuMemsetD8Async", b"cuTensorMapReplaceAddress")


def _check(reply: tuple[Any, ...]) -> Any:
    """Every driver call returns its status first."""
    if not reply[0]:
        return reply[-1]
    if reply[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    raise DeviceError(reply[0].name)


def _attribute(index: int, name: str) -> int:
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_check(cu.cuDeviceGetAttribute(which, _check(cu.cuDeviceGet(index)))))


class NvidiaDevice(Device):
    def __init__(self, index: int) -> None:
        self._index = index
        handle = _check(cu.cuDeviceGet(index))
        self._context = _check(cu.cuDevicePrimaryCtxRetain(handle))
        self.activate()
        attribute = partial(_attribute, index)
        self.info = DeviceInfo(
            target=Target.parse(describe(index).arch, attribute("MULTIPROCESSOR_COUNT")),
            name=_check(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
            uuid=str(uuid.UUID(bytes=bytes(_check(cu.cuDeviceGetUuid(handle)).bytes))),
            memory=_check(cu.cuDeviceTotalMem(handle)),
            cache_bytes=attribute("L2_CACHE_SIZE"),
            clock_hz=attribute("CLOCK_RATE") * 1e3,
            runtime="CUDA {}.{}".format(*_driver_version()),
        )
        self.stream = int(_check(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))))
        self._start, self._stop = (_check(cu.cuEventCreate(0)) for _ in range(2))
        calls = (_check(cu.cuGetProcAddress(name, _DRIVER_API, 0)[:2]) for name in _DRIVER_CALLS)
        self.driver = Driver(int(self._context), *calls)
        self._configs: list[object] = []  # kept alive for compiled code, which holds only their addresses

    def activate(self) -> None:
        _check(cu.cuCtxSetCurrent(self._context))

    def allocate(self, nbytes: int) -> int:
        return int(_check(cu.cuMemAlloc(max(nbytes, 1))))

    def free(self, address: int) -> None:
        _check(cu.cuMemFree(address))

    @contextmanager
    def fenced(self, nbytes: int) -> Iterator[tuple[int, int]]:
        kind, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (kind.location, access.location):
            location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self._index
        smallest = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = _check(cu.cuMemGetAllocationGranularity(kind, smallest))
        size, fence = (-(-count // page) * page for count in (max(nbytes, 1), FENCE_BYTES))
        with ExitStack() as undo:  # which ignores statuses, so as not to hide a kernel's fault
            reserved = int(_check(cu.cuMemAddressReserve(size + 2 * fence, 0, 0, 0)))
            undo.callback(cu.cuMemAddressFree, reserved, size + 2 * fence)
            memory = _check(cu.cuMemCreate(size, kind, 0))
            undo.callback(cu.cuMemRelease, memory)
            start = reserved + fence
            _check(cu.cuMemMap(start, size, 0, memory, 0))
            undo.callback(cu.cuMemUnmap, start, size)
            undo.callback(cu.cuStreamSynchronize, self.stream)
            _check(cu.cuMemSetAccess(start, size, [access], 1))
            yield start, size

    def upload(self, address: int, data: bytes) -> None:
        _check(cu.cuMemcpyHtoDAsync(address, data, len(data), self.stream))
        _check(cu.cuStreamSynchronize(self.stream))

    def download(self, address: int, nbytes: int) -> bytes:
        data = bytearray(nbytes)
        _check(cu.cuMemcpyDtoHAsync(data, address, nbytes, self.stream))
        _check(cu.cuStreamSynchronize(self.stream))
        return bytes(data)

    def fill(self, address: int, byte: int, nbytes: int, stream: int) -> None:
        _check(cu.cuMemsetD8Async(address, byte, nbytes, stream))

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        _check(cu.cuMemcpyDtoDAsync(destination, source, nbytes, self.stream))

    def load(self, binary: bytes) -> int:
        return int(_check(cu.cuModuleLoadData(binary)))

    def unload(self, module: int) -> None:
        _check(cu.cuModuleUnload(module))

    def kernel(self, module: int, launch: Launch) -> Kernel:
        config, function = _config(launch, self.info.target), _function(module, launch)

        def enqueue(arguments: int, stream: int) -> None:
            config.hStream = stream
            _check(cu.cuLaunchKernelEx(config, function, arguments, 0))

        return enqueue

    def handles(self, module: int, launch: Launch) -> tuple[int, int]:
        self._configs.append(config := _config(launch, self.info.target))
        return int(_function(module, launch)), config.getPtr()

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        m = tensor_map
        kind = "TFLOAT32" if m.tf32 else f"UINT{8 * m.element_bytes}"
        element = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")
        shape, strides = ([cu.cuuint64_t(n) for n in sizes] for sizes in (m.shape, m.strides))
        box, steps = ([cu.cuuint32_t(n) for n in sizes] for sizes in (m.box, m.steps))
        tensor = (element, len(shape), address, shape, strides)
        swizzle = f"{m.swizzle}B" if m.swizzle else "NONE"
        options = (
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if m.corners:
            reply = cu.cuTensorMapEncodeIm2col(*tensor, *map(list, m.corners), *m.box, steps, *options)
        else:
            reply = cu.cuTensorMapEncodeTiled(*tensor, box, steps, *options)
        return ctypes.string_at(_check(reply).getPtr(), 128)

    @contextmanager
    def record(self, enqueue: Callable[[], None]) -> Iterator[Callable[[], None]]:
        _check(cu.cuStreamBeginCapture(self.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            enqueue()
        finally:
            graph = _check(cu.cuStreamEndCapture(self.stream))
        executable = _check(cu.cuGraphInstantiate(graph, 0))
        try:
            yield lambda: _check(cu.cuGraphLaunch(executable, self.stream))
        finally:
            cu.cuGraphExecDestroy(executable)
            cu.cuGraphDestroy(graph)

    def time(self, enqueue: Callable[[], None]) -> float:
        _check(cu.cuEventRecord(self._start, self.stream))
        enqueue()
        _check(cu.cuEventRecord(self._stop, self.stream))
        _check(cu.cuEventSynchronize(self._stop))
        return float(_check(cu.cuEventElapsedTime(self._start, self._stop)))


def _function(module: int, launch: Launch) -> Any:
    function = _check(cu.cuModuleGetFunction(module, launch.kernel.encode()))
    for name, value in {
        "MAX_DYNAMIC_SHARED_SIZE_BYTES": launch.shared_bytes,
        "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": int(launch.cluster > PORTABLE_CLUSTER),
    }.items():
        which = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        with _ATTRIBUTE_LOCK:  # never lowered, since a dynamic kernel's other sizes may need more
            if value and value > _check(cu.cuFuncGetAttribute(which, function)):
                _check(cu.cuFuncSetAttribute(function, which, value))
    return function


def _config(launch: Launch, target: Target) -> Any:
    check_launch(launch, target)
    attributes = []
    if launch.cluster > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
        attributes.append(cluster)
    if launch.cooperative:
        cooperative = cu.CUlaunchAttribute()
        cooperative.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        cooperative.value.cooperative = 1
        attributes.append(cooperative)
    if launch.early and target.has("early_start"):
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block_shape(launch)
    config.sharedMemBytes = launch.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _driver_version() -> tuple[int, int]:
    return divmod(int(_check(cu.cuDriverGetVersion())) // 10, 100)


def _check_driver_version() -> None:
    major, minor = _driver_version()
    if major < (needed := nvrtc_version()[0]):
        older = ", or pip install 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12" if major == 12 else ""
        raise RefusedError(
            f"the NVIDIA driver runs CUDA {major}.{minor}, and the compiler builds for CUDA {needed}: "
            f"install driver {_FIRST_DRIVER[needed]} or later{older}"
        )


def count() -> int:
    if not _DRIVER.exists() and not WSL_GPU.exists():
        return 0
    try:
        reply = cu.cuInit(0)
        if reply[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE:  # hidden by CUDA_VISIBLE_DEVICES
            return 0
        _check(reply)
        _check_driver_version()
        return int(_check(cu.cuDeviceGetCount()))
    except (RuntimeError, DeviceError) as error:
        if not _DRIVER.exists():
            return 0
        raise RefusedError(
            f"this machine has an NVIDIA GPU, but its driver does not start ({error}); "
            "repair the driver, or set FINFARM_DEVICE=cpu"
        ) from None


def describe(index: int) -> Chip:
    major, minor = (_attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return Chip(f"sm_{major}{minor}", bool(_attribute(index, "INTEGRATED")))


def create(index: int) -> Device:
    if index >= count():
        raise RefusedError(f"there is no device nvidia:{index}: this machine has {count()} NVIDIA GPUs")
    return NvidiaDevice(index)
