"""The solver that takes every convolution."""

from math import prod

from finfarm.core import Target
from finfarm.core.plan import Buffer, Launch, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, kernel_build
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.shape import inputs_and_result, shape_macros
from finfarm.solvers.sizes import Size, bind

THREADS = 256
MAX_BLOCKS = 2**20


def _needs_wide_offsets(problem: Conv) -> bool:
    return max(t.size for t in problem.tensors) >= 2**30


class ConvDirect(ConvSolver):
    """The fallback, for any convolution with no workspace: a few threads compute each output element."""

    precedence = -1

    def space(self, problem: Conv, target: Target) -> list[Params]:
        long_sums = (
            problem.direction is Direction.BACKWARD_WEIGHTS and problem.n * prod(problem.out) > THREADS
        )
        if not long_sums:
            return [{"lanes": 1}, {"lanes": 8}]
        return [{"lanes": lanes} for lanes in ((1, 8) if target.arch == "cpu" else (32, THREADS, 8))]

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        *inputs, result = inputs_and_result(problem)
        wide = bool(params.get("wide")) or _needs_wide_offsets(problem)
        macros = {
            **shape_macros(problem),
            **epilogue_macros(problem, self.dynamic),
            "RESULT": result.dtype.ctype,
            "ACCUMULATOR": "int" if problem.dtype.size == 1 else "float",
            "INDEX": "i64" if wide else "int",
            "X_LAST": problem.x_last,
            "W_LAST": problem.w_last,
            "Y_LAST": problem.y_last,
            "THREADS": THREADS,
            "LANES": params["lanes"],
        }
        for axis, image, out in zip("DHW"[-problem.dims :], problem.image, problem.out, strict=True):
            macros |= {f"IMAGE_{axis}": Size(image), f"OUT_{axis}": Size(out)}
        if self.dynamic and wide and problem.epilogue:
            macros["Y_OFFSET"] = "u64"
        defines, sizes = bind(
            macros | {"BATCH": Size(problem.n), "OUTPUTS": Size(result.size)}, self.dynamic, wide=wide
        )
        blocks = min(ceil_div(result.size * params["lanes"], THREADS), MAX_BLOCKS)
        build = kernel_build("conv/direct/kernel.hip", defines)
        args = (*(Buffer(t.name) for t in (*inputs, result)), *epilogue_arguments(problem), *sizes)
        return Plan((Launch(build, "finfarm_conv_direct", (blocks, 1, 1), THREADS, args),))


class ConvDirectDynamic(ConvDirect):
    """ConvDirect with the batch and the image's sizes as arguments. `wide` selects 64-bit offsets."""

    dynamic = True

    def space(self, problem: Conv, target: Target) -> list[Params]:
        wide = int(_needs_wide_offsets(problem))
        return [params | {"wide": wide} for params in super().space(problem, target)]
