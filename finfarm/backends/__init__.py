"""Compilers and devices. Each platform's package is imported on first use.

A platform's package has `compiler.create() -> Compiler`, `device.count() -> int` and
`device.create(index) -> Device`. `count` is 0 where there is no such GPU, and raises RefusedError with the
reason where there is one that cannot be used.
"""

import os
from functools import cache
from importlib import import_module
from pathlib import Path

import platformdirs

from finfarm.backends.base import CodeObject, CompileError, Compiler, Device
from finfarm.core import RefusedError, Target
from finfarm.core.target import Platform


@cache
def compiler(platform: Platform) -> Compiler:
    found: Compiler = import_module(f"finfarm.backends.{platform}.compiler").create()
    return found


def compile_source(source: str, target: Target) -> CodeObject:
    """Compile, then check that the code object really is for the target."""
    tool = compiler(target.platform)
    binary = tool.compile(source, target)
    arch, kernels = tool.inspect(binary)
    wanted = "cpu" if target.platform == "cpu" else target.arch
    if arch != wanted:
        raise CompileError(f"{tool.toolchain} built for {arch} when asked for {wanted}")
    return CodeObject(binary, arch, kernels, tool.toolchain)


def cache_folder() -> Path:
    """Where compiled things are kept. It can be deleted at any time."""
    return Path(os.environ.get("FINFARM_CACHE") or platformdirs.user_cache_dir("finfarm"))


def device_names() -> list[str]:
    """This machine's GPUs, such as "amd:0", or ["cpu"] if it has none. FINFARM_DEVICE names one instead."""
    if chosen := os.environ.get("FINFARM_DEVICE"):
        return [chosen]
    gpus: list[str] = []
    unusable = None
    for platform in ("amd", "nvidia"):
        try:
            count = import_module(f"finfarm.backends.{platform}.device").count()
            gpus += (f"{platform}:{index}" for index in range(count))
        except RefusedError as error:  # such as a processor's own graphics, beside a card that works
            unusable = error
    if unusable and not gpus:
        raise unusable
    return gpus or ["cpu"]


def default_device() -> str:
    """The first of `device_names`. The machine is searched once, since `find` asks at every call."""
    return os.environ.get("FINFARM_DEVICE") or _first_found()


@cache
def _first_found() -> str:
    return device_names()[0]


def open_device(name: str | None = None) -> Device:
    """The device with one of `device_names`; by default the first."""
    platform, _, index = (name or default_device()).partition(":")
    if platform not in ("amd", "nvidia", "cpu") or not (index or "0").isdecimal():
        raise RefusedError(f"unknown device {name!r}: use cpu, amd:N or nvidia:N")
    return _opened(platform, int(index or 0))


@cache
def _opened(platform: str, index: int) -> Device:
    """Once, however it was named: a second CPU would load a runtime that the kernels do not link against."""
    device: Device = import_module(f"finfarm.backends.{platform}.device").create(index)
    return device
