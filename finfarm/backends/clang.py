"""Running clang and lld, which build for both the AMD and the CPU backend."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from finfarm.backends.base import CompileError
from finfarm.core import RefusedError

_FLAGS = (
    *("-std=c++17", "-nostdinc", "-fno-strict-aliasing", "-fno-exceptions", "-fno-rtti"),
    *("-Xclang", "-no-enable-noundef-analysis"),  # with it, clang 22 may drop the test in `a < b ? f(a) : 0`
)
_DEADLINE = 300  # seconds


@dataclass(frozen=True)
class Clang:
    """The commands that start the compiler and the linker."""

    compiler: tuple[str, ...]
    linker: tuple[str, ...]

    @staticmethod
    def bundled() -> "Clang":
        """The ones in the ziglang wheel."""
        package = find_spec("ziglang")
        if package is None or package.origin is None:
            raise RefusedError("compiling for AMD GPUs or the CPU needs clang: pip install ziglang")
        zig = str(Path(package.origin).with_name("zig"))
        return Clang((zig, "clang"), (zig, "ld.lld"))

    @cached_property
    def version(self) -> str:
        return _run([*self.compiler, "--version"]).splitlines()[0].split(" (")[0]

    def assembly(self, source: str, flags: Sequence[str]) -> str:
        return _run([*self.compiler, *_FLAGS, *flags, "-S", "-", "-o", "-"], source)

    def library(self, source: str, flags: Sequence[str], link_flags: Sequence[str] = ()) -> bytes:
        """Compile and link a shared library, which is also the form of an AMD code object."""
        with TemporaryDirectory(prefix="finfarm-") as folder:
            _run([*self.compiler, *_FLAGS, *flags, "-", "-o", f"{folder}/kernel.o"], source)
            _run([*self.linker, "-shared", *link_flags, f"{folder}/kernel.o", "-o", f"{folder}/kernel.so"])
            return Path(folder, "kernel.so").read_bytes()


def _run(command: list[str], source: str = "") -> str:
    try:
        done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8", timeout=_DEADLINE)
    except subprocess.TimeoutExpired:
        raise CompileError(f"the compiler was still running after {_DEADLINE} s") from None
    if done.returncode:
        raise CompileError(done.stderr or f"the compiler ended with status {done.returncode}")
    return done.stdout
