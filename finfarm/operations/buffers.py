"""Memory and checking kernels on a device, for the time that one problem is being worked on."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil

import numpy as np

from finfarm.backends.base import Device
from finfarm.core import DType, Tensor
from finfarm.core.plan import Build, Launch, Scalar
from finfarm.core.tensor import Array
from finfarm.runtime.program import Arguments

THREADS = 256
BUILD = Build("check/tensors.hip")
GUARD = 16384  # bytes before and after every buffer
POISON = 0xFF  # NaN in every float type
DOUBLE = -1  # the type code of a float64 array

Check = Callable[[int, int, float], None]
"""Enqueues the comparison of one output, given a report's address, the output's, and the error gain."""


class FaultyReferenceError(Exception):
    """The device's reference and NumPy's differ, so nothing can be verified on this device."""


def code(dtype: DType) -> int:
    return list(DType).index(dtype)


class DeviceBuffers:
    """Owns what it allocates until `close`. `modules` has the loaded module of each kernel, by name."""

    def __init__(self, device: Device, modules: Mapping[str, int]) -> None:
        self.device = device
        self.threads = device.info.target.num_cu * device.info.target.threads_per_cu
        self._modules = modules
        self._owned: list[int] = []

    def launch(self, kernel: str, items: int, *args: int | float) -> None:
        """Every checking kernel loops over its items, and takes 64-bit integers, addresses and floats."""
        scalars = tuple(Scalar("float" if isinstance(arg, float) else "i64", arg) for arg in args)
        blocks = ceil(min(items, self.threads) / THREADS)
        launch = Launch(Build(""), kernel, (blocks, 1, 1), THREADS, scalars)
        arguments = Arguments(self.device)
        self.device.kernel(self._modules[kernel], launch)(arguments.pack(scalars), self.device.stream)

    def allocate(self, nbytes: int, byte: int = POISON) -> int:
        """A buffer full of `byte`, between two guard zones."""
        start = self.device.allocate(nbytes + 2 * GUARD)
        self._owned.append(start)
        self.set(start, POISON, nbytes + 2 * GUARD)
        if byte != POISON:
            self.set(start + GUARD, byte, nbytes)
        return start + GUARD

    def release(self, address: int) -> None:
        self._owned.remove(address - GUARD)
        self.device.free(address - GUARD)

    def set(self, address: int, byte: int, nbytes: int) -> None:
        if nbytes:
            self.device.fill(address, byte, nbytes, self.device.stream)

    def upload(self, array: Array) -> int:
        address = self.allocate(array.nbytes)
        self.device.upload(address, array.tobytes())
        return address

    def random(self, tensor: Tensor, seed: int, spreads: Array, plane: int = 1) -> int:
        """A tensor of uniform noise. `spreads` has a row (center, own noise, common noise) for each feature."""
        address, table = self.allocate(tensor.nbytes), self.upload(spreads.astype(np.float32))
        self.launch(
            "fill", tensor.size, address, code(tensor.dtype), tensor.size, seed, table, len(spreads), plane
        )
        return address

    def gather(self, address: int, type_code: int, tensor: Tensor, box: Sequence[slice]) -> Array:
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

    def comparison(self, tensor: Tensor, expected: int, variance: int) -> Check:
        def check(report: int, output: int, gain: float) -> None:
            self.launch(
                "compare",
                tensor.size,
                report,
                output,
                code(tensor.dtype),
                tensor.size,
                expected,
                variance,
                gain,
            )

        return check

    def close(self) -> None:
        while self._owned:
            self.device.free(self._owned.pop())


def confirm(name: str, on_device: Array, in_numpy: Array) -> None:
    """Hold a sample of the device's reference against NumPy's."""
    if not np.allclose(on_device, in_numpy, rtol=1e-7, atol=1e-7 * (1 + np.abs(in_numpy).max())):
        raise FaultyReferenceError(f"the device's float64 reference for {name} disagrees with NumPy")
