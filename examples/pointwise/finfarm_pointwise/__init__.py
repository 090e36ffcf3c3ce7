"""An example of a solver in a package of its own."""

from math import prod

from finfarm.sdk import (
    Buffer,
    Build,
    Conv,
    Direction,
    DType,
    Launch,
    Params,
    Plan,
    Solver,
    Target,
    ceil_div,
    combinations,
)


class Pointwise(Solver[Conv]):
    """A forward 1×1 convolution, channels first. Each thread applies `filters` filters to one pixel."""

    kind = Conv

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.direction is not Direction.FORWARD or problem.dtype is DType.INT8:
            return "it is for the forward pass in floating point"
        if max(*problem.filter, *problem.stride) > 1 or any(problem.pad) or problem.out != problem.image:
            return "it needs a 1×1 filter with no stride or padding"
        if problem.groups > 1 or not problem.channels_first:
            return "it needs one group, and channels first"
        if max(tensor.size for tensor in problem.tensors) >= 2**30:
            return "its indices have 32 bits"
        return None

    def space(self, problem: Conv, target: Target) -> list[Params]:
        every = combinations(filters=(8, 4, 2, 1), threads=(128, 256))
        return [params for params in every if problem.k % params["filters"] == 0]

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        macros = {
            "ELEMENT": problem.dtype.ctype,
            "N": problem.n,
            "C": problem.c,
            "K": problem.k,
            "PLANE": prod(problem.image),
            "FILTERS": params["filters"],
            "THREADS": params["threads"],
        }
        build = Build.of("pointwise.hip", macros, package=__name__)
        grid = (ceil_div(problem.y.size // params["filters"], params["threads"]), 1, 1)
        arguments = (Buffer("x"), Buffer("w"), Buffer("y"))
        return Plan((Launch(build, "pointwise", grid, params["threads"], arguments),))
