"""The array libraries whose memory a kernel can use in place: PyTorch and CuPy, imported on first use.

DLPack carries any other library's array into one of them. It says nothing of a caller's current stream or
allocator, and costs microseconds an array, so each library's own arrays are read directly.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, Self

from finfarm.core import DType, RefusedError, Tensor

_GPUS = {2: "nvidia", 10: "amd", 13: "nvidia"}  # DLPack's kDLCUDA, kDLROCM and kDLCUDAManaged
_HOST = (1, 3, 11)  # kDLCPU, and the pinned memory of each make
_TORCH_TYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16", "INT8": "int8", "INT32": "int32"}
_CAPTURED: list[object] = []  # scratch memory that a graph may use for as long as the process lives

Signature = tuple[tuple[int, ...], Any, tuple[int, ...], Any]
"""An array's shape, type, strides and device, as its library spells them."""


class Library(ABC):
    """One library on one device. What a launch calls are plain attributes, which is quicker."""

    array: type
    address: Callable[[Any], int]
    stream: Callable[[], int]
    current: Callable[[], int]  # the index of the thread's device
    from_dlpack: Callable[[Any], Any]

    def __init__(self, device: str) -> None:
        self.index = int(device.partition(":")[2] or 0)

    @classmethod
    @cache
    def on(cls, device: str) -> Self:
        return cls(device)

    @abstractmethod
    def signature(self, array: Any) -> Signature: ...

    @abstractmethod
    def expected(self, tensor: Tensor) -> Signature: ...

    @abstractmethod
    def maker(self, tensor: Tensor) -> Callable[[], Any]:
        """A function that allocates such a tensor on the current device and stream."""

    @abstractmethod
    def selected(self) -> AbstractContextManager[object]:
        """Makes this the thread's device for a while."""

    def matcher(self, tensor: Tensor) -> Callable[[Any], bool]:
        """A function that says whether something is this library's array, and just such a tensor."""
        kind, signature, expected = self.array, self.signature, self.expected(tensor)
        return lambda array: isinstance(array, kind) and signature(array) == expected

    def scratch_maker(self, tensor: Tensor) -> Callable[[], Any]:
        """As `maker`, for memory that is dropped after the launch, though a captured graph goes on using it."""
        return self.maker(tensor)


class Torch(Library):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._torch = torch = import_module("torch")
        self.array, self.address, self.from_dlpack = torch.Tensor, torch.Tensor.data_ptr, torch.from_dlpack
        internals = import_module("finfarm.runtime.internals")
        if device.startswith("cpu"):
            self.place = torch.device("cpu")
            self.stream = self.current = lambda: 0
        else:
            torch.cuda.init()
            self.place = torch.device("cuda", self.index)
            self.stream, self.current = internals.stream_getter(self.index), internals.device_getter()
        self._empty = internals.allocator(self.place)

    def signature(self, array: Any) -> Signature:
        return array.shape, array.dtype, array.stride(), array.device

    def expected(self, tensor: Tensor) -> Signature:
        return tensor.shape, torch_type(tensor.dtype), tensor.strides, self.place

    def matcher(self, tensor: Tensor) -> Callable[[Any], bool]:
        """A tensor knows whether it is contiguous, which is quicker to ask than its strides."""
        kind, (shape, dtype, strides, device) = self._torch.Tensor, self.expected(tensor)
        contiguous = list(tensor.order) == sorted(tensor.order)
        return lambda array: (
            isinstance(array, kind)
            and array.dtype is dtype
            and array.shape == shape
            and array.device == device
            and (array.is_contiguous() if contiguous else array.stride() == strides)
        )

    def maker(self, tensor: Tensor) -> Callable[[], Any]:
        return partial(self._empty, tensor.shape, tensor.strides, torch_type(tensor.dtype))

    def selected(self) -> AbstractContextManager[object]:
        return nullcontext() if self.place.type == "cpu" else self._torch.cuda.device(self.index)


class CuPy(Library):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._cupy = cupy = import_module("cupy")
        self.array, self.address, self.from_dlpack = cupy.ndarray, attrgetter("data.ptr"), cupy.from_dlpack
        self.stream = lambda: cupy.cuda.get_current_stream(self.index).ptr
        self.current = cupy.cuda.runtime.getDevice

    def signature(self, array: Any) -> Signature:
        return array.shape, array.dtype, array.strides, array.data.device_id

    def expected(self, tensor: Tensor) -> Signature:
        strides = tuple(stride * tensor.dtype.size for stride in tensor.strides)
        return tensor.shape, tensor.dtype.numpy, strides, self.index

    def maker(self, tensor: Tensor) -> Callable[[], Any]:
        shape, dtype, strides, _ = self.expected(tensor)
        array, allocate, nbytes = self.array, self._cupy.cuda.alloc, tensor.nbytes
        return lambda: array(shape, dtype, allocate(nbytes), strides)

    def selected(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = self._cupy.cuda.Device(self.index)
        return scope

    def scratch_maker(self, tensor: Tensor) -> Callable[[], Any]:
        """CuPy's pool knows nothing of graphs, and would hand out what one of them still writes."""
        make = self.maker(tensor)

        def scratch() -> Any:
            array = make()
            if self._cupy.cuda.get_current_stream().is_capturing():
                _CAPTURED.append(array)
            return array

        return scratch


@cache
def torch_type(dtype: DType) -> Any:
    return getattr(import_module("torch"), _TORCH_TYPES[dtype])


def place(array: object) -> str:
    """The name of the device that holds an array. Whatever has no DLPack is on "cpu"."""
    kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (_HOST[0], 0)
    if kind not in _GPUS and kind not in _HOST:
        raise RefusedError(f"an array is on a device that finfarm cannot use (DLPack type {int(kind)})")
    return f"{_GPUS[kind]}:{index}" if kind in _GPUS else "cpu"


def library_of(array: object) -> Library | None:
    """The library to work in: the array's own, or else one that is installed. None for other host arrays."""
    kinds: dict[str, type[Torch | CuPy]] = {"torch": Torch, "cupy": CuPy}
    homes, device = {cls.__module__.partition(".")[0] for cls in type(array).__mro__}, place(array)
    usable = [name for name in kinds if name in homes]
    if not usable and device != "cpu" and not (usable := [name for name in kinds if find_spec(name)]):
        raise RefusedError("GPU arrays need PyTorch or CuPy to be installed, to hold the outputs")
    return kinds[usable[0]].on(device) if usable else None


@contextmanager
def gpu_of(arrays: Iterable[object]) -> Iterator[str | None]:
    """The first GPU that holds any of these, if one does. The caller's current device is put back after."""
    array = next((array for array in arrays if place(array) != "cpu"), None)
    library = library_of(array)
    with library.selected() if library else nullcontext():
        yield place(array) if library else None
