"""`finfarm.Bundle`: running from a bundle. Nothing here imports the database or the solvers."""

import os
from pathlib import Path
from typing import Any

from finfarm.backends import default_device, open_device
from finfarm.formats import Request, command, parse_problem
from finfarm.problems import RefusedError
from finfarm.runtime.bundle import Contents
from finfarm.runtime.kernel import Kernel, run_once


class Bundle:
    """The file that `finfarm export --format bundle` wrote. Opening it checks its hashes and needs no device."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._contents = Contents.read(Path(path))
        self._winners = {winner.problem: winner for winner in self._contents.manifest.winners}

    @property
    def arch(self) -> str:
        return self._contents.manifest.arch

    @property
    def commands(self) -> list[str]:
        """The problems that it has a kernel for."""
        return [command(problem) for problem in self._winners]

    def prepare(self, command: str, *, device: str | None = None) -> Kernel:
        """As `finfarm.prepare`. A problem that the bundle lacks is refused."""
        request, device = one_request(command), device or default_device()
        winner = self._winners.get(request.problem)
        self._contents.admit(open_device(device).info, winner)
        if winner is None:
            raise RefusedError(f"this bundle has no kernel for {request.problem.key}")
        binaries = [self._contents.binaries[digest] for digest in winner.objects]
        return Kernel(device, request.problem, winner.plan, binaries, request.names)

    def run(self, command: str, **inputs: Any) -> dict[str, Any]:
        """As `finfarm.run`."""
        return run_once(lambda device: self.prepare(command, device=device), inputs)


def one_request(command: str) -> Request:
    request, *others = parse_problem(command)
    if others:
        raise RefusedError(
            f"this command has {1 + len(others)} problems and a kernel runs one: give -F 1, 2 or 4"
        )
    return request
