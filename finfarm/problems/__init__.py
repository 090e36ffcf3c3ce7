"""What is computed and for which chip, as frozen values."""

from finfarm.problems.batchnorm import BatchNorm, Phase
from finfarm.problems.conv import Conv, Direction
from finfarm.problems.errors import RefusedError
from finfarm.problems.target import TARGETS, Target
from finfarm.problems.tensor import DType, Role, Tensor

Problem = Conv | BatchNorm

__all__ = [
    "TARGETS",
    "BatchNorm",
    "Conv",
    "DType",
    "Direction",
    "Phase",
    "Problem",
    "RefusedError",
    "Role",
    "Target",
    "Tensor",
]
