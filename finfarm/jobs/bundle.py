"""`finfarm.Bundle`: running from a bundle. It never imports the database, and the solvers only to plan a new size."""

import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finfarm.backends import default_device, open_device
from finfarm.core import Problem, RefusedError
from finfarm.core.registry import operation_with
from finfarm.core.signature import UnknownProblem
from finfarm.formats import Request, parse_problem
from finfarm.runtime.bundle import Contents, Winner
from finfarm.runtime.kernel import Kernel, run_once

if TYPE_CHECKING:
    from finfarm.jobs.resizing import Resizer

_PLAIN_COMMAND = re.compile(r"(MIOpenDriver )?(\w+(?: -[\w-]+ [\w.,]+)+)", re.ASCII)


class Bundle:
    """The file that `finfarm export --format bundle` wrote. Opening it checks its hashes and needs no device."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._contents = Contents.read(Path(path))
        self._winners = {winner.problem.key: winner for winner in self._contents.manifest.winners}
        self._by_text = self._winners | {winner.problem.command: winner for winner in self._winners.values()}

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
        device = device or default_device()
        if isinstance(command, str) and (
            winner := self._by_text.get(command)
        ):  # this needs no operation to read it
            request = Request(UnknownProblem(winner.problem), command)
        else:
            request = one_request(command)
            winner = self._winners.get(request.problem.key) or self._resized(request.problem)
        self._contents.admit(open_device(device).info, winner)
        if winner is None:
            raise RefusedError(f"this bundle has no kernel for {request.problem.key}")
        return Kernel(device, request.problem, winner.plan, self._contents.code_of(winner), request.names)

    def run(self, command: str | Problem, **inputs: Any) -> dict[str, Any]:
        """As `finfarm.run`."""
        return run_once(lambda device: self.prepare(command, device=device), inputs)

    def _resized(self, problem: Problem) -> Winner | None:
        return self._resizer.winner(problem) if self._contents.manifest.dynamic else None

    @cached_property
    def _resizer(self) -> "Resizer":
        from finfarm.jobs.resizing import Resizer

        return Resizer(self._contents)


def one_request(command: str | Problem) -> Request:
    if isinstance(command, Problem):
        return Request(command, command.key)
    request, *others = _plain(command) or parse_problem(command)
    if others:
        raise RefusedError(
            f"this command has {1 + len(others)} problems and a kernel runs one: give -F 1, 2 or 4"
        )
    return request


def _plain(command: str) -> list[Request]:
    """The problems of text that is only a valid command. Reading it as a log would slow a new size's first call."""
    with suppress(RefusedError):
        if match := _PLAIN_COMMAND.fullmatch(command):
            operation = operation_with((words := match[2].split())[0])
            if operation.in_driver or not match[1]:
                return operation.parse(words)
    return []
