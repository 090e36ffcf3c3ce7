"""The values that every layer shares, and the interface of an operation."""

from finfarm.core.errors import RefusedError
from finfarm.core.problem import Problem
from finfarm.core.target import TARGETS, Target
from finfarm.core.tensor import DType, Role, Tensor

__all__ = ["TARGETS", "DType", "Problem", "RefusedError", "Role", "Target", "Tensor"]
