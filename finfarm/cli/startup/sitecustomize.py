"""`finfarm exec` puts this folder on PYTHONPATH, so every Python process under it runs this file as it starts.

It waits for the process to import torch, and costs one that never does almost nothing.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType


class _TorchWatcher:
    _searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_start(module: ModuleType) -> None:
                load(module)
                _start()

            spec.loader.exec_module = load_and_start  # type: ignore[method-assign]
        return spec


def _start() -> None:
    if sys.argv[0] == "-c" and "finfarm.backends.child" in sys.modules:
        return  # a tuner's process, whose baseline must be PyTorch's own kernels
    try:
        everywhere = import_module("finfarm.torch.everywhere")
    except ImportError as error:
        print(f"finfarm: {sys.executable} runs on PyTorch's own kernels: {error}", file=sys.stderr)
    else:
        everywhere.start()


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if folder != here])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TorchWatcher())
    _run_hidden_sitecustomize()
