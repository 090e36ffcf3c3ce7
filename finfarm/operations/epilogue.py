"""The steps that may follow a convolution or a norm in the same kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from finfarm.core.errors import RefusedError, shown
from finfarm.core.tensor import Array

NEGATIVE_SLOPE = 0.01  # the default of leaky_relu's run-time scalar, as in PyTorch


class Activation(StrEnum):
    RELU = "relu"
    RELU6 = "relu6"
    LEAKY_RELU = "leaky_relu"
    SILU = "silu"
    GELU = "gelu"  # the exact form, with erf
    HARDSWISH = "hardswish"


KEY_SUFFIX = f"(?:_scale)?(?:_bias)?(?:_add)?(?:_(?:{'|'.join(Activation)}))?"
"""The pattern of `Epilogue.key_suffix`."""


@dataclass(frozen=True)
class Epilogue:
    """activation(value · scale + bias + residual), in fp32, before the result is rounded. An empty one is false."""

    bias: bool = False
    add: bool = False
    activation: Activation | None = None
    scale: bool = False

    @staticmethod
    def parse(text: str) -> "Epilogue":
        """From a list such as bias,add,relu."""
        steps = [step.strip() for step in text.lower().split(",") if step.strip()]
        activation = next((each for each in Activation if each in steps), None)
        epilogue = Epilogue("bias" in steps, "add" in steps, activation, "scale" in steps)
        if steps != epilogue.steps:
            raise RefusedError(
                f"the epilogue {shown(text)} must list, in this order, any of scale, bias, add, and one of "
                + ", ".join(Activation)
            )
        return epilogue

    @staticmethod
    def parse_key_suffix(suffix: str) -> "Epilogue":
        return Epilogue.parse(suffix.replace("_", ",").replace("leaky,", "leaky_"))

    @property
    def steps(self) -> list[str]:
        linear = ["scale"] * self.scale + ["bias"] * self.bias + ["add"] * self.add
        return linear + ([self.activation.value] if self.activation else [])

    @property
    def key_suffix(self) -> str:
        return "".join(f"_{step}" for step in self.steps)

    @property
    def flags(self) -> dict[str, str]:
        return {"--epilogue": ",".join(self.steps)} if self else {}

    @property
    def scalars(self) -> dict[str, float]:
        return {"negative_slope": NEGATIVE_SLOPE} if self.activation is Activation.LEAKY_RELU else {}

    @property
    def macros(self) -> dict[str, int]:
        """For a build: such as EPILOGUE_BIAS and ACTIVATION_RELU. Those that would be 0 are left out."""
        return {
            f"{'ACTIVATION' if step == self.activation else 'EPILOGUE'}_{step.upper()}": 1
            for step in self.steps
        }

    def __bool__(self) -> bool:
        return bool(self.steps)

    def activate(self, z: Array, negative_slope: float = NEGATIVE_SLOPE) -> Array:
        return _FUNCTIONS[self.activation][0](z, negative_slope)

    def derivative(self, z: Array, negative_slope: float = NEGATIVE_SLOPE) -> Array:
        """Of the activation. At a kink it is PyTorch's."""
        return _FUNCTIONS[self.activation][1](z, negative_slope)


def _sigmoid(z: Array) -> Any:
    return np.exp(-np.logaddexp(0, -z))


def _normal_cdf(z: Array) -> Any:
    return np.vectorize(math.erfc, [float])(-z / math.sqrt(2)) / 2


_Function = Callable[[Array, float], Array]
_FUNCTIONS: dict[Activation | None, tuple[_Function, _Function]] = {  # each with its derivative
    None: (lambda z, _: z, lambda z, _: np.ones_like(z)),
    Activation.RELU: (lambda z, _: z.clip(0, None), lambda z, _: np.where(z <= 0, 0.0, 1.0)),
    Activation.RELU6: (lambda z, _: z.clip(0, 6), lambda z, _: np.where((z <= 0) | (z >= 6), 0.0, 1.0)),
    Activation.LEAKY_RELU: (
        lambda z, slope: np.where(z > 0, z, slope * z),
        lambda z, slope: np.where(z > 0, 1.0, slope),
    ),
    Activation.SILU: (lambda z, _: z * _sigmoid(z), lambda z, _: _sigmoid(z) * (1 + z * _sigmoid(-z))),
    Activation.GELU: (
        lambda z, _: z * _normal_cdf(z),
        lambda z, _: _normal_cdf(z) + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi),
    ),
    Activation.HARDSWISH: (
        lambda z, _: z * (z + 3).clip(0, 6) / 6,
        lambda z, _: np.where(z <= -3, 0.0, np.where(z < 3, z / 3 + 0.5, 1.0)),
    ),
}
NO_EPILOGUE = Epilogue()
