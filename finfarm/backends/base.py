"""The two roles of a backend: a compiler, which never opens a GPU, and a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

from finfarm.core import Target
from finfarm.core.plan import Launch, TensorMap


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


@dataclass(frozen=True)
class DeviceInfo:
    target: Target
    name: str
    uuid: str  # stable across restarts, and unique on a host
    memory: int
    cache_bytes: int  # of the last-level cache
    clock_hz: float


Kernel = Callable[[int, int], None]
"""Enqueues a launch, given the address of an array of pointers to its arguments, and a stream."""


class Driver(NamedTuple):
    """What compiled code needs to launch with no Python: a context, and the CUDA driver's functions."""

    context: int
    activate: int  # cuCtxSetCurrent
    launch: int  # cuLaunchKernelEx
    fill: int  # cuMemsetD8Async
    retarget: int  # cuTensorMapReplaceAddress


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
        """For `driver.launch`: the function, and the address of a configuration that lacks only its stream."""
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
