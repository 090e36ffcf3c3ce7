"""Convolution, as the shared code sees it."""

from collections.abc import Mapping, Sequence
from math import log2, prod
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar

from finfarm.core import DType
from finfarm.core.operation import FinTerms, Operation, Shape
from finfarm.core.registry import register
from finfarm.core.request import Request
from finfarm.core.tensor import Array, by, layout_name
from finfarm.operations.conv import driver, fin, fusion, keys, test_programs
from finfarm.operations.conv.edges import edge_sizes, resized
from finfarm.operations.conv.fields import COMMANDS
from finfarm.operations.conv.problem import Conv, output_size
from finfarm.operations.conv.reference import reference
from finfarm.operations.conv.sweep import random_conv
from finfarm.operations.conv.test_programs import PROGRAMS

if TYPE_CHECKING:
    from finfarm.operations.trials import Trials


class ConvOperation(Operation[Conv]):
    name, kind = "convolution", Conv
    commands = (*COMMANDS, *fusion.COMMANDS, *PROGRAMS)
    unsupported: ClassVar[Mapping[str, str]] = {
        "convfp8": "fp8",
        "convbfp8": "bf8",
        "convfp64": "fp64",
        **dict.fromkeys(("cainfer", "cainferfp16", "cainferbfp16"), "CAInfer, unlike CBAInfer -F 5,"),
    }
    key_pattern = keys.PATTERN
    in_driver = in_fin = True

    def parse(self, words: Sequence[str], call: str = "") -> list[Request]:
        if words[0] in fusion.COMMANDS:
            return fusion.parse(words, logged=bool(call))
        dims = PROGRAMS.get(words[0])
        return test_programs.parse(words[1:], dims) if dims else driver.parse(words, call)

    def arity(self, command: str, flag: str) -> int:
        dims = PROGRAMS.get(command)
        return test_programs.arity(flag, dims) if dims else super().arity(command, flag)

    def command(self, problem: Conv) -> str:
        return driver.command(problem)

    def parse_key(self, key: str) -> Conv:
        return keys.parse_key(key)

    def describe(self, p: Conv) -> str:
        depthwise = p.groups == p.c > 1
        parts = [
            " + ".join([f"{by(p.filter)} {'depthwise ' * depthwise}convolution", *p.epilogue.steps]),
            f"{p.c} → {p.k}",
            *[f"{p.groups} groups"] * (p.groups > 1 and not depthwise),
            by(p.image),
            *[f"stride {by(p.stride)}"] * (max(p.stride) > 1),
            *[f"dilation {by(p.dilation)}"] * (max(p.dilation) > 1),
            f"batch {p.n}",
            "tf32" if p.tf32 else p.dtype.lower(),
            *[_layout(p)] * (not p.channels_first),
            p.direction.name.lower().replace("_", " "),
        ]
        return ", ".join(parts)

    def reference(
        self, problem: Conv, inputs: Mapping[str, Array], scalars: Mapping[str, float]
    ) -> dict[str, Array]:
        return reference(problem, inputs, **scalars)

    def trials(self, problem: Conv) -> "Trials[Conv]":
        from finfarm.operations.conv.trials import ConvTrials

        return ConvTrials(problem)

    def random_problem(self, random: Random, scale: int) -> Conv:
        return random_conv(random, scale)

    def resized(self, problem: Conv, batch: int, image: tuple[int, ...]) -> Conv:
        return resized(problem, batch, image)

    def edge_sizes(self, problem: Conv) -> list[Conv]:
        return edge_sizes(problem)

    def family(self, problem: Conv) -> str:
        layout = "last" if problem.channels_last else "first" if problem.channels_first else "mixed"
        return f"conv-{problem.direction}-{'tf32' if problem.tf32 else problem.dtype.size}-{layout}"

    def shape(self, problem: Conv) -> Shape:
        widths = (problem.c // problem.groups, problem.k // problem.groups)
        spatial = map(prod, (problem.out, problem.filter, problem.stride))
        return Shape(*map(log2, (problem.n, *widths, *spatial, problem.groups)))

    def why_no_baseline(self, p: Conv) -> str | None:
        if p.dtype is DType.INT8:
            return "PyTorch has no int8 convolution"
        if p.out != tuple(map(output_size, p.image, p.filter, p.pad, p.stride, p.dilation)):
            return "PyTorch pads both ends alike"
        return None if p.channels_first or p.channels_last else "PyTorch does not mix layouts"

    def vendor(self, problem: Conv, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        from finfarm.operations.conv.vendor import compute

        return compute(problem, tensors)

    def perf_key(self, problem: Conv) -> str:
        return keys.perf_key(problem)

    def key_spellings(self, problem: Conv) -> list[str]:
        return keys.spellings(problem)

    def algorithm(self, problem: Conv, method: str) -> str:
        return fin.algorithm(problem, method)

    def parse_fin(self, command: str, config: Mapping[str, Any], direction: int | None) -> Request:
        if command in PROGRAMS:
            return super().parse_fin(command, config, direction)
        return fin.parse(command, config, direction)

    def fin_terms(self, problem: Conv) -> FinTerms:
        return fin.terms(problem)


def _layout(problem: Conv) -> str:
    return layout_name(problem.dims, True) if problem.channels_last else "mixed layouts"


register(ConvOperation())
