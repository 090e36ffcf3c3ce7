"""The CPU as a device. All work is done by the time that the call which enqueues it returns."""

import ctypes
import mmap
import os
import platform
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, c_float, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from importlib.resources import files
from io import BytesIO
from math import prod
from tempfile import NamedTemporaryFile
from threading import Lock
from time import perf_counter
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from finfarm.backends import cache_folder
from finfarm.backends.base import (
    FENCE_BYTES,
    Device,
    DeviceError,
    DeviceInfo,
    Kernel,
    block_shape,
    check_launch,
)
from finfarm.backends.cpu import compiler
from finfarm.core import RefusedError, Target
from finfarm.core.plan import Argument, Buffer, Launch, Scalar, Setting, TensorMap

_MAX_WORDS, _MAX_FLOATS = 64, 8
_RTLD_DI_TLS_MODID, _PROT_NONE = 9, 0
_SHARED_GUARD = 4096  # as in runtime.cpp
_P_MEMSZ = 40  # the field's offset in an ELF program header
_ONE_LAUNCH = Lock()

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = c_void_p


class _Grid(ctypes.Structure):
    """runtime.cpp's Grid."""

    _fields_ = (
        ("kernel", c_void_p),
        ("module", c_uint64),
        ("size", c_uint32 * 3),
        ("block", c_uint32 * 3),
        *((name, c_uint32) for name in ("threads", "wave", "cluster", "workers")),
        *((name, c_uint32) for name in ("static_bytes", "dynamic_bytes", "reversed", "word_count")),
        ("words", c_uint64 * _MAX_WORDS),
        ("floats", c_float * _MAX_FLOATS),
    )


class _Module(NamedTuple):
    library: ctypes.CDLL
    kernels: frozenset[str]
    shared_bytes: int


class CpuDevice(Device):
    reverse_order = False
    """Run blocks, and a block's waves, last to first. A missing barrier may show in only one of the orders."""

    def __init__(self) -> None:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        # The cache and the clock are nominal: times on the CPU rank nothing on a GPU.
        self.info = DeviceInfo(Target.parse("cpu"), f"{platform.machine()} CPU", "cpu", memory, 1 << 20, 3e9)
        self.stream = 0
        self._modules: dict[int, _Module] = {}

    @cached_property
    def _runtime(self) -> ctypes.CDLL:
        source = files("finfarm.backends.cpu").joinpath("runtime.cpp").read_text(encoding="utf-8")
        return _open_library(_compiled_runtime(source), ctypes.RTLD_GLOBAL)

    def allocate(self, nbytes: int) -> int:
        fits = nbytes < self.info.memory
        address: int | None = fits and _libc.aligned_alloc(c_size_t(256), c_size_t(nbytes // 256 * 256 + 256))
        if not address:
            raise MemoryError(f"cannot allocate {nbytes} bytes on the CPU")
        return address

    def free(self, address: int) -> None:
        _libc.free(c_void_p(address))

    @contextmanager
    def fenced(self, nbytes: int) -> Iterator[tuple[int, int]]:
        size = -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        if size >= self.info.memory:
            raise MemoryError(f"cannot allocate {nbytes} bytes on the CPU")
        with mmap.mmap(-1, size + 2 * FENCE_BYTES, flags=mmap.MAP_PRIVATE) as mapped:
            start = ctypes.addressof(ctypes.c_char.from_buffer(mapped)) + FENCE_BYTES
            for fence in (start - FENCE_BYTES, start + size):
                if _libc.mprotect(c_void_p(fence), c_size_t(FENCE_BYTES), _PROT_NONE):
                    raise MemoryError("cannot protect the memory around a tensor")
            yield start, size

    def upload(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def download(self, address: int, nbytes: int) -> bytes:
        return (ctypes.c_char * nbytes).from_address(address).raw

    def fill(self, address: int, byte: int, nbytes: int, stream: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        ctypes.memmove(destination, source, nbytes)

    def load(self, binary: bytes) -> int:
        _ = self._runtime  # a kernel's library links against it
        library = _open_library(_with_shared_guard(binary), ctypes.RTLD_LOCAL)
        _, kernels = compiler.create().inspect(binary)
        shared_bytes = compiler.thread_local_bytes(ELFFile(BytesIO(binary)))
        self._modules[library._handle] = _Module(library, frozenset(k.kernel for k in kernels), shared_bytes)
        return library._handle

    def unload(self, module: int) -> None:
        del self._modules[module]
        _libc.dlclose(c_void_p(module))

    def kernel(self, module: int, launch: Launch) -> Kernel:
        grid = self._grid(module, launch)
        floats = [index for index, arg in enumerate(launch.args) if _is_float(arg)]
        words = [(index, arg) for index, arg in enumerate(launch.args) if not _is_float(arg)]
        if len(words) > _MAX_WORDS or len(floats) > _MAX_FLOATS:
            raise DeviceError(f"a kernel on the CPU takes up to {_MAX_FLOATS} floats and {_MAX_WORDS} others")
        grid.word_count = len(words)

        def enqueue(arguments: int, stream: int) -> None:
            places = ctypes.cast(arguments, POINTER(c_uint64))
            with _ONE_LAUNCH:
                grid.reversed = self.reverse_order
                grid.floats[: len(floats)] = [c_float.from_address(places[index]).value for index in floats]
                grid.words[: len(words)] = [_word(arg, places[index]) for index, arg in words]
                self._runtime.finfarm_launch(ctypes.byref(grid))

        return enqueue

    def _grid(self, module: int, launch: Launch) -> _Grid:
        """The launch for the runtime, if the chip that the module imitates would take it."""
        library, kernels, static_bytes = self._modules[module]
        wave, shared_limit = (c_uint32 * 2).in_dll(library, "finfarm_chip")
        if launch.kernel not in kernels:
            raise DeviceError(f"the code object has no kernel {launch.kernel}")
        check_launch(launch, replace(self.info.target, shared_per_block=shared_limit))
        blocks = prod(launch.grid)
        workers = max(len(os.sched_getaffinity(0)) // launch.cluster, 1) * launch.cluster
        tls_module = c_uint64()
        _libc.dlinfo(c_void_p(module), _RTLD_DI_TLS_MODID, ctypes.byref(tls_module))
        return _Grid(
            kernel=ctypes.cast(library[launch.kernel], c_void_p),
            module=tls_module,
            size=launch.grid,
            block=block_shape(launch),
            threads=launch.threads,
            wave=wave,
            cluster=launch.cluster,
            workers=blocks if launch.cooperative else min(blocks, workers),
            static_bytes=static_bytes,
            dynamic_bytes=launch.shared_bytes,
        )

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        """prelude/cpu_tensor_map.h's CpuTensorMap."""
        lower, upper = tensor_map.corners or ((), ())
        return struct.pack(
            "Q 5q 5I 5H 5H 3i 3i BB?",
            address,
            *_padded((tensor_map.element_bytes, *tensor_map.strides), 5, 0),
            *_padded(tensor_map.shape, 5, 1),
            *_padded(tensor_map.box, 5, 1),
            *_padded(tensor_map.steps, 5, 1),
            *_padded(lower, 3, 0),
            *_padded(upper, 3, 0),
            len(tensor_map.shape),
            tensor_map.swizzle,
            tensor_map.corners is not None,
        ).ljust(128, b"\0")

    def time(self, enqueue: Callable[[], None]) -> float:
        start = perf_counter()
        enqueue()
        return (perf_counter() - start) * 1e3


def _with_shared_guard(binary: bytes) -> bytes:
    """The library with a longer thread-local block, so that a guard zone follows its static shared memory."""
    try:
        elf, longer = ELFFile(BytesIO(binary)), bytearray(binary)
    except ELFError as error:
        raise DeviceError(f"cannot load the code object: {error}") from None
    for number, segment in enumerate(elf.iter_segments()):
        if segment["p_type"] == "PT_TLS":
            at = elf["e_phoff"] + number * elf["e_phentsize"] + _P_MEMSZ
            struct.pack_into("<Q", longer, at, segment["p_memsz"] + _SHARED_GUARD)
    return bytes(longer)


def _compiled_runtime(source: str) -> bytes:
    """Every process that runs a kernel needs it, so it is cached: its SHA-256, and then the library."""
    tool = compiler.create()
    path = cache_folder() / f"cpu-runtime-{sha256((tool.toolchain + source).encode()).hexdigest()[:32]}"
    with suppress(OSError):
        cached = path.read_bytes()
        if sha256(cached[32:]).digest() == cached[:32]:
            return cached[32:]
    binary = tool.compile_runtime(source)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(sha256(binary).digest() + binary)
    return binary


def _open_library(binary: bytes, mode: int) -> ctypes.CDLL:
    with NamedTemporaryFile(prefix="finfarm-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        try:
            return ctypes.CDLL(file.name, mode)
        except OSError as error:
            raise DeviceError(f"cannot load the code object: {error}") from None


def _is_float(arg: Argument) -> bool:
    return isinstance(arg, Setting) or (isinstance(arg, Scalar) and arg.ctype == "float")


def _word(arg: Argument, place: int) -> int:
    """What goes into an integer register for the argument stored at `place`."""
    if isinstance(arg, TensorMap):
        return place
    wide = isinstance(arg, Buffer) or (isinstance(arg, Scalar) and arg.ctype == "i64")
    return (c_uint64 if wide else c_uint32).from_address(place).value


def _padded(values: tuple[int, ...], length: int, filler: int) -> tuple[int, ...]:
    return values + (filler,) * (length - len(values))


def count() -> int:
    return 1


def create(index: int) -> CpuDevice:
    if index:
        raise RefusedError(f"there is no device cpu:{index}: use cpu")
    return CpuDevice()
