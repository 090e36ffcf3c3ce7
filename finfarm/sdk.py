"""All that your own kernel or solver imports. These names are kept; the modules behind them may move."""

from finfarm.core import DType, Role, Target, Tensor
from finfarm.core.plan import WORKSPACE, Buffer, Build, Clear, Launch, Plan, Scalar, Setting, TensorMap
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.operations.custom.operation import CustomKernel
from finfarm.operations.groupnorm.problem import GroupNorm
from finfarm.solvers.base import Params, Solver, ceil_div, combinations

__all__ = [
    "WORKSPACE",
    "BatchNorm",
    "Buffer",
    "Build",
    "Clear",
    "Conv",
    "CustomKernel",
    "DType",
    "Direction",
    "GroupNorm",
    "Launch",
    "Params",
    "Phase",
    "Plan",
    "Role",
    "Scalar",
    "Setting",
    "Solver",
    "Target",
    "Tensor",
    "TensorMap",
    "ceil_div",
    "combinations",
]
