"""Which kernel, if any, runs a problem. One table serves the process, as one set of operators does."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._prims_common import suggest_memory_format

from finfarm.backends import open_device
from finfarm.backends.base import DeviceInfo
from finfarm.core import DType, Problem, RefusedError
from finfarm.formats import command
from finfarm.runtime.bundle import Contents, Winner
from finfarm.runtime.kernel import Kernel, native_launcher
from finfarm.runtime.libraries import Torch

DTYPES = {torch.float32: DType.FP32, torch.float16: DType.FP16, torch.bfloat16: DType.BF16}
ROUTES = 4096  # the layer shapes whose passes are remembered

Pass = Callable[..., dict[str, torch.Tensor] | None]
"""Takes a problem's inputs by name. Gives its outputs, or None to leave this call to PyTorch."""

Found = tuple[Winner, Contents] | None
Names = Mapping[str, str] | None


class Terms(NamedTuple):
    """What PyTorch's settings say about a call."""

    must_repeat: bool
    tf32: bool = False  # PyTorch may round fp32 to TF32, and our true fp32 was never raced against that


def declined(**_: Any) -> None:
    """The pass of a problem that has no kernel."""


class File:
    def __init__(self, path: Path) -> None:
        self.name, self._contents = str(path.resolve()), Contents.read(path)
        self._winners = {winner.problem.key: winner for winner in self._contents.manifest.winners}

    def find(self, problem: Problem, device: DeviceInfo) -> Found:
        """A bundle for another arch is refused. One for a larger card of this arch gives what can run here."""
        if winner := self._winners.get(problem.key):
            self._contents.admit(device)
            with suppress(RefusedError):
                self._contents.admit(device, winner)
                return winner, self._contents
        return None


class Database:
    def __init__(self, location: str | os.PathLike[str] | None) -> None:
        from finfarm.jobs.api import opened  # a bundle's user never loads the database's modules

        self._store = opened(location)
        self.name = str(self._store)

    def find(self, problem: Problem, device: DeviceInfo) -> Found:
        from finfarm.jobs.exchange.bundling import pack

        card = (device.target.arch, device.target.num_cu, device.name)
        contents = pack(self._store, [each for each in self._store.served(problem) if each.card == card])
        return (contents.manifest.winners[0], contents) if contents else None


@dataclass(frozen=True, eq=False)
class Table:
    """The first source that knows a problem decides. A change makes a new table, so answers can be cached."""

    sources: tuple[File | Database, ...] = ()

    def adding(self, source: File | Database) -> "Table":
        return Table((source, *(other for other in self.sources if other.name != source.name)))

    def find(self, problem: Problem, place: torch.device, terms: Terms, names: Names = None) -> Pass:
        if terms.tf32 or place.type not in ("cpu", "cuda") or not self.sources:
            return declined
        device = "cpu" if place.type == "cpu" else f"{'amd' if torch.version.hip else 'nvidia'}:{place.index}"
        with Torch(device).selected():
            info = open_device(device).info
            found = next(filter(None, (source.find(problem, info) for source in self.sources)), None)
            if found is None or found[0].vendor_is_faster:
                return declined
            winner, contents = found
            if terms.must_repeat and not winner.plan.deterministic:
                return declined
            return Kernel(device, problem, winner.plan, [contents.binaries[d] for d in winner.objects], names)


class Recorder(Table):
    """Leaves every call to PyTorch, and notes its problem."""

    def __init__(self) -> None:
        super().__init__()
        self.commands: list[str] = []

    def find(self, problem: Problem, place: torch.device, terms: Terms, names: Names = None) -> Pass:
        return lambda **_: self.commands.append(command(problem))


table = Table()


def must_repeat() -> bool:
    """Whether the user has asked PyTorch for the same bits in every run."""
    return torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()


def needs_pytorch(dy: torch.Tensor) -> bool:
    """Whether a backward pass must have a second derivative, is watched, or gets a gradient with no memory."""
    return torch.is_grad_enabled() or dy._is_zerotensor() or torch._C._dispatch_isTensorSubclassLike(dy)


def launchers(*passes: Pass) -> list[Any] | None:
    """The passes as C++ launches them, with None for one that is declined. None if it cannot run them all."""
    found = [native_launcher(each) if isinstance(each, Kernel) else None for each in passes]
    usable = all(launcher or each is declined for launcher, each in zip(found, passes, strict=True))
    return found if usable and any(found) else None


def layout(*tensors: torch.Tensor) -> torch.memory_format:
    """PyTorch's rule: a layer works channels-last if any of these is."""
    formats = (suggest_memory_format(tensor) for tensor in tensors)
    return next((each for each in formats if each != torch.contiguous_format), torch.contiguous_format)


def outline(shape: torch.Size, strides: tuple[int, ...]) -> torch.Tensor:
    return torch.empty_strided(shape, strides, device="meta")
