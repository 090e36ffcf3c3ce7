"""What NVIDIA's driver and chips demand of a plan, and the CPU's imitation does not."""

import re
from contextlib import suppress
from itertools import islice
from random import Random

import pytest
from cuda.bindings import nvrtc

from finfarm import kernels
from finfarm.backends.nvidia.compiler import _read
from finfarm.core import TARGETS, RefusedError
from finfarm.core.plan import TensorMap
from finfarm.formats import parse_problem
from finfarm.solvers import configurations, registry, why_not
from tests.solvers.drawn import problems

TARGET = TARGETS["sm_90"]
CORNER_LIMITS = {3: 2**15, 4: 2**7, 5: 2**4}  # by rank
GLOBAL_ACCESS = re.compile(r"\b(?:ld|st|atom|red|cp\.async(?!\.bulk\.prefetch))\.\S*global")


def plans(name, problem_count, configuration_count):
    solver, random = registry()[name], Random(name)
    every = [p for alike in problems().values() for p in alike if isinstance(p, solver.kind)]
    taken = (p for p in random.sample(every, len(every)) if not why_not(solver, p, TARGET))
    for p in islice(taken, problem_count):
        space = configurations(solver, p, TARGET)
        for params in random.sample(space, min(len(space), configuration_count)):
            with suppress(RefusedError):
                yield solver.plan(p, TARGET, params)


def check_tensor_map(m):
    """The documented limits of cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col, without interleaving."""
    rank, row_bytes = len(m.shape), m.box[0] * m.element_bytes
    assert len(m.strides) + 1 == len(m.steps) == rank <= 5
    assert m.buffer.offset % 16 == 0
    assert all(1 <= size <= 2**32 for size in m.shape)
    assert all(0 < stride < 2**40 and stride % 16 == 0 for stride in m.strides)
    assert all(1 <= step <= 8 for step in m.steps)
    assert row_bytes % 16 == 0 and row_bytes <= m.swizzle
    assert m.element_bytes == 4 or not m.tf32
    if m.corners is None:
        assert len(m.box) == rank and all(1 <= size <= 256 for size in m.box)
        return
    assert m.box[0] <= 256 and 1 <= m.box[1] <= 1024
    for size, lower, upper in zip(m.shape[1:-1], *m.corners, strict=True):
        assert -CORNER_LIMITS[rank] <= min(lower, upper) <= max(lower, upper) < CORNER_LIMITS[rank]
        assert size + upper > lower


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ConvHopperData", "ConvHopperWeights"])
@pytest.mark.parametrize("form", ["", "Dynamic"])
def test_the_driver_takes_every_tensor_map(name, form):
    launches = [launch for plan in plans(name + form, 100, 12) for launch in plan.launches]
    maps = {arg for launch in launches for arg in launch.args if isinstance(arg, TensorMap)}
    assert {m.corners is None for m in maps} == {True, False}
    for m in maps:
        check_tensor_map(m)


def ptx_of_kernels(build, prefix=""):
    options = [b"--gpu-architecture=compute_90a", b"--std=c++20", b"--minimal", b"-default-device"]
    source = prefix + kernels.source(build, TARGET)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    assert not any(nvrtc.nvrtcCompileProgram(program, len(options), options))
    text = _read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program).decode()
    nvrtc.nvrtcDestroyProgram(program)
    return {entry.partition("(")[0]: entry for entry in text.split(".entry ")[1:]}


@pytest.mark.full
@pytest.mark.parametrize("name", registry())
def test_an_early_launch_waits_before_it_touches_memory(name):
    """ptxas may move a load of read-only memory, `ld.global.nc`, above the wait."""
    for plan in plans(name, 3, 1):
        ptx = {build: ptx_of_kernels(build) for build in plan.builds}
        for launch in (launch for launch in plan.launches if launch.early):
            before, waits, after = ptx[launch.build][launch.kernel].partition("griddepcontrol.wait")
            assert waits and not GLOBAL_ACCESS.search(before), launch.kernel
            assert GLOBAL_ACCESS.search(after) and ".global.nc" not in after, launch.kernel


@pytest.mark.slow
def test_a_residual_is_fenced_before_its_stage_is_released():
    """Otherwise TMA may refill the stage while the loads from it are still queued."""
    command = "convfp16 -n 4 -c 64 -H 32 -W 32 -k 64 -y 1 -x 1 -F 1 -I NHWC -f NHWC -O NHWC --epilogue add"
    solver, [request] = registry()["ConvHopperData"], parse_problem(command)
    [build] = solver.plan(request.problem, TARGET, solver.space(request.problem, TARGET)[0]).builds
    [ptx] = ptx_of_kernels(build).values()
    order = " ".join(re.findall(r"ld\.shared|fence\.proxy\.async|mbarrier\.arrive", ptx))
    assert "ld.shared fence.proxy.async mbarrier.arrive" in order
    assert "ld.shared mbarrier.arrive" not in order


@pytest.mark.parametrize(
    ("minor", "fence"), [(6, "fence.acq_rel.cluster"), (8, "fence.release.sync_restrict")]
)
def test_a_cluster_norm_uses_a_fence_that_cuda_12_has(minor, fence):
    solver, [request] = registry()["BatchNormCluster"], parse_problem("bnorm -n 8 -c 4 -H 64 -W 64 -m 1")
    [build] = solver.plan(request.problem, TARGET, solver.space(request.problem, TARGET)[0]).builds
    version = {"__CUDACC_VER_MAJOR__": 12, "__CUDACC_VER_MINOR__": minor}
    prefix = "".join(f"#undef {name}\n#define {name} {value}\n" for name, value in version.items())
    [ptx] = ptx_of_kernels(build, prefix).values()
    assert [each.startswith(fence) for each in re.findall(r"fence\S+", ptx)] == [True]
