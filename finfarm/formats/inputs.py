"""Reads whatever a user gives: files, standard input or commands, told apart by their content."""

import io
import logging
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from math import inf
from pathlib import Path
from typing import TextIO

from finfarm.core import Problem, RefusedError
from finfarm.core.errors import shown
from finfarm.core.registry import is_key, operations
from finfarm.core.request import Request
from finfarm.core.signature import command
from finfarm.formats.fin import STEPS, read_fin
from finfarm.formats.logs import read_lines
from finfarm.formats.records import Fault, Reading, counted
from finfarm.formats.text import READ_ERRORS, decoded, lines_of

Input = str | os.PathLike[str] | Problem

MAX_JSON = 2**30

_MAX_DIRECTIONS = 3  # of one command
_HEAD = 2**16
_FIN = re.compile(r'\s*\[\s*(?:[{\]]|\Z)|\s*\{(?=.*"(?:steps|config|cmd)"\s*:)', re.DOTALL)
_PASTED_JOB = re.compile(rf'"steps"\s*:\s*\[\s*"(?:{"|".join(STEPS)})"')
_COMMAND = re.compile(r"\s-|\s[–—−]|miopendriver\s", re.IGNORECASE)
_NOTHING = (
    "no driver command, key or Fin job was found; for MIOpen to log them, set MIOPEN_ENABLE_LOGGING_CMD=1"
)
_OWN_KERNELS = "for a kernel of your own, name its Python file in FINFARM_OPERATIONS"


def read_inputs(inputs: Sequence[str]) -> Reading:
    """Each input is a file, "-" for standard input, or a command or key. Equal problems are merged."""
    whole = Reading()
    requests: dict[object, Request] = {}
    for number, name in enumerate(inputs):
        if name == "-" and inputs.index(name) < number:
            continue  # standard input can be read only once
        reading = _read_input(name)
        for request in reading.requests:
            key = len(requests) if request.job else request.problem
            requests[key] = requests[key].plus(request) if key in requests else request
        whole.errors += reading.errors
        whole.skipped += reading.skipped
        whole.jobs += reading.jobs
    whole.requests += requests.values()
    return whole


def read_arguments(inputs: Sequence[Input]) -> Reading:
    """The inputs of a Python call. Skipped operations are a warning, or an error if there is nothing else."""
    for each in inputs:
        if not isinstance(each, str | os.PathLike | Problem):
            raise RefusedError(
                f"an input is a path, a command or a problem, not {type(each).__name__}; pass several as *inputs"
            )
    reading = read_inputs(
        [command(each) if isinstance(each, Problem) else os.fspath(each) for each in inputs]
    )
    if reading.skipped and reading.requests:
        logging.getLogger(__name__).warning(f"skipped other operations: {counted(reading.skipped)}")
    elif reading.skipped:
        reading.errors.append(only_skipped(reading))
    return reading


def only_skipped(reading: Reading) -> Fault:
    """The error for an input that holds nothing but other operations."""
    return Fault(
        "input", f"it holds none of finfarm's operations, only {counted(reading.skipped)}; {_OWN_KERNELS}"
    )


def read_text(text: str, origin: str, at_most: float = inf) -> Reading:
    """Fin JSON, commands or a log. No path that the text names is ever opened.

    Soon after `at_most` distinct entries it stops with TooManyError.
    """
    return read_stream(io.StringIO(text.removeprefix("\ufeff"), newline=None), origin, at_most)


def parse_problem(text: str) -> list[Request]:
    """The problems of a key or a command, one for each direction. Raises RefusedError."""
    reading = read_lines(text.splitlines(), "problem")
    if reading.errors:
        raise RefusedError(reading.errors[0].message)
    if reading.skipped:
        raise RefusedError(f"{next(iter(reading.skipped))} is not one of finfarm's operations")
    if not reading.requests:
        raise RefusedError(f"{shown(text)} is neither a key nor a driver command")
    if len(reading.requests) > _MAX_DIRECTIONS:
        raise RefusedError(f"give one key or driver command, not {len(reading.requests)} problems")
    return reading.requests


def is_fin(head: str) -> bool:
    """Whether text that starts like this is read as Fin JSON. A log's lines may be JSON too."""
    return bool(_FIN.match(head)) and "Command [" not in head


def _read_input(name: str) -> Reading:
    if not os.path.exists(name) and (_COMMAND.search(name) or is_key(name.strip()) or name in operations()):  # noqa: PTH110
        reading = read_text(name, where := name[:200])
        reading.requests = [replace(request, where=where) for request in reading.requests]
        reading.errors = [replace(fault, where=where) for fault in reading.errors]
        return reading
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as binary:
            return read_stream(decoded(binary), "stdin" if name == "-" else name)
    except READ_ERRORS as error:
        return Reading(errors=[Fault(name, f"cannot be read: {getattr(error, 'strerror', None) or error}")])


def read_stream(stream: TextIO, origin: str, at_most: float = inf) -> Reading:
    """As `read_text`, without holding a whole log in memory."""
    head = stream.read(_HEAD)
    if is_fin(head):
        text = head + stream.read(MAX_JSON)
        if len(text) > MAX_JSON:
            return Reading(errors=[Fault(origin, f"a Fin file may hold at most {MAX_JSON >> 20} MiB")])
        return read_fin(text, origin, at_most)
    rest = lines_of(stream)
    reading = read_lines(chain(io.StringIO(head + next(rest, "")), rest), origin, at_most)
    if "Command [" not in head and (job := _PASTED_JOB.search(head)):
        line = head.count("\n", 0, job.start()) + 1
        reading.errors.append(
            Fault(f"{origin}:{line}", "a Fin job is read only from a file that is all JSON")
        )
    if not (reading.requests or reading.errors or reading.skipped):
        reading.errors.append(Fault(origin, _why_nothing(head)))
    return reading


def _why_nothing(head: str) -> str:
    if not head.strip():
        return f"it is empty, so {_NOTHING}"
    if "(CustomKernel)" in head:
        return f"this is Python, not a list of commands; {_OWN_KERNELS}"
    if head.startswith("#") and "\n" not in head and _COMMAND.search(head):
        return "it is all one comment: its line ends may have been lost, as by `curl -d`"
    return _NOTHING
