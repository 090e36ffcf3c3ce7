"""Batch normalisation, as the shared code sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import log2
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar

from finfarm.core.operation import FinTerms, Operation, Shape
from finfarm.core.registry import register
from finfarm.core.request import Request
from finfarm.core.tensor import Array, by, layout_name
from finfarm.operations.batchnorm import driver, fin, keys
from finfarm.operations.batchnorm.fields import COMMANDS
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.batchnorm.reference import reference
from finfarm.operations.batchnorm.sweep import random_batchnorm
from finfarm.operations.norm.edges import edges

if TYPE_CHECKING:
    from finfarm.operations.trials import Trials


class BatchNormOperation(Operation[BatchNorm]):
    name, kind = "batch_norm", BatchNorm
    commands = tuple(COMMANDS)
    unsupported: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("bnormfp16fp32", "bnormbfp16fp32"), "batch norm with a 16-bit scale and bias"
    )
    key_pattern = keys.PATTERN
    in_driver = in_fin = True

    def parse(self, words: Sequence[str], call: str = "") -> list[Request]:
        return driver.parse(words, logged=bool(call))

    def command(self, problem: BatchNorm) -> str:
        return driver.command(problem)

    def parse_key(self, key: str) -> BatchNorm:
        return keys.parse_key(key)

    def describe(self, p: BatchNorm) -> str:
        parts = [
            " + ".join(["batch norm" if p.spatial else "per-activation batch norm", *p.epilogue.steps]),
            f"{p.c} channels",
            by(p.image),
            f"batch {p.n}",
            p.dtype.lower(),
            *[layout_name(p.dims, True)] * p.channels_last,
            p.phase.name.lower(),
        ]
        return ", ".join(parts)

    def reference(
        self, problem: BatchNorm, inputs: Mapping[str, Array], scalars: Mapping[str, float]
    ) -> dict[str, Array]:
        return reference(problem, inputs, **scalars)

    def trials(self, problem: BatchNorm) -> "Trials[BatchNorm]":
        from finfarm.operations.batchnorm.trials import BatchNormTrials

        return BatchNormTrials(problem)

    def random_problem(self, random: Random, scale: int) -> BatchNorm:
        return random_batchnorm(random, scale)

    def resized(self, problem: BatchNorm, batch: int, image: tuple[int, ...]) -> BatchNorm:
        return replace(problem, n=batch, image=image)

    def edge_sizes(self, problem: BatchNorm) -> list[BatchNorm]:
        return [self.resized(problem, *edge) for edge in edges(problem.dims)]

    def family(self, problem: BatchNorm) -> str:
        return f"bnorm-{problem.phase}-{problem.dtype.size}-{'first' if problem.plane > 1 else 'last'}"

    def shape(self, problem: BatchNorm) -> Shape:
        return Shape(log2(problem.n), log2(problem.features), 0, log2(problem.count // problem.n))

    def why_no_baseline(self, problem: BatchNorm) -> str | None:
        if not problem.spatial:
            return "PyTorch has no per-activation batch norm"
        recomputes = problem.phase is Phase.BACKWARD and not problem.saved
        return "PyTorch's backward pass needs saved statistics" if recomputes else None

    def vendor(self, problem: BatchNorm, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        from finfarm.operations.batchnorm.vendor import compute

        return compute(problem, tensors)

    def algorithm(self, problem: BatchNorm, method: str) -> str:
        return fin.algorithm(problem)

    def parse_fin(self, command: str, config: Mapping[str, Any], direction: int | None) -> Request:
        return fin.parse(config, COMMANDS[command], direction)

    def fin_terms(self, problem: BatchNorm) -> FinTerms:
        return fin.terms(problem)


register(BatchNormOperation())
