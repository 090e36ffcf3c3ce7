"""The base class of the built-in convolution solvers."""

from finfarm.operations.conv.problem import Conv
from finfarm.solvers.base import Solver


class ConvSolver(Solver[Conv]):
    """Its forward kernels apply the epilogue. TF32 is only allowed, so computing in true fp32 supports it too."""

    kind = Conv
    supports = frozenset({"epilogue", "tf32"})
