"""The two roles of a backend: a compiler, which never opens a GPU, and a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import NamedTuple

from finfarm.core import Target
from finfarm.core.plan import Launch, TensorMap

FENCE_BYTES = 64 << 20
WSL_GPU = Path("/dev/dxg")  # for any make


class CompileError(Exception):
    """The source did not compile. The message is the compiler's log."""


class DeviceError(Exception):
    """A driver call failed. After a fault in a kernel, the process cannot use the device again."""


@dataclass(frozen=True)
class Resources:
    """What one kernel uses, as read from its code object."""

    kernel: str
    registers: int
    shared_bytes: int  # static
    spill_bytes: int  # a thread's private memory: spills and arrays that left the registers


@dataclass(frozen=True)
class CodeObject:
    """A compiled build. `arch` and `kernels` are read back from `binary`, not taken on trust."""

    binary: bytes = field(repr=False)
    arch: str
    kernels: tuple[Resources, ...]
    toolchain: str

    @cached_property
    def digest(self) -> str:
        return sha256(self.binary).hexdigest()


class Compiler(ABC):
    @property
    @abstractmethod
    def toolchain(self) -> str:
        """The compiler's name and version."""

    @abstractmethod
    def compile(self, source: str, target: Target) -> bytes:
        """Compile a complete source, prelude included, or raise CompileError."""

    @abstractmethod
    def inspect(self, binary: bytes) -> tuple[str, tuple[Resources, ...]]:
        """The arch that a binary was built for (without modes), and what its kernels use."""


class Chip(NamedTuple):
    """What can be learnt of a GPU without opening it."""

    arch: str
    integrated: bool  # in the processor


@dataclass(frozen=True)
class DeviceInfo:
    target: Target
    name: str
    uuid: str  # stable across restarts, and unique on a host
    memory: int
    cache_bytes: int  # of the last-level cache
    clock_hz: float
    runtime: str = field(default="", compare=False)  # such as "HIP 6.4"


Kernel = Callable[[int, int], None]
"""Enqueues a launch, given the address of an array of pointers to its arguments, and a stream."""


def block_shape(launch: Launch) -> tuple[int, int, int]:
    return launch.block or (launch.threads, 1, 1)


def why_not_launch(launch: Launch, target: Target) -> str | None:
    """Why the chip would refuse a launch, whatever the kernel. The CPU refuses what either make would."""
    block, grid = block_shape(launch), launch.grid
    a_block, a_grid = (
        f"a {what} of {' x '.join(map(str, sizes))}" for what, sizes in (("block", block), ("grid", grid))
    )
    if min(block) < 1 or prod(block) > 1024:
        return f"{a_block} threads cannot be launched: a block has 1 to 1024"
    if prod(block) != launch.threads:
        return f"{a_block} does not have the launch's {launch.threads} threads"
    if target.platform != "amd" and block[2] > 64:
        return f"{a_block} threads cannot be launched: the limit along z is 64"
    if min(grid) < 1 or grid[0] >= 2**31 or max(grid[1:]) > 65535:
        return f"{a_grid} blocks cannot be launched: x runs from 1 to 2^31 - 1, and y and z from 1 to 65535"
    if target.platform != "nvidia" and grid[0] * block[0] >= 2**32:
        return f"{a_grid} blocks cannot be launched: AMD's chips take fewer than 2^32 threads along an axis"
    if launch.cluster < 1 or grid[0] % launch.cluster:
        return f"{a_grid} blocks is not a whole number of clusters of {launch.cluster}"
    if not 0 <= launch.shared_bytes <= target.shared_per_block:
        return f"a block may have {target.shared_per_block} bytes of shared memory, not {launch.shared_bytes}"
    return None


def check_launch(launch: Launch, target: Target) -> None:
    if why := why_not_launch(launch, target):
        raise DeviceError(why)


class Driver(NamedTuple):
    """What compiled code needs to launch with no Python: a context, and the CUDA driver's or HIP's functions."""

    context: int  # for HIP, the device's index
    activate: int  # cuCtxSetCurrent or hipSetDevice
    launch: int  # cuLaunchKernelEx or hipModuleLaunchKernel
    fill: int  # cuMemsetD8Async or hipMemsetD8Async
    retarget: int  # cuTensorMapReplaceAddress
    launch_cooperative: int = 0  # hipModuleLaunchCooperativeKernel; 0 where only `Device.kernel` may do that


class Device(ABC):
    """One GPU, or the CPU. Addresses and streams are integers; all work goes on `stream` unless told."""

    info: DeviceInfo
    stream: int
    driver: Driver | None = None

    def activate(self) -> None:  # noqa: B027
        """Make this the calling thread's current device."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Memory aligned to 256 bytes. Raises MemoryError when there is not enough."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @contextmanager
    def fenced(self, nbytes: int) -> Iterator[tuple[int, int]]:
        """The start and the size, both multiples of 256, of memory between two unmapped ranges.

        An access just outside it faults, on the devices that can arrange that.
        """
        size = -(-max(nbytes, 1) // 256) * 256
        start = self.allocate(size)
        try:
            yield start, size
        finally:
            self.free(start)

    @abstractmethod
    def upload(self, address: int, data: bytes) -> None: ...

    @abstractmethod
    def download(self, address: int, nbytes: int) -> bytes:
        """Wait for the stream, then read."""

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def load(self, binary: bytes) -> int:
        """Load a code object and return the module's handle."""

    @abstractmethod
    def unload(self, module: int) -> None: ...

    @abstractmethod
    def kernel(self, module: int, launch: Launch) -> Kernel: ...

    def handles(self, module: int, launch: Launch) -> tuple[int, int]:
        """For `driver.launch`: the function, and the address of a configuration that lacks only its stream.

        HIP has no such configuration, and its address is 0.
        """
        raise DeviceError(f"{self.info.name} cannot be driven from compiled code")

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        """The 128 bytes of a TMA descriptor for the tensor at `address`."""
        raise DeviceError(f"{self.info.name} has no tensor memory accelerator")

    @contextmanager
    def record(self, enqueue: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Capture what `enqueue` puts on the stream, and give a function that replays it as a graph."""
        yield enqueue

    @abstractmethod
    def time(self, enqueue: Callable[[], None]) -> float:
        """The milliseconds that the device spends on what `enqueue` puts on the stream."""
