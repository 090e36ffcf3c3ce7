"""Launching on PyTorch's tensors from C++, which takes a fraction of Python's host time.

PyTorch's C++ interface changes with each version, so the module is compiled on the user's machine, once.
"""

import fcntl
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
from finfarm.backends.base import block_shape
from finfarm.core import Role, Tensor
from finfarm.core.plan import WORKSPACE, Argument, Buffer, Clear, Launch, Scalar, Setting, TensorMap
from finfarm.runtime.libraries import Torch, torch_type
from finfarm.runtime.program import CTYPES, Program

_SOURCES = Path(__file__).parent
_ONE_LOAD = Lock()
_ANY_ADDRESS = 1 << 20  # a tensor map is encoded once, and given its true address at each launch


def module() -> Any:
    """None, with a warning, where it cannot be built or loaded. Python then launches."""
    with _ONE_LOAD:
        return _loaded()


@cache
def _loaded() -> Any:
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
    """Threads and processes that need it at the same time wait for the one that builds it."""
    torch = import_module("torch")
    sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
    versions = f"{torch.__version__} {torch.version.git_version} {sysconfig.get_config_var('SOABI')}"
    key = sha256(b"".join([versions.encode(), *map(Path.read_bytes, sources)])).hexdigest()
    folder = cache_folder() / "launchers" / key
    if library := _intact(folder):
        return library
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library := _intact(folder):
            return library
        print(f"finfarm: building its launcher for PyTorch {torch.__version__}, once", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _compile(Path(torch.__path__[0]), new := Path(scratch, "new.so"))
            return new.replace(folder / _name(new))


def _intact(folder: Path) -> Path | None:
    return next((each for each in folder.glob("*.so") if each.name == _name(each)), None)


def _compile(pytorch: Path, library: Path) -> None:
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++20", "-O1", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-Wfatal-errors"),
        *(f"-isystem{pytorch}/include", f"-isystem{sysconfig.get_path('include')}"),
        *(f"{_SOURCES}/module.cpp", "-o", str(library)),
        *(f"-L{pytorch}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    subprocess.run(command, check=True, capture_output=True, text=True)


def launcher(program: Program, tensors: Mapping[str, Tensor], library: Torch) -> Any:
    """launcher.h's Launcher, or None where Python must launch. `tensors` has the caller's names."""
    device, plan = program.device, program.plan
    if device.driver is None or (native := module()) is None:
        return None
    is_hip = device.info.target.platform == "amd"
    if is_hip and not device.driver.launch_cooperative and any(each.cooperative for each in plan.launches):
        return None  # this ROCm would leave the launch out of a captured graph, which Python checks for
    buffers, settings = [*(t.name for t in tensors.values()), WORKSPACE], list(program.scalars)

    def argument(arg: Argument) -> Any:
        match arg:
            case Scalar(ctype, value):
                return native.Argument(bytes(CTYPES[ctype](value)), -1, 0, -1)
            case Setting(name):
                return native.Argument(b"", -1, 0, settings.index(name))
            case Buffer(name, offset):
                return native.Argument(b"", -1 if name is None else buffers.index(name), offset, -1)
            case TensorMap(Buffer(name, offset)):
                return native.Argument(device.encode(arg, _ANY_ADDRESS), buffers.index(str(name)), offset, -1)

    def step(each: Launch | Clear) -> Any:
        if isinstance(each, Clear):
            return native.Step([argument(each.buffer)], each.nbytes, 0, 0, (0, 0, 0), (0, 0, 0), 0, False)
        shape = (each.grid, block_shape(each), each.shared_bytes, each.cooperative)
        handles = device.handles(program.modules[each.build], each)
        return native.Step([*map(argument, each.args)], 0, *handles, *shape)

    operands = [
        native.Operand(
            name, t.shape, t.strides, torch_type(t.dtype), t.role is not Role.OUT, t.role is not Role.IN
        )
        for name, t in tensors.items()
    ]
    with library.selected():
        device.activate()
        steps, defaults = [*map(step, plan.steps)], [*program.scalars.values()]
        return native.Launcher(
            native.Driver(device.driver),
            library.place,
            operands,
            defaults,
            steps,
            plan.workspace,
            plan.alignment,
        )
