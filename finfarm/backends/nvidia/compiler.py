"""Compile with NVRTC, which needs no driver, and read the cubin back."""

import ctypes
import io
import struct
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cuda.bindings import __version__ as bindings_version
from cuda.bindings import nvrtc
from elftools.elf.elffile import ELFFile

from finfarm.backends.base import CompileError, Compiler, Resources
from finfarm.core import Target

_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F  # attributes in the .nv.info section


@cache
def nvrtc_version() -> tuple[int, int]:
    """Loads NVRTC. With CUDA 12's bindings that is CUDA 12's, where installed, whose code runs on its drivers."""
    wheels = find_spec("nvidia")
    if bindings_version.startswith("12.") and wheels:
        for folder in wheels.submodule_search_locations or ():
            for library in Path(folder).glob("cuda_nvrtc/lib/libnvrtc*.so.12*"):
                if ".alt." not in library.name:
                    ctypes.CDLL(str(library))  # the bindings prefer one that is loaded already
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


class Nvrtc(Compiler):
    @property
    def toolchain(self) -> str:
        major, minor = nvrtc_version()
        return f"NVRTC {major}.{minor}"

    def compile(self, source: str, target: Target) -> bytes:
        arch = target.arch + ("a" if target.has("wgmma") else "")
        options = [
            f"--gpu-architecture={arch}".encode(),
            b"--std=c++20",
            b"--minimal",
            *([b"--no-cache"] if nvrtc_version() >= (12, 9) else []),  # older ones have no cache
            b"-default-device",
        ]
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
                raise CompileError(log.rstrip(b"\0").decode(errors="replace") or status.name)
            return _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def inspect(self, binary: bytes) -> tuple[str, tuple[Resources, ...]]:
        elf: Any = ELFFile(io.BytesIO(binary))
        shift = 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else 0
        symbols = elf.get_section_by_name(".symtab")
        facts: dict[str, dict[int, int]] = {}
        for attribute, symbol, value in _attributes(elf.get_section_by_name(".nv.info").data()):
            facts.setdefault(symbols.get_symbol(symbol).name, {})[attribute] = value
        kernels = []
        for name, found in sorted(facts.items()):
            if _REGISTER_COUNT in found:
                shared = elf.get_section_by_name(f".nv.shared.{name}")
                shared_bytes = shared["sh_size"] if shared else 0
                kernels.append(Resources(name, found[_REGISTER_COUNT], shared_bytes, found[_FRAME_SIZE]))
        return f"sm_{elf['e_flags'] >> shift & 0xFF}", tuple(kernels)


def _read(size_of: Any, read: Any, program: Any) -> bytes:
    buffer = bytearray(size_of(program)[1])
    read(program, buffer)
    return bytes(buffer)


def _attributes(info: bytes) -> Iterator[tuple[int, int, int]]:
    """Each record is a format, an attribute and 16 bits, which in format 4 give the size of a payload."""
    at = 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        if attribute in (_FRAME_SIZE, _REGISTER_COUNT):
            yield attribute, *struct.unpack_from("<II", info, at + 4)
        at += 4 + (size if form == 4 else 0)


def create() -> Compiler:
    return Nvrtc()
