from dataclasses import replace

import pytest

from finfarm import backends, kernels
from finfarm.backends.base import CodeObject, CompileError
from finfarm.backends.clang import Clang
from finfarm.core import TARGETS
from finfarm.core.plan import Build
from finfarm.tuning.compiler import CompilePool, FolderCache
from finfarm.tuning.records import Measurement, Verdict

BUILD = Build("two.hip", source="KERNEL one(float* y) { *y = 1; }\nKERNEL two(float* y) { *y = 2; }")


def test_the_cache_serves_a_build_again_unless_it_is_damaged(tmp_path):
    cache = FolderCache(tmp_path)
    with CompilePool(cache, workers=1) as pool:
        code = pool.submit(BUILD, TARGETS["sm_86"]).result()
        assert (code.arch, {used.kernel for used in code.kernels}) == ("sm_86", {"one", "two"})
        (file,) = tmp_path.iterdir()
        cache.put(file.name, replace(code, toolchain="from the cache"))
    with CompilePool(cache, workers=1) as pool:
        assert pool.submit(BUILD, TARGETS["sm_86"]).result().toolchain == "from the cache"
    file.write_bytes(file.read_bytes()[:-1])
    assert cache.get(file.name) is None


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not cached"):
        FolderCache(tmp_path / "file/objects").put("key", CodeObject(b"", "cpu", (), ""))


def test_an_object_for_another_arch_is_rejected(monkeypatch):
    tool = backends.compiler("amd")
    source = kernels.source(BUILD, TARGETS["gfx906"])
    binary = tool.compile(source, TARGETS["gfx906"])
    monkeypatch.setattr(tool, "compile", lambda *_: binary)
    with pytest.raises(CompileError, match="built for gfx906 when asked for gfx908"):
        backends.compile_source(source, TARGETS["gfx908"])


def test_spills_and_shared_memory_are_read_from_a_cubin():
    source = """extern "C" __global__ void k(float* p, int i) {
        __shared__ float s[1000]; float a[100];
        for (int j = 0; j < i; j++) a[j] = s[j] = p[j];
        __syncthreads(); p[0] = a[i / 2] + s[threadIdx.x]; }"""
    (used,) = backends.compile_source(source, TARGETS["sm_80"]).kernels
    assert (used.shared_bytes, used.spill_bytes) == (4000, 400)


@pytest.mark.parametrize(
    ("script", "outside"),
    [
        ("kill -9 $$", True),
        ('echo "int x;" | "$0" "$1" -xc -S - -o - >/dev/full', True),
        ('echo "int x" | "$0" "$1" -xc -S - -o -', False),
    ],
)
def test_a_killed_compiler_and_a_full_disk_are_outside_causes(script, outside):
    clang = Clang(("sh", "-c", script, *Clang.bundled().compiler), ())
    with pytest.raises(CompileError) as error:
        clang.assembly("", [])
    assert Measurement(Verdict.COMPILE_ERROR, evidence=str(error.value)).outside_cause == outside
