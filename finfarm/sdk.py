"""All that a solver in another package imports. These names are kept; the modules behind them may move."""

from finfarm.backends.plan import WORKSPACE, Buffer, Build, Clear, Launch, Plan, Scalar, Setting, TensorMap
from finfarm.problems import BatchNorm, Conv, Direction, DType, Phase, Role, Target, Tensor
from finfarm.solvers.base import Params, Solver, ceil_div, combinations

__all__ = [
    "WORKSPACE",
    "BatchNorm",
    "Buffer",
    "Build",
    "Clear",
    "Conv",
    "DType",
    "Direction",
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
