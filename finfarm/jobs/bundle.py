"""`finfarm.Bundle`: running from a bundle. It never imports the database, and the solvers only to plan a new size."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finfarm.backends import default_device, open_device
from finfarm.core import Problem, RefusedError
from finfarm.core.signature import UnknownProblem
from finfarm.formats import Request, parse_problem
from finfarm.runtime.bundle import Contents
from finfarm.runtime.kernel import Kernel, run_once


class Bundle:
    """The file that `finfarm export --format bundle` wrote. Opening it checks its hashes and needs no device."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._contents = Contents.read(Path(path))
        self._winners = {winner.problem.key: winner for winner in self._contents.manifest.winners}

    @property
    def arch(self) -> str:
        return self._contents.manifest.arch

    @property
    def commands(self) -> list[str]:
        """The problems that it has a kernel for."""
        return [winner.problem.command for winner in self._winners.values()]

    @property
    def unverified(self) -> list[str]:
        """Those of `commands` whose kernels were predicted, and never checked on their shapes."""
        return [winner.problem.command for winner in self._winners.values() if not winner.verified]

    def prepare(self, command: str | Problem, *, device: str | None = None) -> Kernel:
        """As `finfarm.prepare`. A problem is refused if the bundle lacks it and no dynamic winner can run it."""
        (key, names), device = self._identify(command), device or default_device()
        winner = self._winners.get(key)
        self._contents.admit(open_device(device).info, winner)
        if winner is None and self._contents.manifest.dynamic:
            from finfarm.jobs.resizing import resized_winner

            winner = resized_winner(self._contents.manifest, one_request(command).problem)
        if winner is None:
            raise RefusedError(f"this bundle has no kernel for {key}")
        binaries = [self._contents.binaries[digest] for digest in winner.objects]
        return Kernel(device, UnknownProblem(winner.problem), winner.plan, binaries, names)

    def run(self, command: str | Problem, **inputs: Any) -> dict[str, Any]:
        """As `finfarm.run`."""
        return run_once(lambda device: self.prepare(command, device=device), inputs)

    def _identify(self, command: str | Problem) -> tuple[str, Mapping[str, str]]:
        """The key, and the caller's names for the tensors. A stored command or key needs no operation to read it."""
        for winner in self._winners.values():
            if command in (winner.problem.command, winner.problem.key):
                return winner.problem.key, {}
        request = one_request(command)
        return request.problem.key, request.names


def one_request(command: str | Problem) -> Request:
    if isinstance(command, Problem):
        return Request(command, command.key)
    request, *others = parse_problem(command)
    if others:
        raise RefusedError(
            f"this command has {1 + len(others)} problems and a kernel runs one: give -F 1, 2 or 4"
        )
    return request
