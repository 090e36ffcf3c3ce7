"""The trials of a user's own kernel."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import ceil, gcd, lcm

import numpy as np

from finfarm.core import RefusedError, Role
from finfarm.operations.custom.operation import CustomKernel, values
from finfarm.operations.numpy_bounds import Arrays, Case, solve
from finfarm.operations.numpy_trials import OUT_OF_DOMAIN, NumpyTrials

SMALL = 1024
TILES = 4096 * 3 * 5  # a kernel may assume that a size is a multiple of any divisor of this that it has


class CustomTrials(NumpyTrials[CustomKernel]):
    def given(self, random: np.random.Generator) -> Arrays:
        given = self.problem.sample(random)
        if unknown := given.keys() - {t.name for t in self.problem.tensors if t.role is not Role.OUT}:
            raise RefusedError(f"`sample` gives {min(unknown)}, which is not an input")
        return given

    def smaller(self) -> Iterator[CustomKernel]:
        """With its long axes cut short, but divisible by all that the kernel might count on."""
        problem = self.problem
        sizes = {name: value for name, value in values(problem).items() if type(value) is int and value > 0}
        axes = {size for t in problem.tensors for size in t.shape}
        shorter = {}
        for name, size in sizes.items():
            step = gcd(size, lcm(TILES, *(other for other in sizes.values() if other < SMALL)))
            if size in axes and (short := step * ceil(SMALL / step)) <= size / 8:
                shorter[name] = short
        if shorter:
            with suppress(*OUT_OF_DOMAIN):
                small = replace(problem, **shorter)  # type: ignore[type-var]
                zeros = {t.name: np.zeros(t.shape) for t in small.tensors if t.role is not Role.OUT}
                solve(small, Case(zeros, small.scalars))
                yield small
