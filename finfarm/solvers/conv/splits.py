"""Split-K: the kernel that adds partial results in a fixed order, and plans that use it."""

from collections.abc import Mapping
from math import gcd

from finfarm.core import DType, Target
from finfarm.core.plan import WORKSPACE, Buffer, Launch, Plan
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import ceil_div, kernel_build
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.shape import inputs_and_result, source_and_target
from finfarm.solvers.sizes import Size, bind

THREADS = 256


def sum_splits(problem: Conv, partials: Buffer, splits: int, target: Target, dynamic: bool = False) -> Launch:
    """Add `splits` consecutive copies of the result, in 4-byte elements, then apply the epilogue and round."""
    out = inputs_and_result(problem)[2]
    dynamic &= problem.direction is not Direction.BACKWARD_WEIGHTS  # dw has the same size for any image
    # With an epilogue, a vector must stay within one pixel or within one channel.
    if dynamic:
        vec = 1 if problem.epilogue and not out.channels_last else gcd(out.shape[1], 4)
    else:
        vec = gcd((problem.k if out.strides[1] == 1 else out.strides[1]) if problem.epilogue else out.size, 4)
    vectors = out.size // vec
    threads_per_sum = 1
    while (
        not dynamic
        and threads_per_sum < 32
        and 4 * threads_per_sum <= splits
        and vectors * threads_per_sum < 2 * THREADS * target.num_cu
    ):
        threads_per_sum *= 2
    lanes = THREADS // threads_per_sum
    macros: dict[str, int | str] = {
        **epilogue_macros(problem, dynamic),
        "Sum": "int" if out.dtype is DType.INT32 else "float",
        "Out": out.dtype.ctype,
        "SIZE": Size(out.size),
        "SPLITS": splits,
        "VEC": vec,
        "LANES": lanes,
        "THREADS_PER_SUM": threads_per_sum,
    }
    defines, sizes = bind(macros, dynamic)
    build = kernel_build("conv/sum_splits.hip", defines)
    return Launch(
        build,
        "finfarm_conv_split_k_sum",
        (ceil_div(vectors, lanes), 1, 1),
        THREADS,
        (partials, Buffer(out.name), *epilogue_arguments(problem), *sizes),
        early=True,
    )


def filtering_plan(
    problem: Conv,
    target: Target,
    kernel: str,
    defines: Mapping[str, int | str],
    grid: tuple[int, int],
    threads: int,
    shared_bytes: int,
    dynamic: bool = False,
) -> Plan:
    """The plan of a kernel that takes the source, the filters and the target, and whose folder has its name.

    `grid` is the blocks of a split and the splits. In backward weights, each split writes a partial dw.
    """
    blocks, splits = grid
    partial = problem.direction is Direction.BACKWARD_WEIGHTS and splits > 1
    macros = {
        **defines,
        **epilogue_macros(problem, dynamic),
        "THREADS": threads,
        "Weight": "float" if partial else "T",
    }
    bound, sizes = bind(macros, dynamic)
    build = kernel_build(f"conv/{kernel}/kernel.hip", bound)
    source, result = source_and_target(problem)
    filters = Buffer(WORKSPACE if partial else problem.w.name)
    args = (Buffer(source.name), filters, Buffer(result.name), *epilogue_arguments(problem), *sizes)
    launch = Launch(
        build, f"finfarm_conv_{kernel}", (blocks * splits, 1, 1), threads, args, shared_bytes, early=True
    )
    if not partial:
        return Plan((launch,))
    return Plan((launch, sum_splits(problem, Buffer(WORKSPACE), splits, target)), 4 * splits * problem.w.size)
