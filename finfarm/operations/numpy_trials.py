"""Trials for any operation, from its NumPy reference alone."""

from collections.abc import Mapping
from math import sqrt

import numpy as np

from finfarm.core import Role, Tensor
from finfarm.core.operation import P
from finfarm.core.registry import reference
from finfarm.core.tensor import FLOATS, Array
from finfarm.operations.buffers import DeviceBuffers
from finfarm.operations.trials import Trial, Trials

U = 2.0**-24  # fp32's unit roundoff
PROBES = 3


class NumpyTrials(Trials[P]):
    """The bound comes from how far the reference moves when its inputs move by a rounding error."""

    @property
    def footprint(self) -> int:
        return sum(t.nbytes + 12 * t.size * (t.role is not Role.IN) for t in self.problem.tensors)

    def make(self, buffers: DeviceBuffers) -> list[Trial]:
        random, tensors = np.random.default_rng(0), self.problem.tensors
        read = [t for t in tensors if t.role is not Role.OUT]
        inputs = {t.name: _sample(t, random) for t in read}
        expected = reference(self.problem, inputs)
        variances = self._variances(inputs, expected, random)
        checks = {
            t.name: buffers.comparison(
                t,
                buffers.upload(expected[t.name].astype(np.float64).transpose(t.order)),
                buffers.upload(variances[t.name].astype(np.float32).transpose(t.order)),
            )
            for t in tensors
            if t.role is not Role.IN
        }
        return [
            Trial("random values", {t.name: buffers.upload(t.pack(inputs[t.name])) for t in read}, checks)
        ]

    def _variances(
        self, inputs: Mapping[str, Array], expected: Mapping[str, Array], random: np.random.Generator
    ) -> dict[str, Array]:
        squares = {name: np.square(U * values) for name, values in expected.items()}
        for _ in range(PROBES):
            moved = {
                name: a.astype(np.float64) * (1 + U * random.uniform(-1, 1, a.shape))
                for name, a in inputs.items()
            }
            for name, values in reference(self.problem, moved).items():
                squares[name] += np.square(values - expected[name])
        longest = max(max(t.shape, default=1) for t in self.problem.tensors)
        return {name: (2 + sqrt(longest)) ** 2 * (each + np.median(each)) for name, each in squares.items()}


def _sample(tensor: Tensor, random: np.random.Generator) -> Array:
    values = (
        random.standard_normal(tensor.shape)
        if tensor.dtype in FLOATS
        else random.integers(-8, 8, tensor.shape)
    )
    return values.astype(tensor.dtype.numpy)
