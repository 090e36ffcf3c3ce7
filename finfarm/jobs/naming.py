"""Solvers and their parameters in MIOpen's terms."""

from typing import Any
from zlib import crc32

from finfarm.problems import Conv, Direction, Phase, Problem
from finfarm.solvers import Params, Solver

_FIRST_ID = 10_000  # above MIOpen's own, so that both fit in one Tuna database
_PASSES = {
    Direction.FORWARD: "Fwd",
    Direction.BACKWARD_DATA: "BwdData",
    Direction.BACKWARD_WEIGHTS: "BwdWeights",
}


def solver_id(name: str) -> int:
    """A 31-bit number that depends on the name alone."""
    return _FIRST_ID + crc32(name.encode()) % (2**31 - _FIRST_ID)


def algorithm(solver: Solver[Any], problem: Problem) -> str:
    if isinstance(problem, Conv):
        return f"miopenConvolution{_PASSES[problem.direction]}Algo{solver.algorithm}"
    if problem.phase is Phase.INFERENCE:
        return "miopenBatchNormalizationForwardInference"
    phase = "ForwardTraining" if problem.phase is Phase.TRAINING else "BackwardProp"
    return f"miopenBatchNorm{phase}{'Spatial' if problem.spatial else 'PerActivation'}"


def params_text(params: Params) -> str:
    """The values in the order of their names. With the names, they could pass Tuna's 128 characters."""
    return ",".join(str(int(params[name])) for name in sorted(params))
