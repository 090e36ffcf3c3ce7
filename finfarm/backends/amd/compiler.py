"""AMDGPU code objects from clang, with no ROCm installed."""

import os
import shutil
from io import BytesIO
from pathlib import Path

import msgpack
from elftools.elf.elffile import ELFFile

from finfarm.backends.base import Compiler, Resources
from finfarm.backends.clang import Clang
from finfarm.core import RefusedError, Target

FLAGS = (
    *("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output"),
    *("-nogpuinc", "-nogpulib", "-fdeclspec", "-O3"),
    "-mcode-object-version=5",  # version 6 needs ROCm 6.3
    "-fuse-cuid=none",  # the same source gives the same bytes
    "-munsafe-fp-atomics",  # the hardware's float adds, which are right for hipMalloc's memory
)
_OBJECT = ("-S", "-Xclang", "-emit-obj")  # with -c, clang would look for a linker of its own
_METADATA_NOTE = ("AMDGPU", 32)


class AmdCompiler(Compiler):
    def __init__(self, clang: Clang) -> None:
        self._clang = clang

    @property
    def toolchain(self) -> str:
        return self._clang.version

    def compile(self, source: str, target: Target) -> bytes:
        # An empty arch would build for gfx906 in silence.
        if Target.parse(target.id).platform != "amd":
            raise RefusedError(f"{target.id} is not an AMD target")
        flags = (*FLAGS, *_OBJECT, f"--offload-arch={target.id}")
        return self._clang.library(source, flags, ("--no-undefined",))

    def inspect(self, binary: bytes) -> tuple[str, tuple[Resources, ...]]:
        (metadata,) = (
            msgpack.unpackb(note["n_descdata"])
            for segment in ELFFile(BytesIO(binary)).iter_segments("PT_NOTE")
            for note in segment.iter_notes()  # type: ignore[attr-defined]
            if (note["n_name"], note["n_type"]) == _METADATA_NOTE
        )
        arch = metadata["amdhsa.target"].removeprefix("amdgcn-amd-amdhsa--").partition(":")[0]
        fields = (".name", ".vgpr_count", ".group_segment_fixed_size", ".private_segment_fixed_size")
        return arch, tuple(Resources(*map(kernel.get, fields)) for kernel in metadata["amdhsa.kernels"])


def create() -> AmdCompiler:
    """With the clang that FINFARM_AMD_CLANG names, or else the bundled one."""
    named = os.environ.get("FINFARM_AMD_CLANG")
    if not named:
        return AmdCompiler(Clang.bundled())
    clang = shutil.which(named)
    if clang is None:
        raise RefusedError(f"FINFARM_AMD_CLANG names {named!r}, which is not a program")
    linker = Path(clang).resolve().with_name("ld.lld")
    if not linker.is_file():
        raise RefusedError(f"FINFARM_AMD_CLANG names {named!r}, but there is no {linker} beside it")
    return AmdCompiler(Clang((clang,), (str(linker),)))
