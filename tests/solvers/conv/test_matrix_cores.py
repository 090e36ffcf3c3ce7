"""The two portable matrix-core solvers: each compile-time branch on the CPU, and what the GPUs' compilers make."""

import re
from dataclasses import replace

import pytest

from finfarm import kernels
from finfarm.backends.amd.compiler import FLAGS
from finfarm.backends.clang import Clang
from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.solvers.conv import matrix_cores
from finfarm.solvers.conv.implicit_gemm.solver import ConvImplicitGemm
from finfarm.solvers.conv.patch.solver import ConvPatchGemm
from tests.solvers.spelling import LAST, full

GEMM, PATCH = ConvImplicitGemm(), ConvPatchGemm()
FULL = pytest.mark.full


def conv(flags, last=False):
    (request,) = parse_problem(flags if flags.startswith("conv") else f"convfp16 {flags}")
    return replace(request.problem, x_last=last, w_last=last, y_last=last)


def tiling(rows=32, columns=32, depth=32, waves=2, stages=2, splits=1, staged=0, to_lds=0, mfma_32=0):
    return locals()


def box(images=1, depth=1, height=4, width=8, features=16, chunks=2, waves=4):
    return locals()


ODD = "-n 3 -c 12 -H 9 -W 7 -k 21 -p 1 -q 1"
EVEN = "-n 2 -c 32 -H 8 -W 12 -k 48 -p 1 -q 1"
VOLUME = "--spatial_dim 3 -n 1 -c 16 --in_d 5 -H 6 -W 8 -k 24 --pad_d 1 -p 1 -q 1"
STEM = "-n 2 -c 3 -H 21 -W 22 -k 24 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2"
QUICK = [
    (GEMM, "sm_90", conv(f"{EVEN} -u 2 -v 2 -F 2", last=True), tiling(stages=3, splits=3)),
    (GEMM, "gfx942", conv(f"{ODD} -F 4"), tiling(64, 64, splits=2, staged=1)),
    (GEMM, "gfx1100", conv(f"convint8 {EVEN} -F 1", last=True), tiling(depth=64)),
    (GEMM, "gfx950", conv(f"{EVEN} -F 2", last=True), tiling(stages=1)),  # one stage
    (GEMM, "gfx950", conv(f"{EVEN} -F 4", last=True), tiling(64, 64, 64, to_lds=1, mfma_32=1)),
    (PATCH, "gfx1201", conv(f"{STEM} -F 4"), box(features=32)),
    (PATCH, "sm_80", conv(f"{VOLUME} -F 2"), box(depth=3)),
]
BRANCHES = [
    (GEMM, conv(f"{ODD} -F 1"), tiling(16, 256, waves=4)),
    (GEMM, conv(f"{ODD} -u 3 -v 2 -l 2 -j 2 -F 2"), tiling(staged=1)),
    (GEMM, conv(f"{EVEN} -F 4", last=True), tiling(64, 128, waves=4, stages=4, splits=9)),
    (GEMM, conv("-n 3 -c 24 -H 9 -W 9 -k 20 -y 1 -x 1 -u 2 -v 2 -F 1"), tiling(staged=1)),
    (GEMM, conv("convbfp16 -n 3 -c 48 -H 6 -W 6 -k 32 -y 3 -x 1 -p 1 -g 2 -F 1"), tiling()),
    (GEMM, conv("-n 9 -c 8 -H 3 -W 3 -k 40 -g 2 -F 4"), tiling()),  # fully connected
    (PATCH, conv(f"{STEM} -F 2", last=True), box()),
    (PATCH, conv(f"convint8 {STEM} -F 1"), box(chunks=1)),
    (PATCH, conv(f"{EVEN} -l 2 -F 1", last=True), box(2, features=32, chunks=4)),
    (PATCH, conv(f"{EVEN} -F 2", last=True), box()),  # several rounds, which AMD prefetches
    (PATCH, conv(f"{VOLUME} -F 4", last=True), box(depth=2, height=3, width=7)),
]
# The ways that AMD copies a tile, as (a's, b's), with both sizes of MFMA.
COPIES = [
    ("gfx950", f"{EVEN} -F 1 {LAST}", tiling(64, 32, to_lds=1), "TO_LDS TO_LDS"),
    ("gfx950", f"{EVEN} -F 2 {LAST}", tiling(128, 32, 64, 4, to_lds=1, mfma_32=1), "TO_LDS TO_LDS"),
    ("gfx950", f"{EVEN} -F 4 {LAST}", tiling(128, 256, 32, 4, to_lds=1), "TO_LDS HELD"),
    ("gfx950", f"convint8 {EVEN} -F 1 {LAST}", tiling(64, 64, 128, to_lds=1, mfma_32=1), "TO_LDS TO_LDS"),
    ("gfx942", f"{EVEN} -F 4 {LAST}", tiling(128, 256, 64, 4, 1), "TRANSPOSING TRANSPOSING"),
    ("gfx942", f"{EVEN} -u 2 -v 2 -F 2 {LAST}", tiling(64, 64, mfma_32=1), "HELD TRANSPOSING"),
    ("gfx942", "-n 3 -c 40 -H 6 -W 6 -k 24 -y 1 -x 1 -F 1", tiling(32, 128), "HELD TRANSPOSING"),
    ("gfx942", f"conv --tf32 1 {EVEN} -F 4 {LAST}", tiling(64, 64, 16, mfma_32=1), "HELD HELD"),
    ("gfx90a", f"{EVEN} -F 4 {LAST}", tiling(64, 64, mfma_32=1, splits=2), "TRANSPOSING TRANSPOSING"),
    ("gfx1100", f"{VOLUME} -F 4 {LAST}", tiling(32, 64, 64), "TRANSPOSING TRANSPOSING"),
    ("gfx1201", f"{EVEN} -x 1 -q 0 -F 1", tiling(64, 64), "HELD TRANSPOSING"),
]
LAYOUTS = ("sm_80", "gfx942", "gfx1100", "gfx1201")


@pytest.mark.parametrize(
    ("solver", "arch", "problem", "params"),
    QUICK + [pytest.param(solver, arch, *case, marks=FULL) for solver, *case in BRANCHES for arch in LAYOUTS],
)
def test_verifies(solver, arch, problem, params, pool, evaluator):
    target = TARGETS[arch].imitated(num_cu=16)
    plan = solver.plan(problem, target, params)
    assert evaluator.verify(problem, plan, pool.compile(plan, target)) is None


@FULL
@pytest.mark.parametrize(("arch", "flags", "params", "copies"), COPIES)
def test_copies(arch, flags, params, copies, verify):
    command = flags if flags.startswith("conv") else f"convfp16 {flags}"
    macros = dict(verify("ConvImplicitGemm", command, arch, **params).launches[0].build.defines)
    assert [macros["A_COPY"], macros["B_COPY"]] == copies.split()


@FULL
@pytest.mark.parametrize(("solver", "arch", "problem", "params"), QUICK)
def test_verifies_with_the_wide_types_of_huge_tensors(solver, arch, problem, params, pool, evaluator):
    def widened(build):
        wide = {"OFFSET": "i64", "UNSIGNED_OFFSET": "u64", "PACKED": "u64"}
        return replace(build, defines=tuple((name, wide.get(name, value)) for name, value in build.defines))

    target = TARGETS[arch].imitated(num_cu=16)
    plan = solver.plan(problem, target, params)
    plan = replace(plan, steps=tuple(replace(step, build=widened(step.build)) for step in plan.steps))
    assert evaluator.verify(problem, plan, pool.compile(plan, target)) is None


@pytest.mark.parametrize("solver", [GEMM, PATCH])
@pytest.mark.parametrize(
    ("arch", "flags", "reason"),
    [
        ("gfx906", f"{EVEN} -F 1", "no matrix cores"),
        ("gfx942", f"conv {EVEN} -F 1", "fp16, bf16 and int8"),
        ("sm_90", "-c 32 -k 32 -g 32 -F 1", "groups this small"),
        ("sm_90", "-c 128 -k 128 -g 32 -F 1", "ConvSmallGroups"),
    ],
)
def test_declines_with_the_reason(solver, arch, flags, reason):
    assert reason in solver.why_not(conv(flags), TARGETS[arch])


@pytest.mark.parametrize("solver", [GEMM, PATCH])
def test_a_tensor_past_32_bits_gets_wide_offsets_and_short_sums(solver):
    problem, target = conv("-n 240 -c 1024 -H 162 -W 92 -k 1024 -p 1 -q 1 -F 4", last=True), TARGETS["gfx942"]
    for params in solver.space(problem, target):
        (build,) = solver.plan(problem, target, params).builds
        macros = dict(build.defines)
        assert macros["OFFSET"] == "i64"
        assert not macros.get("BUFFER_LOADS")
        assert 240 * 162 * 92 / macros["SPLITS"] <= 32768


@pytest.mark.parametrize("direction", ["-F 1", *full("-F 2", "-F 4")])
@pytest.mark.parametrize(("arch", "layout"), [("sm_80", ""), ("gfx942", LAST)])
def test_tf32(arch, layout, direction, verify):
    verify("ConvImplicitGemm", f"conv --tf32 1 {EVEN} {direction} {layout}", arch, **tiling(64, 32, 16))


@FULL
@pytest.mark.parametrize(("arch", "flags"), [("sm_80", f"{STEM} -F 1"), ("gfx942", f"{EVEN} -F 2 {LAST}")])
def test_tf32_patches(arch, flags, verify):
    verify("ConvPatchGemm", f"conv --tf32 1 {flags}", arch)


@FULL
@pytest.mark.parametrize(
    ("arch", "flags", "params"),
    [
        ("sm_80", f"-c 40 -k 40 -F 1 {LAST}", box(features=48, chunks=5)),
        ("sm_80", f"-c 40 -k 40 -F 4 {LAST}", box(features=48, chunks=5)),
        ("gfx942", f"-c 24 -k 40 -F 4 {LAST}", box(features=48, chunks=3)),
        ("gfx942", f"-c 96 -k 48 -y 1 -F 2 {LAST}", box(features=96, chunks=6)),
        ("gfx1100", "-c 48 -k 48 -g 2 -F 1", box(features=32, chunks=3)),
    ],
)
def test_patches_of_the_exact_channel_counts(arch, flags, params, verify):
    verify("ConvPatchGemm", f"convfp16 -n 2 -H 6 -W 8 -p 1 -q 1 {flags}", arch, **params)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ConvImplicitGemm", f"{ODD} -F 2"),
        *(
            pytest.param(*case, marks=FULL)
            for case in [
                ("ConvImplicitGemm", f"{ODD} -F 4"),
                ("ConvPatchGemm", f"{ODD} -F 2"),
                ("ConvPatchGemm", f"{ODD} -F 4"),
                ("ConvStem", f"{STEM} -F 2"),
                ("ConvSmallGroups", "-n 2 -c 16 -H 6 -W 6 -k 16 -g 4 -F 4"),
            ]
        ),
    ],
)
def test_gfx90a_keeps_subnormal_gradients(name, flags, verify):
    verify(name, f"convfp16 {flags}", "gfx90a", full=True)


def test_the_imitation_of_gfx90a_flushes_subnormals(verify, monkeypatch):
    monkeypatch.setattr(matrix_cores, "subnormal_macros", lambda *_: {})
    with pytest.raises(AssertionError, match="elements are wrong"):
        verify("ConvImplicitGemm", f"convfp16 {ODD} -F 2", "gfx90a", full=True)


INSTRUCTIONS = {
    "gfx908": ("v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x8bf16", "v_mfma_i32_16x16x16i8"),
    "gfx90a": ("v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x16bf16_1k", "v_mfma_i32_16x16x16i8"),
    "gfx942": ("v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x16_bf16", "v_mfma_i32_16x16x32_i8"),
    "gfx950": ("v_mfma_f32_16x16x32_f16", "v_mfma_f32_16x16x32_bf16", "v_mfma_i32_16x16x64_i8"),
    "gfx1100": ("v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16", "v_wmma_i32_16x16x16_iu8"),
    "gfx1201": ("v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16", "v_wmma_i32_16x16x16_iu8"),
}
LAYER = "-n 64 -c 128 -H 28 -W 28 -k 128 -p 1 -q 1"
PASSES = [f"convfp16 {LAYER} -F 2", f"convbfp16 {LAYER} -F 4", f"convint8 {LAYER} -F 1"]


@FULL
@pytest.mark.parametrize("solver", [GEMM, PATCH])
@pytest.mark.parametrize("kind", range(len(PASSES)))
@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_amd_defaults_use_the_matrix_cores_and_wide_loads_and_do_not_spill(arch, kind, solver):
    problem, target = conv(PASSES[kind], last=True), TARGETS[arch]
    (build,) = solver.plan(problem, target, solver.space(problem, target)[0]).builds
    assembly = Clang.bundled().assembly(kernels.source(build, target), (*FLAGS, f"--offload-arch={arch}"))
    assert INSTRUCTIONS[arch][kind] in assembly
    assert re.search(r"(global|buffer)_load_(dwordx4|b128)", assembly)
    assert not re.search(r"flat_load", assembly)
    assert set(re.findall(r"\.private_segment_fixed_size: +(\d+)", assembly)) == {"0"}
    assert set(re.findall(r"\.vgpr_spill_count: +(\d+)", assembly)) == {"0"}


@FULL
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ConvImplicitGemm", f"{EVEN} -F 4 {LAST}"),
        ("ConvPatchGemm", f"{EVEN} -F 4 {LAST}"),
        ("ConvStem", f"{STEM} -F 4 {LAST}"),
        ("ConvSmallGroups", f"-n 2 -c 16 -H 6 -W 6 -k 16 -g 4 -F 4 {LAST}"),
    ],
)
def test_transposing_reads(name, flags, verify):
    verify(name, f"convfp16 {flags}", "gfx950")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "instruction"),
    [
        ({"to_lds": 1}, r"buffer_load_dwordx4 .* lds"),
        ({"to_lds": 0}, "ds_read_b64_tr_b16"),
        ({"mfma_32": 1}, "v_mfma_f32_32x32x16_f16"),
        ({"schedule": 1}, "s_setprio 1"),
        ({"schedule": 2}, "iglp_opt"),
    ],
)
def test_each_choice_is_offered_and_reaches_the_machine_code(choice, instruction):
    problem, target = conv(PASSES[0], last=True), TARGETS["gfx950"]
    params = next(params for params in GEMM.space(problem, target) if choice.items() <= params.items())
    (build,) = GEMM.plan(problem, target, params).builds
    assembly = Clang.bundled().assembly(kernels.source(build, target), (*FLAGS, "--offload-arch=gfx950"))
    assert re.search(instruction, assembly)


def test_buffer_loads_end_at_2_gib():
    def buffer_loads(batch):
        problem, target = conv(f"-n {batch} -c 256 -H 64 -W 64 -k 16 -F 1", last=True), TARGETS["gfx950"]
        (build,) = GEMM.plan(problem, target, tiling(to_lds=1)).builds
        return dict(build.defines)["BUFFER_LOADS"], dict(build.defines)["A_COPY"]

    assert [buffer_loads(1023), buffer_loads(1024)] == [(1, "TO_LDS"), (0, "HELD")]
