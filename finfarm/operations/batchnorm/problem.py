"""A batch normalisation in one phase."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from math import prod

from finfarm.core.errors import RefusedError, check_positive
from finfarm.core.problem import Problem
from finfarm.core.tensor import FLOATS, DType, Role, Tensor, layout_name
from finfarm.operations.epilogue import NO_EPILOGUE, Epilogue

SCALARS = {"epsilon": 1e-5, "momentum": 0.1}
"""The run-time scalars and their defaults."""


class Phase(StrEnum):
    TRAINING = "Trn"
    INFERENCE = "Inf"
    BACKWARD = "Bwd"


@dataclass(frozen=True)
class BatchNorm(Problem):
    """y = scale · (x − mean) · inv_std + bias, or its gradients.

    `spatial` takes statistics per channel; otherwise they are per activation, over the batch alone.
    `saved`: training writes saved_mean and saved_inv_std, and backward reads them instead of recomputing.
    `running`: training updates running_mean and running_var. Inference always reads those, and has neither
    flag set. Scale, bias and statistics are fp32 whatever `dtype` is. In backward, `epilogue` is the forward
    pass's: the activation's input is computed again from x, scale, bias and the residual.
    """

    phase: Phase
    dtype: DType
    n: int
    c: int
    image: tuple[int, ...]
    spatial: bool = True
    channels_last: bool = False
    saved: bool = False
    running: bool = False
    epilogue: Epilogue = NO_EPILOGUE

    def __post_init__(self) -> None:
        if self.dims not in (2, 3):
            raise RefusedError("a batch norm has 2 or 3 spatial dimensions")
        check_positive({"batch size": [self.n], "channel count": [self.c], "input size": self.image})
        if self.dtype not in FLOATS:
            raise RefusedError(f"batch norm in {self.dtype.lower()} is unsupported")
        if self.running and self.phase is not Phase.TRAINING:
            raise RefusedError("only training updates running statistics")
        if self.saved and self.phase is Phase.INFERENCE:
            raise RefusedError("inference has no saved statistics")
        if self.epilogue.scale or self.epilogue.bias:
            raise RefusedError("a norm has a scale and a bias of its own, so its epilogue takes neither")

    @property
    def dims(self) -> int:
        return len(self.image)

    @cached_property
    def x(self) -> Tensor:
        return Tensor("x", self.dtype, (self.n, self.c, *self.image), Role.IN, self.channels_last)

    @cached_property
    def features(self) -> int:
        """How many means there are."""
        return self.c if self.spatial else self.c * prod(self.image)

    @cached_property
    def count(self) -> int:
        """How many values go into one mean."""
        return self.x.size // self.features

    @cached_property
    def plane(self) -> int:
        """How many neighbours in memory share a feature: x is [rows][features][plane] in every layout."""
        return prod(self.image) if self.spatial and not self.channels_last else 1

    @cached_property
    def rows(self) -> int:
        return self.count // self.plane

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """Per-feature tensors have the shape (C,), or (1, C, …) in x's layout when per activation."""

        def data(role: Role, name: str) -> Tensor:
            return Tensor(name, self.dtype, self.x.shape, role, self.channels_last)

        def features(role: Role, *names: str) -> list[Tensor]:
            shape = (self.c,) if self.spatial else (1, self.c, *self.image)
            return [Tensor(name, DType.FP32, shape, role, self.channels_last) for name in names]

        saved = ("saved_mean", "saved_inv_std") if self.saved else ()
        running = ("running_mean", "running_var")
        add, activation = self.epilogue.add, bool(self.epilogue.activation)
        residual = [data(Role.IN, "residual")] * add
        match self.phase:
            case Phase.TRAINING:
                return (
                    self.x,
                    *features(Role.IN, "scale", "bias"),
                    data(Role.OUT, "y"),
                    *features(Role.OUT, *saved),
                    *features(Role.INOUT, *(running if self.running else ())),
                    *residual,
                )
            case Phase.INFERENCE:
                return (self.x, *features(Role.IN, "scale", "bias", *running), data(Role.OUT, "y"), *residual)
            case Phase.BACKWARD:
                return (
                    self.x,
                    data(Role.IN, "dy"),
                    *features(Role.IN, "scale", *saved),
                    data(Role.OUT, "dx"),
                    *features(Role.OUT, "dscale", "dbias"),
                    *[*features(Role.IN, "bias"), *residual] * activation,
                    *[data(Role.OUT, "dresidual")] * add,
                )

    @property
    def flops(self) -> int:
        return self.x.size * {Phase.TRAINING: 5, Phase.INFERENCE: 2, Phase.BACKWARD: 8}[self.phase]

    @property
    def scalars(self) -> dict[str, float]:
        return SCALARS | self.epilogue.scalars

    @property
    def additions(self) -> frozenset[str]:
        return frozenset(["epilogue"] * bool(self.epilogue))

    @cached_property
    def key(self) -> str:
        """MIOpen's perf-db key for a batch norm."""
        depth, height, width = (1, *self.image)[-3:]
        parts = [
            *(self.dims, self.n, self.c, height, width, depth),
            int(self.saved and self.phase is Phase.TRAINING),
            int(self.running),
            int(self.saved and self.phase is Phase.BACKWARD),
            *(layout_name(self.dims, self.channels_last), self.phase, self.dtype, int(self.spatial)),
        ]
        return "x".join(map(str, parts)) + self.epilogue.key_suffix
