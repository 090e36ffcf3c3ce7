"""Element types, and the description of a tensor that a problem reads or writes."""

from dataclasses import dataclass
from enum import Enum, StrEnum
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(StrEnum):
    """An element type, valued as MIOpen's keys spell it."""

    FP32 = "FP32"
    FP16 = "FP16"
    BF16 = "BF16"
    INT8 = "INT8"
    INT32 = "INT32"

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BF16:
            import ml_dtypes  # noqa: F401  (it teaches NumPy the name, and takes most of a second to load)
        return np.dtype(_TYPES[self][0])

    @property
    def ctype(self) -> str:
        """The type's name in a kernel."""
        return _TYPES[self][1]

    @cached_property
    def size(self) -> int:
        return _TYPES[self][2]


FLOATS = (DType.FP32, DType.FP16, DType.BF16)
_TYPES = {
    DType.FP32: ("float32", "float", 4),
    DType.FP16: ("float16", "half", 2),
    DType.BF16: ("bfloat16", "bfloat16", 2),
    DType.INT8: ("int8", "i8", 1),
    DType.INT32: ("int32", "int", 4),
}


class Role(Enum):
    IN = "in"
    OUT = "out"
    INOUT = "inout"


@dataclass(frozen=True)
class Tensor:
    """A dense tensor. `shape` is logical, (N, C, …), whatever the order in memory."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    role: Role
    channels_last: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def order(self) -> tuple[int, ...]:
        """The logical axes, from the outermost in memory to the innermost."""
        rank = len(self.shape)
        return (0, *range(2, rank), 1) if self.channels_last and rank > 2 else tuple(range(rank))

    @property
    def strides(self) -> tuple[int, ...]:
        """Elements between neighbours along each logical axis."""
        strides, stride = [0] * len(self.shape), 1
        for axis in reversed(self.order):
            strides[axis], stride = stride, stride * self.shape[axis]
        return tuple(strides)

    def pack(self, array: Array) -> Array:
        """A logical array in this tensor's type and memory order."""
        return np.ascontiguousarray(array.transpose(self.order), dtype=self.dtype.numpy)

    def unpack(self, memory: Array) -> Array:
        """The logical view of an array that is in this tensor's memory order."""
        return memory.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


def layout_name(dims: int, channels_last: bool) -> str:
    spatial = "DHW"[-dims:]
    return f"N{spatial}C" if channels_last else f"NC{spatial}"


def by(sizes: tuple[int, ...]) -> str:
    """Sizes as people write them, such as 56×56."""
    return "×".join(map(str, sizes))
