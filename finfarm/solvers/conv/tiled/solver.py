"""Implicit GEMM on the ordinary multiply-add units, or on fp32 MFMA."""

from dataclasses import replace
from functools import lru_cache
from math import prod

from finfarm.core import DType, Target
from finfarm.core.plan import WORKSPACE, Buffer, Launch, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, kernel_build, round_up
from finfarm.solvers.conv import matrix_cores
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.depthwise.solver import ConvDepthwise
from finfarm.solvers.conv.estimate import first_applicable
from finfarm.solvers.conv.few_channels.solver import ConvFewChannels
from finfarm.solvers.conv.implicit_gemm.solver import ConvImplicitGemmDynamic
from finfarm.solvers.conv.splits import sum_splits
from finfarm.solvers.conv.tiled.product import Product, Tiling, ranked

REORDER_THREADS = 256


def _reordered(problem: Conv) -> Conv:
    """The problem with its filters' channels last, where that lets whole words of them be loaded."""
    worthwhile = problem.direction is not Direction.BACKWARD_WEIGHTS and prod(problem.filter) > 1
    return replace(problem, w_last=True) if worthwhile and problem.c // problem.groups % 4 == 0 else problem


def _reorder(problem: Conv, to: Buffer) -> Launch:
    w = problem.w
    sizes = {"SIZE": w.size, "CHANNELS": w.shape[1], "TAPS": prod(problem.filter), "THREADS": REORDER_THREADS}
    build = kernel_build("conv/tiled/filters_last.hip", {"T": w.dtype.ctype, **sizes})
    grid = (ceil_div(w.size, REORDER_THREADS), 1, 1)
    return Launch(
        build,
        "finfarm_conv_filters_to_channels_last",
        grid,
        REORDER_THREADS,
        (Buffer(w.name), to),
        early=True,
    )


@lru_cache(maxsize=64)
def _ranked(problem: Conv, target: Target, dynamic: bool) -> list[Params]:
    return ranked(Product(_reordered(problem), dynamic).estimates(target), target)


class ConvRegisterTiled(ConvSolver):
    """Any convolution in true fp32, and in the narrower types where there are no matrix cores."""

    algorithm = "ImplicitGEMM"

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.dtype is not DType.FP32 and matrix_cores.available(target):
            return "this type runs faster on the target's matrix cores"
        if reason := matrix_cores.why_tf32_is_faster(problem, target):
            return reason
        product = Product(problem)
        narrow = product.targets <= 4 or (product.gradient and product.sources * prod(problem.filter) <= 4)
        if narrow and (faster := first_applicable(problem, target, ConvDepthwise(), ConvFewChannels())):
            return f"{faster} is several times faster where a tile would be mostly empty"
        return product.why_not()

    def space(self, problem: Conv, target: Target) -> list[Params]:
        return _ranked(problem, target, self.dynamic)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        product = Product(_reordered(problem), self.dynamic)
        buffers = {tensor.name: Buffer(tensor.name) for tensor in problem.tensors}
        before, after, workspace = [], [], 0
        if product.problem != problem:
            buffers["w"] = Buffer(WORKSPACE)
            before.append(_reorder(problem, buffers["w"]))
            workspace = round_up(problem.w.nbytes, 256)
        if (splits := params["splits"]) > 1:
            buffers[product.result.name] = partials = Buffer(WORKSPACE, workspace)
            after.append(sum_splits(problem, partials, splits, target, self.dynamic))
            workspace += 4 * splits * product.result.size
        return Plan((*before, Tiling(product, target, **params).launch(buffers), *after), workspace)


class ConvRegisterTiledDynamic(ConvRegisterTiled):
    """ConvRegisterTiled with the batch and the image's sizes as arguments."""

    dynamic = True

    def why_not(self, problem: Conv, target: Target) -> str | None:
        narrow = problem.dtype is not DType.FP32 or matrix_cores.why_tf32_is_faster(problem, target)
        if narrow and (faster := first_applicable(problem, target, ConvImplicitGemmDynamic())):
            return f"{faster} is several times faster, on the matrix cores"
        return Product(problem, dynamic=True).why_not()
