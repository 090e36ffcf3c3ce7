"""Compilers and devices. Each platform's package is imported on first use.

A platform's package has `compiler.create() -> Compiler`, `device.count() -> int`, `device.describe(index) -> Chip`
and `device.create(index) -> Device`. `count` is 0 where there is no such GPU, and raises RefusedError with the
reason where there is one that cannot be used.
"""

import logging
import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import platformdirs

from finfarm.backends.base import WSL_GPU, CodeObject, CompileError, Compiler, Device, DeviceError
from finfarm.core import TARGETS, RefusedError, Target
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


class Survey(NamedTuple):
    usable: list[str]  # names such as "amd:0"
    passed_over: list[str]  # the reasons why the others are not


def survey() -> Survey:
    """This machine's GPUs. A processor's own graphics are passed over where there is a card."""
    cards: list[str] = []
    integrated: list[str] = []
    reasons = []
    for platform in ("amd", "nvidia"):
        devices = import_module(f"finfarm.backends.{platform}.device")
        try:
            chips = {f"{platform}:{index}": devices.describe(index) for index in range(devices.count())}
        except (RefusedError, DeviceError) as error:
            reasons.append(str(error))
            continue
        for name, chip in chips.items():
            if (arch := chip.arch.partition(":")[0]) in TARGETS:
                (integrated if chip.integrated else cards).append(name)
            else:
                reasons.append(
                    f"{name} is a {arch}, which finfarm does not support. Set FINFARM_DEVICE=cpu to work without it"
                )
    if cards:
        reasons += (
            f"{name} is the processor's own GPU; FINFARM_DEVICE={name} uses it" for name in integrated
        )
    return Survey(cards or integrated, reasons)


def device_names() -> list[str]:
    """This machine's usable GPUs, such as "amd:0", or ["cpu"] if it has none. FINFARM_DEVICE names one instead."""
    if chosen := os.environ.get("FINFARM_DEVICE"):
        return [chosen]
    usable, passed_over = survey()
    if passed_over and not usable:
        raise RefusedError("; ".join(passed_over))
    if WSL_GPU.exists() and not usable:
        logging.getLogger("finfarm").warning(
            "finfarm uses the CPU: WSL offers a GPU, but neither ROCm nor NVIDIA's driver is there to run it. "
            "FINFARM_DEVICE=cpu ends this warning"
        )
    return usable or ["cpu"]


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
