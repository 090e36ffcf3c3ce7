"""What is computed and for which chip, as frozen values."""

from time import time

from finfarm.problems.batchnorm import BatchNorm, Phase
from finfarm.problems.conv import Conv, Direction
from finfarm.problems.errors import RefusedError
from finfarm.problems.target import TARGETS, Target
from finfarm.problems.tensor import DType, Role, Tensor

Problem = Conv | BatchNorm

IMPORTED_AT = time()
"""When this process began to load the code that makes plans, all of which imports this package."""

__all__ = [
    "IMPORTED_AT",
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
