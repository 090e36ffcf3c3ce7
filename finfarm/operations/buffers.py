"""Memory and checking kernels on a device, for the time that one problem is being worked on."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from math import ceil

import numpy as np

from finfarm.backends.base import Device, Kernel
from finfarm.core import DType, Tensor
from finfarm.core.plan import Build, Launch, Scalar
from finfarm.core.tensor import Array
from finfarm.operations.epilogue import Activation

THREADS = 256
BUILD = Build("check/tensors.hip")
POISON = 0xFF  # NaN in every float type
DOUBLE = -1  # the type code of a float64 array
MAX_ARGUMENTS = 32

Check = Callable[[int, int, float], None]
"""Enqueues the comparison of one output, given a report's address, the output's, and the error gain."""


class Noise(IntEnum):
    """How random values are distributed."""

    UNIFORM = 0  # from -1 to 1
    NORMAL = 1  # roughly, with variance 1
    OUTLIERS = 2  # normal, with one in 64 values 64 times as large
    RECTIFIED = 3  # normal after a ReLU: half are zeros
    SIGNS = 4  # ±1
    RUNS = 5  # uniform, with runs of zeros and of equal values in memory


class FaultyReferenceError(Exception):
    """The device's reference and NumPy's differ, so nothing can be verified on this device."""


def code(dtype: DType) -> int:
    return list(DType).index(dtype)


def activation_code(activation: Activation | None) -> int:
    """For check/activations.h."""
    return [None, *Activation].index(activation)


class DeviceBuffers:
    """Owns what it allocates until `close`. `modules` has the loaded module of each kernel, by name."""

    def __init__(self, device: Device, modules: Mapping[str, int]) -> None:
        self.device = device
        self.threads = device.info.target.num_cu * device.info.target.threads_per_cu
        self._modules = modules
        self._sizes: dict[int, int] = {}  # of the buffers in use, by address
        self._released: dict[int, list[int]] = {}  # by size: a GPU takes milliseconds to allocate and free
        self._kernels: dict[tuple[str, int], Kernel] = {}
        self._words = (ctypes.c_int64 * MAX_ARGUMENTS)()
        self._floats = (ctypes.c_float * (2 * MAX_ARGUMENTS)).from_buffer(self._words)
        first = ctypes.addressof(self._words)
        self._arguments = (ctypes.c_void_p * MAX_ARGUMENTS)(*range(first, first + 8 * MAX_ARGUMENTS, 8))

    def launch(self, kernel: str, items: int, *args: int | float) -> None:
        """Every checking kernel loops over its items, and takes 64-bit integers, addresses and floats."""
        blocks = max(ceil(min(items, self.threads) / THREADS), 1)
        if (kernel, blocks) not in self._kernels:
            scalars = tuple(Scalar("float" if isinstance(arg, float) else "i64", 0) for arg in args)
            launch = Launch(Build(""), kernel, (blocks, 1, 1), THREADS, scalars)
            self._kernels[kernel, blocks] = self.device.kernel(self._modules[kernel], launch)
        for index, arg in enumerate(args):
            if isinstance(arg, float):
                self._floats[2 * index] = arg
            else:
                self._words[index] = arg
        self._kernels[kernel, blocks](ctypes.addressof(self._arguments), self.device.stream)

    def allocate(self, nbytes: int, byte: int | None = POISON) -> int:
        """A buffer full of `byte`, or of anything if that is None."""
        spare = self._released.get(nbytes)
        address = spare.pop() if spare else self.device.allocate(nbytes)
        self._sizes[address] = nbytes
        if byte is not None:
            self.set(address, byte, nbytes)
        return address

    def release(self, address: int) -> None:
        self._released.setdefault(self._sizes.pop(address), []).append(address)

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """Release whatever is allocated inside."""
        before = set(self._sizes)
        try:
            yield
        finally:
            for address in set(self._sizes) - before:
                self.release(address)

    def set(self, address: int, byte: int, nbytes: int) -> None:
        if nbytes:
            self.device.fill(address, byte, nbytes, self.device.stream)

    def upload(self, array: Array) -> int:
        address = self.allocate(array.nbytes, None)
        self.device.upload(address, array.tobytes())
        return address

    def random(
        self,
        tensor: Tensor,
        seed: int,
        spreads: Array,
        plane: int = 1,
        noise: Noise = Noise.UNIFORM,
        step: float = 0.0,
    ) -> int:
        """A random tensor, in multiples of `step` unless that is 0.

        `spreads` has a row (center, scale of the noise) for each feature. Features are `plane` elements apart.
        """
        address, table = self.allocate(tensor.nbytes, None), self.upload(spreads.astype(np.float32))
        recipe = (seed, table, len(spreads), plane, noise, float(step))
        self.launch("fill", tensor.size, address, code(tensor.dtype), tensor.size, *recipe)
        self.release(table)
        return address

    def plant(self, address: int, tensor: Tensor, index: Sequence[int], value: float) -> None:
        """Set one element, such as to NaN. The index is logical, and may count from the end.

        A negative NaN has every bit set, which careless rounding turns into a number.
        """
        axes = zip(index, tensor.shape, tensor.strides, strict=True)
        offset = sum(int(at) % size * stride for at, size, stride in axes) * tensor.dtype.size
        if np.isnan(value) and np.signbit(value):
            self.set(address + offset, POISON, tensor.dtype.size)
        else:
            self.device.upload(address + offset, np.array(value).astype(tensor.dtype.numpy).tobytes())

    def gather(self, address: int, type_code: int, tensor: Tensor, box: Sequence[slice] = ()) -> Array:
        """A part of a tensor, as float64 in its logical shape. Axes that `box` leaves out are whole."""
        box = [*box, *[slice(None)] * (len(tensor.shape) - len(box))]
        axes = zip(box, tensor.shape, tensor.strides, strict=True)
        offsets = sum(np.ix_(*(np.arange(*part.indices(size)) * stride for part, size, stride in axes)))
        indices = np.asarray(offsets, np.int64)
        slots = self.upload(indices)
        self.launch("gather", indices.size, address, type_code, slots, indices.size)
        values = np.frombuffer(self.device.download(slots, indices.nbytes))
        self.release(slots)
        return values.reshape(indices.shape)

    def comparison(
        self, tensor: Tensor, expected: int, variance: int, mixed: float = 0.0, *, nearest: bool = False
    ) -> Check:
        """Against float64 values, each with the float32 square of its slack; a negative one accepts any value.

        An algorithm with an error gain, such as Winograd, mixes neighbouring sums, so that an element with small
        terms gets the errors of those with large ones. `mixed` is the slack of the latter. `nearest` is for exact
        arithmetic, after which a 16-bit result must be the nearest that its type has.
        """

        def check(report: int, output: int, gain: float) -> None:
            bounds = (expected, variance, gain, gain * mixed if gain > 1 else 0.0, nearest)
            self.launch("compare", tensor.size, report, output, code(tensor.dtype), tensor.size, *bounds)

        return check

    def free_released(self) -> None:
        while self._released:
            for address in self._released.popitem()[1]:
                self.device.free(address)

    def close(self) -> None:
        for address in list(self._sizes):
            self.release(address)
        self.free_released()


def confirm(name: str, on_device: Array, in_numpy: Array) -> None:
    """Hold a sample of the device's reference against NumPy's."""
    largest = np.abs(in_numpy[np.isfinite(in_numpy)]).max(initial=0)
    if not np.allclose(on_device, in_numpy, rtol=1e-7, atol=1e-7 * (1 + largest), equal_nan=True):
        raise FaultyReferenceError(f"the device's float64 reference for {name} disagrees with NumPy")
