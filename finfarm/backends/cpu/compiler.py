"""Kernels as shared libraries for this machine's processor."""

import platform
import re
from io import BytesIO

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from finfarm.backends.base import Compiler, Resources
from finfarm.backends.clang import Clang
from finfarm.core import RefusedError, Target

_MACHINE_FLAGS = {"x86_64": ("-mf16c",), "aarch64": ("-mno-outline-atomics",)}
_FLAGS = (
    *("-x", "c++", "-c", "-fPIC", "-fvisibility=hidden"),
    *("-fno-math-errno", "-fno-threadsafe-statics", "-fno-stack-protector"),
)
# A GPU faults on a misaligned access and a CPU doesn't, so the compiler adds the check.
_ALIGNMENT_CHECK = ("-fsanitize=alignment", "-fsanitize-minimal-runtime", "-fno-sanitize-recover=all")

# Every `extern __shared__` array, whatever its name, is one thread-local array of the largest size allowed.
_EXTERN_SHARED = re.compile(r"(?:\bextern\b[^;\n]*\b__shared__|__shared__ +extern)\b[^;\n]*\[ *\](?= *;)")
_DYNAMIC = "finfarm_extern_shared"
_DYNAMIC_DEFINITION = r"""
asm(".pushsection .tbss, \"awT\", %nobits; .p2align 4; .globl {name}; .type {name}, %tls_object;"
    "{name}: .zero {size}; .size {name}, {size}; .popsection");
"""


class CpuCompiler(Compiler):
    def __init__(self, machine: str) -> None:
        if machine not in _MACHINE_FLAGS:
            raise RefusedError(f"the CPU backend runs on x86_64 and aarch64, not on {machine}")
        self._machine = machine
        self._clang = Clang.bundled()
        self._flags = (f"--target={machine}-linux-gnu", *_MACHINE_FLAGS[machine], *_FLAGS, "-O2")

    @property
    def toolchain(self) -> str:
        return f"{self._clang.version} for {self._machine}"

    def compile(self, source: str, target: Target) -> bytes:
        source, arrays = _EXTERN_SHARED.subn(rf'\g<0> asm("{_DYNAMIC}")', source)
        if arrays:
            source += _DYNAMIC_DEFINITION.format(name=_DYNAMIC, size=target.shared_per_block)
        limit = f"-DSHARED_LIMIT={target.shared_per_block}"
        return self._clang.library(source, (*self._flags, *_ALIGNMENT_CHECK, limit))

    def compile_runtime(self, source: str) -> bytes:
        return self._clang.library(source, self._flags)

    def inspect(self, binary: bytes) -> tuple[str, tuple[Resources, ...]]:
        """The kernels of a file have one block of shared memory between them, and each reports all of it."""
        elf = ELFFile(BytesIO(binary))
        if elf["e_machine"] != f"EM_{self._machine.upper()}":
            return elf.get_machine_arch(), ()
        symbols = elf.get_section_by_name(".dynsym")
        assert isinstance(symbols, SymbolTableSection)
        dynamic = sum(symbol["st_size"] for symbol in symbols.get_symbol_by_name(_DYNAMIC) or ())
        shared = thread_local_bytes(elf) - dynamic
        return "cpu", tuple(
            Resources(symbol.name, 0, shared, 0)
            for symbol in symbols.iter_symbols()
            if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_shndx"] != "SHN_UNDEF"
        )


def thread_local_bytes(library: ELFFile) -> int:
    return sum(segment["p_memsz"] for segment in library.iter_segments("PT_TLS"))


def create() -> CpuCompiler:
    return CpuCompiler(platform.machine())
