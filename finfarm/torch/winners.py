"""Which kernel, if any, runs a problem. One list of sources serves the process, as one set of operators does."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch

from finfarm.backends import open_device
from finfarm.backends.base import DeviceInfo
from finfarm.core import Problem, RefusedError
from finfarm.core.signature import command
from finfarm.operations.epilogue import NO_EPILOGUE, Epilogue
from finfarm.runtime.bundle import Contents, Winner
from finfarm.runtime.kernel import Kernel
from finfarm.runtime.libraries import Torch
from finfarm.torch.coverage import NOT_TUNED, Row

if TYPE_CHECKING:
    from finfarm.jobs.find.run import TunedLayer
    from finfarm.jobs.resizing import Resizer

Found = tuple[Winner, Contents] | None
Location = str | os.PathLike[str] | None


class File:
    def __init__(self, path: Path, name: str | None = None) -> None:
        self.name, self._contents = name or str(path.resolve()), Contents.read(path)
        self._winners = {winner.problem.key: winner for winner in self._contents.manifest.winners}

    def find(self, problem: Problem, device: DeviceInfo) -> Found:
        """A bundle for another arch is refused. One for a larger card of this arch gives what can run here."""
        return self._admitted(self._winners.get(problem.key), device)

    def find_resized(self, problem: Problem, device: DeviceInfo) -> Found:
        manifest = self._contents.manifest
        if not manifest.dynamic or manifest.arch != device.target.arch:
            return None
        return self._admitted(self._resizer.winner(problem), device)

    def _admitted(self, winner: Winner | None, device: DeviceInfo) -> Found:
        if winner:
            self._contents.admit(device)
            with suppress(RefusedError):
                self._contents.admit(device, winner)
                return winner, self._contents
        return None

    @cached_property
    def _resizer(self) -> "Resizer":
        from finfarm.jobs.resizing import Resizer

        return Resizer(self._contents)


class Database:
    """A layer that has dynamic winners is read once, so that its new sizes need no query."""

    def __init__(self, location: Location) -> None:
        from finfarm.db.connection import locate  # a bundle's user never loads the database's modules
        from finfarm.jobs.api import opened
        from finfarm.jobs.find.run import tuned_layer

        self._store = partial(opened, locate(location))
        self.name = str(self._store())
        self._read = cache(lambda layer, device: tuned_layer(self._store(), layer, device))

    def find(self, problem: Problem, device: DeviceInfo) -> Found:
        from finfarm.jobs.exchange.bundling import pack

        if (layer := self._layer(problem, device)) and layer.is_new(problem):
            return None
        store, card = self._store(), (device.target.arch, device.target.num_cu, device.name)
        contents = pack(store, [each for each in store.served(problem) if each.card == card])
        return (contents.manifest.winners[0], contents) if contents else None

    def find_resized(self, problem: Problem, device: DeviceInfo) -> Found:
        layer = self._layer(problem, device)
        return (
            (winner, layer.resizer.contents) if layer and (winner := layer.resizer.winner(problem)) else None
        )

    def _layer(self, problem: Problem, device: DeviceInfo) -> "TunedLayer | None":
        from finfarm.jobs.resizing import layer_of

        return self._read(layer_of(problem), device)


Source = File | Database

sources: list[Source] = []
"""The first that knows a problem decides."""


def source(db: Location, bundle: Location) -> Source:
    if db is not None and bundle is not None:
        raise RefusedError("give a database or a bundle, not both")
    return Database(db) if bundle is None else File(Path(bundle))


def add(new: Source) -> None:
    """Put a source first, and look every problem up afresh."""
    sources[:] = [new, *(other for other in sources if other.name != new.name)]
    _find.cache_clear()


def device_name(place: torch.device) -> str:
    return "cpu" if place.type == "cpu" else f"{'amd' if torch.version.hip else 'nvidia'}:{place.index}"


@cache
def device_info(device: str) -> DeviceInfo:
    with Torch.on(device).selected():
        return open_device(device).info


@lru_cache(4096)
def _find(problem: Problem, device: str) -> Found:
    """Any source's winner for this very size comes before a dynamic winner of another size."""
    finders = [each.find for each in sources] + [each.find_resized for each in sources]
    return next(filter(None, (find(problem, device_info(device)) for find in finders)), None)


class Call(Protocol):
    """A layer on one shape of input."""

    @property
    def flops(self) -> int: ...

    def problem(self, part: str, epilogue: Epilogue) -> Problem:
        """That of one of its passes. Raises RefusedError, with the reason, if it has none."""


@dataclass(frozen=True)
class Choice:
    """Whose kernel runs one pass: finfarm's, unless there is a `reason`."""

    what: str  # the problem's command, or else a description
    flops: int
    reason: str | None
    problem: Problem | None = None
    epilogue: Epilogue = NO_EPILOGUE
    found: Found = None

    def __bool__(self) -> bool:
        return self.reason is None

    def kernel(self, place: torch.device) -> Kernel:
        assert self.found and self.problem
        (winner, contents), device = self.found, device_name(place)
        with Torch.on(device).selected():
            return Kernel(device, self.problem, winner.plan, contents.code_of(winner))

    def row(self, layer: str) -> Row:
        if not self.found:
            return Row(layer, self.what, self.flops, 0, None, self.reason, None, None)
        winner = self.found[0]
        solver = _label(winner) if self else None
        return Row(layer, self.what, self.flops, 0, solver, self.reason, winner.time_ms, winner.vendor_ms)


def _label(winner: Winner) -> str:
    if winner.verified:
        return winner.solver
    return f"{winner.solver} ({'not verified on this size' if winner.tuned_as else 'unverified'})"


def choose(call: Call, part: str, place: torch.device, *epilogues: Epilogue) -> Choice:
    """The winner under the first of these epilogues that has one, or else why the first has none."""
    choices = (_choice(call, part, place, epilogue) for epilogue in epilogues or [NO_EPILOGUE])
    first = next(choices)
    return first or next(filter(None, choices), first)


def left(call: Call, part: str, reason: str) -> Choice:
    return Choice(f"{call}, {part}", call.flops, reason)


def _choice(call: Call, part: str, place: torch.device, epilogue: Epilogue) -> Choice:
    if place.type not in ("cpu", "cuda"):
        return left(call, part, f"there are no kernels for {place.type}")
    try:
        problem = call.problem(part, epilogue)
    except RefusedError as error:
        return left(call, part, str(error))
    found, reason = _find(problem, device_name(place)), None
    if found is None:
        reason = NOT_TUNED
    elif found[0].vendor_is_faster:
        reason = "the vendor's kernel is faster"
    elif must_repeat() and not found[0].plan.deterministic:
        reason = "the winner is not deterministic"
    return Choice(command(problem), problem.flops, reason, problem, epilogue, found)


def must_repeat() -> bool:
    """Whether the user has asked PyTorch for the same bits in every run."""
    return torch.are_deterministic_algorithms_enabled() or bool(torch.backends.cudnn.deterministic)
