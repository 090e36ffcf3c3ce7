from dataclasses import replace

import pytest

from finfarm import backends, kernels
from finfarm.backends.amd import compiler
from finfarm.backends.base import CompileError
from finfarm.backends.clang import Clang
from finfarm.core import RefusedError, Target
from finfarm.core.plan import Build

# EF_AMDGPU_MACH, the low byte of an ELF header's flags: what the runtime's loader goes by.
MACHINES = {
    **{"gfx900": 0x2C, "gfx906": 0x2F, "gfx908": 0x30, "gfx90a": 0x3F, "gfx942": 0x4C, "gfx950": 0x4F},
    **{"gfx1030": 0x36, "gfx1031": 0x37, "gfx1100": 0x41, "gfx1101": 0x46, "gfx1102": 0x47},
    **{"gfx1010": 0x33, "gfx1011": 0x34, "gfx1012": 0x35, "gfx1013": 0x42, "gfx1032": 0x38, "gfx1033": 0x39},
    **{"gfx1034": 0x3E, "gfx1035": 0x3D, "gfx1036": 0x45, "gfx1103": 0x44, "gfx1152": 0x55, "gfx1153": 0x58},
    **{"gfx1150": 0x43, "gfx1151": 0x4A, "gfx1200": 0x48, "gfx1201": 0x4E},
}
DIALECT = r"""
KERNEL BOUNDS(256, 2) everything(float* data, double* wide, u32* counter, bfloat16* narrowed) {
    __shared__ Vec<float, 4> staged[256];
    copy_async(&staged[threadIdx.x], (Vec<float, 4>*)data + blockIdx.y * blockDim.x, gridDim.z > 1);
    copy_commit(), copy_wait<0>(), __syncthreads(), wave_sync();
    atomic_add(data, wave_sum(square_root(staged[255 - threadIdx.x][1])) + *(half*)dynamic_shared());
    atomic_add(wide, square_root(wide[1]));
    __threadfence();
    wait_for(counter, gridDim.x);
    store_streaming((Vec<bfloat16, 4>*)narrowed, narrow<bfloat16>(staged[1]));
}
KERNEL BOUNDS(64, 1) indexed(volatile int* data) {
    int own[200];
    for (int i = 0; i < 200; i++) own[i] = data[i];
    data[0] = own[data[1]];
}
"""


def build(target, source=DIALECT):
    return backends.compile_source(kernels.source(Build("prelude/cpu_tensor_map.h"), target) + source, target)


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(arch, marks=[] if arch in ("gfx90a", "gfx1201") else pytest.mark.slow)
        for arch in MACHINES
    ],
)
def test_the_dialect_compiles_and_is_read_back(arch):
    code = build(Target.parse(arch))
    everything, indexed = code.kernels
    assert (code.arch, code.binary[48]) == (arch, MACHINES[arch])
    assert (everything.kernel, everything.shared_bytes, everything.spill_bytes) == ("everything", 4096, 0)
    assert 0 < everything.registers < 64
    assert indexed.spill_bytes >= 800


def test_modes_reach_the_code_object_and_the_bytes_repeat():
    first, second = (build(Target.parse("gfx908:sram-ecc+:xnack-"), "KERNEL nothing() {}") for _ in range(2))
    assert first.binary[49] == 0b1110  # sramecc on, xnack off
    assert first.binary == second.binary


@pytest.mark.parametrize("arch", ["", "gfx908 -O0", "sm_90"])
def test_a_bad_arch_never_reaches_clang(arch):
    with pytest.raises(RefusedError):
        compiler.AmdCompiler(Clang(("absent",), ("absent",))).compile(
            "", replace(Target.parse("gfx908"), arch=arch)
        )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("KERNEL k() { nonsense; }", "undeclared identifier 'nonsense'"),
        ("__device__ void absent(); KERNEL k() { absent(); }", "undefined .*symbol"),
    ],
)
def test_an_error_carries_the_log(source, message):
    with pytest.raises(CompileError, match=message):
        build(Target.parse("gfx942"), source)


def test_a_named_clang_is_used_with_the_linker_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FINFARM_AMD_CLANG", str(tmp_path / "clang"))
    bundled = Clang.bundled()
    for name, command, missing in [
        ("clang", bundled.compiler, "not a program"),
        ("ld.lld", bundled.linker, "ld.lld"),
    ]:
        with pytest.raises(RefusedError, match=missing):
            compiler.create()
        (tmp_path / name).write_text(f'#!/bin/sh\ntouch "$0.used"\nexec "{command[0]}" {command[1]} "$@"\n')
        (tmp_path / name).chmod(0o755)
    tool = compiler.create()
    binary = tool.compile('extern "C" __attribute__((global)) void k() {}', Target.parse("gfx1100"))
    assert tool.inspect(binary)[0] == "gfx1100"
    assert {path.name for path in tmp_path.glob("*.used")} == {"clang.used", "ld.lld.used"}


def test_the_condition_of_a_call_survives():
    """clang 22 infers `tile < 65` inside the function, moves the call above the test, and then drops the test."""
    text = """
    DEVICE u32 rows_of(u32 tile) { return lesser<u32>(1029 - tile * 16, 16); }
    KERNEL rows(u32* out) {
        auto put = [&](u32 tile) { out[tile] = tile < 65 ? rows_of(tile) : 0; };
        put(blockIdx.x), put(blockIdx.y);
    }"""
    source = kernels.source(Build("rows.hip", source=text), Target.parse("gfx1100"))
    assert Clang.bundled().assembly(source, (*compiler.FLAGS, "--offload-arch=gfx1100")).count("s_cmp") == 2
