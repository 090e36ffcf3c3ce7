"""A convolution in one direction."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from math import prod

from finfarm.core.errors import RefusedError, check_positive
from finfarm.core.problem import Problem
from finfarm.core.tensor import DType, Role, Tensor, layout_name
from finfarm.operations.epilogue import NO_EPILOGUE, Epilogue


class Direction(StrEnum):
    FORWARD = "F"
    BACKWARD_DATA = "B"
    BACKWARD_WEIGHTS = "W"


def output_size(size: int, taps: int, pad: int, stride: int, dilation: int) -> int:
    """The usual output length along one axis, with equal padding at both ends."""
    return (size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1


@dataclass(frozen=True)
class Conv(Problem):
    """y[n, k, o] = Σ x[n, c, o·stride − pad + f·dilation] · w[k, c, f], with zeros outside x.

    Sizes are always those of the forward view; `c` and `k` count all groups together. Spatial tuples are
    (h, w) or (d, h, w). `pad` is the padding in front. `out` is free, which sets the padding behind, so a
    kernel must never derive it from the other sizes. `tf32` allows fp32 operands to be rounded to TF32.
    """

    direction: Direction
    dtype: DType
    n: int
    c: int
    k: int
    image: tuple[int, ...]
    filter: tuple[int, ...]
    out: tuple[int, ...]
    pad: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    x_last: bool = False
    w_last: bool = False
    y_last: bool = False
    epilogue: Epilogue = NO_EPILOGUE
    tf32: bool = False

    def __post_init__(self) -> None:
        axes = (self.image, self.filter, self.out, self.pad, self.stride, self.dilation)
        if self.dims not in (2, 3) or any(len(values) != self.dims for values in axes):
            raise RefusedError("a convolution has 2 or 3 spatial dimensions")
        check_positive(
            {"batch size": [self.n], "channel count": [self.c, self.k], "group count": [self.groups]}
        )
        check_positive({"input size": self.image, "filter size": self.filter})
        check_positive({"stride": self.stride, "dilation": self.dilation})
        if min(self.pad) < 0:
            raise RefusedError(f"the padding must not be negative, not {min(self.pad)}")
        if min(self.out) < 1:
            raise RefusedError(f"the output is empty ({_by(self.out)})")
        if self.c % self.groups or self.k % self.groups:
            raise RefusedError(f"{self.groups} groups don't divide the channels ({self.c} in, {self.k} out)")
        if self.dtype is DType.INT32:
            raise RefusedError("int32 inputs are unsupported")
        if self.dtype is DType.INT8 and self.direction is not Direction.FORWARD:
            raise RefusedError("int8 convolution is forward only")
        if self.epilogue and (self.direction is not Direction.FORWARD or self.dtype is DType.INT8):
            raise RefusedError("an epilogue follows only a forward convolution in floating point")
        if self.tf32 and self.dtype is not DType.FP32:
            raise RefusedError(f"TF32 is for fp32 convolutions, not {self.dtype.lower()}")

    @property
    def dims(self) -> int:
        return len(self.image)

    @property
    def channels_last(self) -> bool:
        return self.x_last and self.w_last and self.y_last

    @property
    def channels_first(self) -> bool:
        return not (self.x_last or self.w_last or self.y_last)

    @cached_property
    def x(self) -> Tensor:
        """The image side: x, or dx in the backward-data pass."""
        written = self.direction is Direction.BACKWARD_DATA
        name, role = ("dx", Role.OUT) if written else ("x", Role.IN)
        return Tensor(name, self.dtype, (self.n, self.c, *self.image), role, self.x_last)

    @cached_property
    def w(self) -> Tensor:
        """The filters: w, or dw in the backward-weights pass."""
        written = self.direction is Direction.BACKWARD_WEIGHTS
        name, role = ("dw", Role.OUT) if written else ("w", Role.IN)
        return Tensor(name, self.dtype, (self.k, self.c // self.groups, *self.filter), role, self.w_last)

    @cached_property
    def y(self) -> Tensor:
        """The output side: y, or dy in the backward passes."""
        name, role = ("y", Role.OUT) if self.direction is Direction.FORWARD else ("dy", Role.IN)
        dtype = DType.INT32 if self.dtype is DType.INT8 else self.dtype
        return Tensor(name, dtype, (self.n, self.k, *self.out), role, self.y_last)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.x, self.w, self.y, *self._epilogue_inputs)

    @property
    def _epilogue_inputs(self) -> list[Tensor]:
        scale = Tensor("scale", DType.FP32, (self.k,), Role.IN)
        bias = Tensor("bias", self.dtype, (self.k,), Role.IN)
        residual = Tensor("residual", self.dtype, self.y.shape, Role.IN, self.y_last)
        return [bias] * self.epilogue.bias + [residual] * self.epilogue.add + [scale] * self.epilogue.scale

    @property
    def scalars(self) -> dict[str, float]:
        return self.epilogue.scalars

    @property
    def additions(self) -> frozenset[str]:
        return frozenset(["epilogue"] * bool(self.epilogue) + ["tf32"] * self.tf32)

    @property
    def flops(self) -> int:
        return 2 * self.n * prod(self.out) * self.w.size

    @cached_property
    def traffic(self) -> int:
        """The fewest bytes that must move. Pixels that a stride skips need not be read."""
        read = prod(min(i, o * f) for i, o, f in zip(self.image, self.out, self.filter, strict=True))
        pixels = prod(self.image) if self.direction is Direction.BACKWARD_DATA else read
        return self.n * self.c * pixels * self.dtype.size + sum(tensor.nbytes for tensor in self.tensors[1:])

    @cached_property
    def key(self) -> str:
        """MIOpen's find-db key."""
        sides = [(self.c, self.image, self.x_last), (self.k, self.out, self.y_last)]
        if self.direction is not Direction.FORWARD:
            sides.reverse()
        (c1, size1, last1), (c2, size2, last2) = sides
        lasts = [False] if self.channels_first else [last1, self.w_last, last2]
        parts = [
            *(c1, *size1, _by(self.filter), c2, *size2, self.n),
            *(_by(self.pad), _by(self.stride), _by(self.dilation), 0),
            *(layout_name(self.dims, last) for last in lasts),
            "INT8INT8INT32" if self.dtype is DType.INT8 else self.dtype,
            self.direction,
        ]
        groups = f"_g{self.groups}" if self.groups > 1 else ""
        return "-".join(map(str, parts)) + groups + "_cxTF32" * self.tf32 + self.epilogue.key_suffix


def _by(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))
