"""A group normalisation, forward or backward."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from finfarm.core.errors import RefusedError, check_positive
from finfarm.core.problem import Problem
from finfarm.core.tensor import FLOATS, DType, Role, Tensor, layout_name
from finfarm.operations.epilogue import NO_EPILOGUE, Epilogue

EPSILON = 1e-5  # the default of the run-time scalar


@dataclass(frozen=True)
class GroupNorm(Problem):
    """y = scale · (x − mean) · inv_std + bias, or its gradients, with a mean for each group of each image.

    With as many groups as channels it is instance norm. Forward writes saved_mean and saved_inv_std, of shape
    (n, groups), and backward reads them. Without `affine` there is no scale, bias, dscale or dbias. Scale, bias
    and statistics are fp32 whatever `dtype` is. In backward, `epilogue` is the forward pass's: the activation's
    input is computed again from x, scale, bias and the residual.
    """

    dtype: DType
    n: int
    c: int
    image: tuple[int, ...]
    groups: int
    backward: bool = False
    affine: bool = True
    channels_last: bool = False
    epilogue: Epilogue = NO_EPILOGUE

    def __post_init__(self) -> None:
        if self.dims not in (2, 3):
            raise RefusedError("a group norm has 2 or 3 spatial dimensions")
        check_positive({"batch size": [self.n], "channel count": [self.c], "input size": self.image})
        check_positive({"group count": [self.groups]})
        if self.c % self.groups:
            raise RefusedError(f"the {self.groups} groups don't divide the {self.c} channels")
        if self.dtype not in FLOATS:
            raise RefusedError(f"group norm in {self.dtype.lower()} is unsupported")
        if self.epilogue.scale or self.epilogue.bias:
            raise RefusedError("a norm has a scale and a bias of its own, so its epilogue takes neither")

    @property
    def dims(self) -> int:
        return len(self.image)

    @cached_property
    def x(self) -> Tensor:
        return Tensor("x", self.dtype, (self.n, self.c, *self.image), Role.IN, self.channels_last)

    @property
    def pixels(self) -> int:
        return prod(self.image)

    @property
    def group_size(self) -> int:
        """The channels in a group."""
        return self.c // self.groups

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        def data(role: Role, name: str) -> Tensor:
            return Tensor(name, self.dtype, self.x.shape, role, self.channels_last)

        def parameters(role: Role, *names: str) -> list[Tensor]:
            return [Tensor(name, DType.FP32, (self.c,), role) for name in names] * self.affine

        def statistics(role: Role) -> list[Tensor]:
            shape = (self.n, self.groups)
            return [Tensor(name, DType.FP32, shape, role) for name in ("saved_mean", "saved_inv_std")]

        residual = [data(Role.IN, "residual")] * self.epilogue.add
        if not self.backward:
            inputs = parameters(Role.IN, "scale", "bias")
            return (self.x, *inputs, data(Role.OUT, "y"), *statistics(Role.OUT), *residual)
        return (
            self.x,
            data(Role.IN, "dy"),
            *parameters(Role.IN, "scale"),
            *statistics(Role.IN),
            data(Role.OUT, "dx"),
            *parameters(Role.OUT, "dscale", "dbias"),
            *[*parameters(Role.IN, "bias"), *residual] * bool(self.epilogue.activation),
            *[data(Role.OUT, "dresidual")] * self.epilogue.add,
        )

    @property
    def flops(self) -> int:
        return self.x.size * (8 if self.backward else 5)

    @property
    def scalars(self) -> dict[str, float]:
        return {"epsilon": EPSILON} | self.epilogue.scalars

    @property
    def additions(self) -> frozenset[str]:
        return frozenset(["epilogue"] * bool(self.epilogue))

    @cached_property
    def key(self) -> str:
        """MIOpen keeps no database rows for group norm, so the key is finfarm's own, shaped like batch norm's."""
        depth, height, width = (1, *self.image)[-3:]
        parts = [
            *(self.dims, self.n, self.c, height, width, depth, self.groups),
            *(layout_name(self.dims, self.channels_last), "Bwd" if self.backward else "Fwd"),
            *(self.dtype, int(self.affine)),
        ]
        return "groupnorm-" + "x".join(map(str, parts)) + self.epilogue.key_suffix
