"""Group normalisation, as the shared code sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import log2
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar

from finfarm.core.operation import Operation, Shape
from finfarm.core.registry import register
from finfarm.core.request import Request
from finfarm.core.tensor import Array, by, layout_name
from finfarm.operations.groupnorm import driver, keys
from finfarm.operations.groupnorm.problem import GroupNorm
from finfarm.operations.groupnorm.reference import reference
from finfarm.operations.groupnorm.sweep import random_groupnorm
from finfarm.operations.norm.edges import edges

if TYPE_CHECKING:
    from finfarm.operations.trials import Trials


class GroupNormOperation(Operation[GroupNorm]):
    name, kind = "group_norm", GroupNorm
    commands = tuple(driver.COMMANDS)
    unsupported: ClassVar[Mapping[str, str]] = {"groupnormfp64": "group norm in fp64"}
    key_pattern = keys.PATTERN
    in_driver = True

    def parse(self, words: Sequence[str], call: str = "") -> list[Request]:
        return driver.parse(words, logged=bool(call))

    def command(self, problem: GroupNorm) -> str:
        return driver.command(problem)

    def parse_key(self, key: str) -> GroupNorm:
        return keys.parse_key(key)

    def describe(self, p: GroupNorm) -> str:
        parts = [
            " + ".join(["instance norm" if p.group_size == 1 else "group norm", *p.epilogue.steps]),
            f"{p.c} channels" + f" in groups of {p.group_size}" * (p.group_size > 1),
            by(p.image),
            f"batch {p.n}",
            p.dtype.lower(),
            *[layout_name(p.dims, True)] * p.channels_last,
            *["no scale or bias"] * (not p.affine),
            "backward" if p.backward else "forward",
        ]
        return ", ".join(parts)

    def reference(
        self, problem: GroupNorm, inputs: Mapping[str, Array], scalars: Mapping[str, float]
    ) -> dict[str, Array]:
        return reference(problem, inputs, **scalars)

    def trials(self, problem: GroupNorm) -> "Trials[GroupNorm]":
        from finfarm.operations.groupnorm.trials import GroupNormTrials

        return GroupNormTrials(problem)

    def random_problem(self, random: Random, scale: int) -> GroupNorm:
        return random_groupnorm(random, scale)

    def resized(self, problem: GroupNorm, batch: int, image: tuple[int, ...]) -> GroupNorm:
        return replace(problem, n=batch, image=image)

    def edge_sizes(self, problem: GroupNorm) -> list[GroupNorm]:
        return [self.resized(problem, *edge) for edge in edges(problem.dims)]

    def family(self, p: GroupNorm) -> str:
        return f"groupnorm-{'Bwd' if p.backward else 'Fwd'}-{p.dtype.size}-{'last' if p.channels_last else 'first'}"

    def shape(self, p: GroupNorm) -> Shape:
        return Shape(log2(p.n), log2(p.group_size), 0, log2(p.pixels), groups=log2(p.groups))

    def why_no_baseline(self, problem: GroupNorm) -> str | None:
        return None

    def vendor(self, problem: GroupNorm, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        from finfarm.operations.groupnorm.vendor import compute

        return compute(problem, tensors)


register(GroupNormOperation())
