"""A sample of benchmarks/amd_loops.py's checks, so that a new compiler or a change to a kernel cannot undo them."""

import pytest

from benchmarks import amd_loops
from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.solvers import configurations, registry
from tests.solvers.spelling import LAST

LAYER = "convfp16 -n 128 -c 128 -H 28 -W 28 -k 128 -y 3 -x 3 -p 1 -q 1"
STEM = "convfp16 -n 128 -c 3 -H 224 -W 224 -k 64 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2"
ASSEMBLY = """
\tglobal_load_dword v1, v[2:3], off
.LBB0_1:                                ; =>This Loop Header: Depth=1
\tv_mfma_f32_16x16x16_f16 v[0:3], v[0:1], v[0:1], v[0:3]
\ts_waitcnt vmcnt(0) lgkmcnt(0)
\tv_mfma_f32_16x16x16_f16 v[0:3], v[0:1], v[0:1], v[0:3]
\tglobal_load_dword v1, v[2:3], off
\tglobal_store_dword v[2:3], v1, off
.LBB0_2:                                ;   Parent Loop BB0_1 Depth=1
                                        ; =>  This Inner Loop Header: Depth=2
\ts_waitcnt vmcnt(1)
\tv_mfma_f32_16x16x16_f16 v[0:3], v[0:1], v[0:1], v[0:3]
; %bb.3:                                ;   in Loop: Header=BB0_1 Depth=1
\tglobal_load_dword v1, v[2:3], off
; %bb.4:
\ts_endpgm"""


def test_the_analysis_follows_loops_and_waits():
    whole, outer, inner = amd_loops.bodies(ASSEMBLY)
    assert (len(whole), len(outer), len(inner)) == (10, 8, 2)
    assert amd_loops.follow_loads(outer, TARGETS["gfx942"], turns=2) == (1, 1)  # the store counts in vmcnt
    assert amd_loops.follow_loads(outer, TARGETS["gfx1100"], turns=2) == (2, 2)


def default_loop(name, command, arch):
    solver, problem, target = registry()[name], parse_problem(command)[0].problem, TARGETS[arch]
    return amd_loops.main_loop(
        solver.plan(problem, target, configurations(solver, problem, target)[0]), target
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arch", "command"),
    [
        ("ConvImplicitGemm", "gfx942", f"{LAYER} -F 1 {LAST}"),
        ("ConvImplicitGemm", "gfx950", f"{LAYER} -F 4 {LAST}"),
        ("ConvImplicitGemm", "gfx1201", f"{LAYER} -F 2 {LAST}"),
        ("ConvPatchGemm", "gfx942", f"{LAYER} -F 1"),
        ("ConvPatchGemm", "gfx1100", f"{LAYER} -F 4 {LAST}"),
        ("ConvStem", "gfx942", f"{STEM} -F 1 {LAST}"),
        ("ConvSmallGroups", "gfx1100", f"{LAYER} -g 32 -F 1 {LAST}"),
        ("ConvFewPixels", "gfx1100", f"convfp16 -n 1 -c 256 -H 14 -W 14 -k 256 -p 1 -q 1 -F 1 {LAST}"),
    ],
)
def test_a_main_loop_multiplies_while_it_loads(name, arch, command):
    loop = default_loop(name, command, arch)
    assert loop.is_loop and loop.overlapped >= 0.8 * loop.matrix > 0
    assert loop.valu <= (2 if TARGETS[arch].has("mfma") else 6) * loop.matrix
    assert not loop.spill_bytes and loop.waves_per_simd >= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arch", "command"),
    [
        ("BatchNormSplit", "gfx942", "bnormfp16 -n 256 -c 64 -H 56 -W 56 -m 1 --forw 1"),
        ("BatchNormTeam", "gfx942", "bnormfp16 -n 256 -c 512 -H 28 -W 28 -m 1 --forw 0 -b 1 -s 1"),
        # Its only loop waits for other blocks.
        ("BatchNormTeam", "gfx942", "bnormfp16 -n 128 -c 512 -H 7 -W 7 -m 1 --forw 1 --layout NHWC"),
        ("ConvDepthwise", "gfx942", "convfp16 -n 128 -c 144 -H 56 -W 56 -k 144 -g 144 -p 1 -q 1 -F 4"),
        ("ConvDepthwise", "gfx950", "convfp16 -n 128 -c 384 -H 14 -W 14 -k 384 -g 384 -p 1 -q 1 -F 1"),
    ],
)
def test_a_kernel_without_matrix_instructions_keeps_several_loads_in_flight(name, arch, command):
    loop = default_loop(name, command, arch)
    assert loop.in_flight >= 4
    assert not loop.spill_bytes and loop.waves_per_simd >= 2
