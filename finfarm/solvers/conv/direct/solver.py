"""The solver that takes every convolution."""

from math import prod

from finfarm.core import Role, Target
from finfarm.core.plan import Buffer, Launch, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, Solver, ceil_div, kernel_build
from finfarm.solvers.conv.shape import shape_macros

THREADS = 256
MAX_BLOCKS = 2**20


class ConvDirect(Solver[Conv]):
    """The fallback, for any convolution with no workspace: a few threads compute each output element."""

    kind = Conv
    precedence = -1

    def space(self, problem: Conv, target: Target) -> list[Params]:
        long_sums = (
            problem.direction is Direction.BACKWARD_WEIGHTS and problem.n * prod(problem.out) > THREADS
        )
        if not long_sums:
            return [{"lanes": 1}, {"lanes": 8}]
        return [{"lanes": lanes} for lanes in ((1, 8) if target.arch == "cpu" else (32, THREADS, 8))]

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        (result,) = (t for t in problem.tensors if t.role is Role.OUT)
        macros = {
            **shape_macros(problem),
            "RESULT": result.dtype.ctype,
            "ACCUMULATOR": "int" if problem.dtype.size == 1 else "float",
            "INDEX": "i64" if max(t.size for t in problem.tensors) >= 2**30 else "int",
            "X_LAST": problem.x_last,
            "W_LAST": problem.w_last,
            "Y_LAST": problem.y_last,
            "THREADS": THREADS,
            "LANES": params["lanes"],
        }
        blocks = min(ceil_div(result.size * params["lanes"], THREADS), MAX_BLOCKS)
        args = tuple(Buffer(t.name) for t in sorted(problem.tensors, key=lambda t: t.role is Role.OUT))
        return Plan(
            (
                Launch(
                    kernel_build("conv/direct/kernel.hip", macros),
                    "finfarm_conv_direct",
                    (blocks, 1, 1),
                    THREADS,
                    args,
                ),
            )
        )
