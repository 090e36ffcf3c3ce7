"""Launching on PyTorch's tensors from C++, which takes a fraction of Python's host time.

PyTorch's C++ interface changes with each version, so the module is compiled on the user's machine, once.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from threading import Lock
from typing import Any

from finfarm.backends import cache_folder
from finfarm.core import Role, Tensor
from finfarm.core.plan import WORKSPACE, Argument, Buffer, Clear, Launch, Scalar, Setting, TensorMap
from finfarm.runtime.libraries import Torch, torch_type
from finfarm.runtime.program import CTYPES, Program

_SOURCES = Path(__file__).parent
_ONE_BUILD = Lock()
_ANY_ADDRESS = 1 << 20  # a tensor map is encoded once, and given its true address at each launch


@cache
def module() -> Any:
    """None, with a warning, where it cannot be built or loaded. Python then launches."""
    try:
        spec = spec_from_file_location("finfarm_native", _built())
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(native := module_from_spec(spec))
    except (OSError, ImportError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        warnings.warn(f"finfarm's calls are slower without its C++ launcher: {reason}", stacklevel=1)
        return None
    return native


def _name(library: Path) -> str:
    """A library is named after its bytes, because loading a damaged one can kill the process."""
    return f"{sha256(library.read_bytes()).hexdigest()}.so"


def _built() -> Path:
    torch = import_module("torch")
    home, sources = Path(torch.__path__[0]), sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
    versions = f"{torch.__version__} {torch.version.git_version} {sysconfig.get_config_var('SOABI')}"
    key = sha256(b"".join([versions.encode(), *map(Path.read_bytes, sources)])).hexdigest()
    shelf = cache_folder() / "launchers" / key
    library = next((each for each in shelf.glob("*.so") if each.name == _name(each)), None)
    if library is None:
        print(f"finfarm: building its launcher for PyTorch {torch.__version__}, once", file=sys.stderr)
        shelf.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=shelf) as folder:
            command = [
                *shlex.split(os.environ.get("CXX", "c++")),
                *(
                    "-std=c++20",
                    "-O1",
                    "-DNDEBUG",
                    "-shared",
                    "-fPIC",
                    "-fvisibility=hidden",
                    "-Wfatal-errors",
                ),
                *(f"-isystem{home}/include", f"-isystem{sysconfig.get_path('include')}"),
                *(f"{_SOURCES}/module.cpp", "-o", f"{folder}/new.so"),
                *(f"-L{home}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"),
            ]
            subprocess.run(command, check=True, capture_output=True, text=True)
            new = Path(folder, "new.so")
            library = new.replace(shelf / _name(new))
    return library


def launcher(program: Program, tensors: Mapping[str, Tensor], library: Torch) -> Any:
    """launcher.h's Launcher, or None where Python must launch. `tensors` has the caller's names."""
    device, plan = program.device, program.plan
    with _ONE_BUILD:
        if device.driver is None or (native := module()) is None:
            return None
    buffers = [*(t.name for t in tensors.values()), WORKSPACE]

    def argument(arg: Argument) -> Any:
        match arg:
            case Scalar(ctype, value):
                return native.Argument(bytes(CTYPES[ctype](value)), -1, 0, "")
            case Setting(name):
                return native.Argument(bytes(CTYPES["float"](program.scalars[name])), -1, 0, name)
            case Buffer(name, offset):
                return native.Argument(b"", -1 if name is None else buffers.index(name), offset, "")
            case TensorMap(Buffer(name, offset)):
                return native.Argument(device.encode(arg, _ANY_ADDRESS), buffers.index(str(name)), offset, "")

    def step(each: Launch | Clear) -> Any:
        if isinstance(each, Clear):
            return native.Step([argument(each.buffer)], 0, 0, each.nbytes)
        return native.Step([*map(argument, each.args)], *device.handles(program.modules[each.build], each), 0)

    operands = [
        native.Operand(
            name, t.shape, t.strides, torch_type(t.dtype), t.role is not Role.OUT, t.role is not Role.IN
        )
        for name, t in tensors.items()
    ]
    with library.selected():
        device.activate()
        steps = [*map(step, plan.steps)]
        return native.Launcher(
            native.Driver(device.driver), library.place, operands, steps, plan.workspace, plan.alignment
        )
