"""Which HIP runtime a process uses. There must be just one, since each refuses another's streams."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


@cache
def path() -> str:
    """PyTorch's own runtime, even before PyTorch is imported, unless only another one is loaded already.

    Without either it is the one that hip-python finds.
    """
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    loaded = [Path(file) for file in mapped if Path(file).name.startswith("libamdhip64.so")]
    torch = find_spec("torch")
    folders = (torch and torch.submodule_search_locations) or ()
    bundled = [
        file.resolve() for folder in folders for file in sorted(Path(folder).glob("lib/libamdhip64.so*"))
    ]
    for choices in ([file for file in bundled if file in loaded], loaded, bundled):
        if choices:
            return str(choices[0])
    return os.fsdecode(_paths().get_library_path("amdhip64"))


@cache
def bindings() -> Any:
    """hip-python, bound to `path`. It asks for the library's path at its first call, and has no setting for it."""
    hip, paths, chosen = import_module("rocm.bindings.hip"), _paths(), os.fsencode(path())
    search, paths.get_library_path = paths.get_library_path, lambda _: chosen
    try:
        hip.hipRuntimeGetVersion()
    finally:
        paths.get_library_path = search
    return hip


def _paths() -> Any:
    return import_module("rocm.bindings.util.paths")
