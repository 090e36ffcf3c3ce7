"""finfarm: compile, verify, time and store the fastest kernels for convolutions and norms."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finfarm.core import RefusedError
    from finfarm.jobs.api import find, prepare, run, tune
    from finfarm.jobs.bundle import Bundle
    from finfarm.jobs.results import Report, Result
    from finfarm.runtime.kernel import Kernel
    from finfarm.service.client.client import Client

__version__ = "0.2.0"
__all__ = ["Bundle", "Client", "Kernel", "RefusedError", "Report", "Result", "find", "prepare", "run", "tune"]

_HOMES = {
    "Bundle": "jobs.bundle",
    "Client": "service.client.client",
    "Kernel": "runtime.kernel",
    "RefusedError": "core",
    "Report": "jobs.results",
    "Result": "jobs.results",
    "find": "jobs.api",
    "prepare": "jobs.api",
    "run": "jobs.api",
    "tune": "jobs.api",
}


def __getattr__(name: str) -> Any:
    """Import an export on first use, so that `import finfarm` costs nothing."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
