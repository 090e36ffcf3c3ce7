"""Every forward store path, with an epilogue."""

import pytest

from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.solvers import applicable
from tests.solvers.spelling import LAST

DENSE = "-n 3 -c 24 -H 9 -W 8 -k 40 -p 1 -q 1"
DEPTHWISE = "-n 3 -c 16 -H 10 -W 12 -k 16 -g 16"
STEM = "convfp16 -n 2 -c 3 -H 21 -W 32 -k 24 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2"
GEMM = {"rows": 32, "columns": 32, "depth": 32, "waves": 2, "stages": 2, "staged": 0}
PATHS = [
    ("ConvDirect", f"convbfp16 {DENSE}", {}),
    ("ConvHopperData", f"convfp16 {DENSE}", {}),
    ("ConvHopperSplitK", "convfp16 -n 1 -c 72 -H 5 -W 6 -k 42 -p 1 -q 1", {}),
    ("ConvImplicitGemm", f"convfp16 {DENSE}", GEMM | {"splits": 1}),
    ("ConvImplicitGemm", f"convbfp16 {DENSE} -g 2", GEMM | {"splits": 2}),
    ("ConvImplicitGemm", f"conv {DENSE} --tf32 1", GEMM | {"splits": 3}),
    ("ConvPatchGemm", f"convfp16 {DENSE}", {}),
    ("ConvStem", STEM, {}),
    ("ConvDepthwise", f"convfp16 {DEPTHWISE} -p 1 -q 1", {}),
    ("ConvDepthwiseToeplitz", f"convfp16 {DEPTHWISE} -y 5 -x 5 -p 2 -q 2", {}),
    ("ConvSmallGroups", "convbfp16 -n 3 -c 32 -H 9 -W 10 -k 32 -g 8 -p 1 -q 1", {}),
    ("ConvFewChannels", "conv -n 3 -c 6 -H 9 -W 12 -k 8 -g 2 -p 1 -q 1", {}),
    ("ConvRegisterTiled", f"conv {DENSE} -g 2", {"splits": 1}),
    ("ConvRegisterTiled", f"conv {DENSE}", {"splits": 2}),
    ("ConvWinograd", "conv -n 2 -c 32 -H 7 -W 8 -k 36 -p 1 -q 1", {}),
]


@pytest.mark.parametrize(
    ("layout", "steps"),
    [
        pytest.param("", "scale,bias,add,silu", marks=pytest.mark.full),
        pytest.param(LAST, "scale,bias,add,leaky_relu", marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize(("name", "command", "params"), PATHS)
def test_every_store_path(name, command, params, layout, steps, verify):
    num_cu = 4 if name == "ConvHopperSplitK" else 2
    verify(name, f"{command} -F 1 {layout} --epilogue {steps}", num_cu=num_cu, **params)


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_thin_waves_reuse_their_residual_buffers(arch, verify):
    command = f"convfp16 -n 1 -c 24 -H 23 -W 23 -k 40 -y 1 -x 1 -F 1 {LAST} --epilogue scale,bias,add,relu6"
    verify("ConvThinPointwise", command, arch, num_cu=1, rows=16, waves=4, stages=2)


@pytest.mark.parametrize("arch", ["sm_90", "gfx906", "gfx942", "gfx1100"])
def test_an_epilogue_loses_no_solver_and_adds_no_launch(arch):
    def launches(flags):
        problem, target = (
            parse_problem(f"convfp16 -n 32 -c 64 -H 56 -W 56 -k 64 {LAST} {flags}")[0].problem,
            TARGETS[arch],
        )
        return {
            solver.name: len(solver.plan(problem, target, solver.space(problem, target)[0]).launches)
            for solver in applicable(problem, target)
        }

    assert launches("-F 1 --epilogue scale,bias,add,gelu") == launches("-F 1")
