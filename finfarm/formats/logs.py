"""Finds the commands in a list, a shell script or an application's log, in one pass."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from math import inf

from finfarm.core import Problem, RefusedError
from finfarm.core.errors import shown
from finfarm.core.registry import driver_commands, is_key, operation_with, operations, parse_key
from finfarm.core.request import Request
from finfarm.formats.records import Fault, Reading, TooManyError

MAX_COMMAND = 4096
MAX_FAULTS = 10_000
_BATCH = 8000  # distinct spellings held at once

_OTHER_OPERATIONS = (
    *("pool", "gemm", "activ", "softmax", "lrn", "rnn", "ctc", "dropout", "tensorop", "reduce", "layernorm"),
    *("groupnorm", "addlayernorm", "t5layernorm", "sum", "cat", "adam", "argmax", "getitem", "rope", "prelu"),
)
_PROGRAM = re.compile(r"(miopendriver|test_conv[23]d)(?:\.exe)?[\"']?:?(?=\s|$)", re.IGNORECASE)
_CALL = re.compile(r"miopen(?:find)?convolution(forward|backwarddata|backwardweights)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SHELL = re.compile(r"\s#\s|\s#$|\s#\w|\s[12]?[<>]|[|;&`]|\\n")
_FLAG = re.compile(r"--?[^\s\d.-]")
_WRAPPED = re.compile(r"\s*(?:\d+\s+)?(?:-[a-zA-Z]|--[a-z_]+)\s+(?:\d+|conv|trans|N[CDHW]+)(?:\s+-|\s*$)")
_PLAIN = str.maketrans({"–": "-", "−": "-", "—": "--", **dict.fromkeys("\"'“”‘’\u200b\ufeff")})

Spelling = tuple[str, str, str]
"""The program if it is named, the text after it, and the logger's call: a direction's name, "logged", or nothing."""


def read_lines(lines: Iterable[str], origin: str, at_most: float = inf) -> Reading:
    """The distinct problems, with their call counts. Lines that hold no command are passed over."""
    tally = _Tally(origin)
    seen: dict[Spelling, list[int]] = {}
    bare = _bare_command()
    for number, line in _joined(lines):
        for spelling in _spellings(line, bare):
            seen.setdefault(spelling, [number, 0])[1] += 1
        if len(seen) >= _BATCH:
            tally.add(seen)
            seen.clear()
            if len(tally.requests) + len(tally.faults) + tally.unlisted > at_most:
                raise TooManyError
    tally.add(seen)
    return tally.reading()


def _joined(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Numbered lines. One that follows a shell's backslash, or starts with a flag, continues the last."""
    start, held = 0, ""
    for number, line in enumerate(lines, 1):
        if (held.endswith("\\") or _WRAPPED.match(line)) and held and len(held) <= MAX_COMMAND:
            held = held.removesuffix("\\") + " " + line.strip()
        else:
            yield start, held
            start, held = number, line.rstrip()
    yield start, held.removesuffix("\\")


def _own_commands() -> list[str]:
    """Those of users' operations. They never follow MIOpenDriver's name, since it may have the same ones."""
    return [
        name for operation in operations().values() if not operation.in_driver for name in operation.commands
    ]


def _bare_command() -> re.Pattern[str]:
    """Matches up to the start of a command that has no program's name in front."""
    starts = [
        rf"(?:{'|'.join(driver_commands())})\w*\s+[-–—−]",
        r"[a-z]\w*(?:\s+-[a-z]\s+\d+){3}",
        *(rf"{name}(?:\s+[-–—−]|\s*$)" for name in _own_commands()),
    ]
    return re.compile(rf"\W{{0,8}}(?:\d+[.):]?\s+)?(?={'|'.join(starts)})", re.IGNORECASE)


def _spellings(line: str, bare: re.Pattern[str]) -> list[Spelling]:
    """This runs for every line of a log, so it leans on string methods, which are far quicker than patterns."""
    if "\x1b" in line:
        line = _COLOUR.sub("", line)
    lower = line.replace("İ", "I").lower()  # the one letter whose lower case is longer
    logged = "command [" in lower
    if not logged and line.lstrip().startswith(("#", "//")):
        return []
    first = 0 if "test_conv" in lower else lower.find("miopendriver")
    if first < 0:
        if match := bare.match(line):
            return [("", line[match.end() :][: MAX_COMMAND + 1], "")]
        return [("key", line.strip(), "")] if is_key(line.strip()) else []
    call = "logged" if logged else match[1] if (match := _CALL.search(lower)) else ""
    return (_split_again if len(line) <= MAX_COMMAND else _split)(line[first:], call)


def _split(text: str, call: str) -> list[Spelling]:
    parts = _PROGRAM.split(text)
    return [(parts[at].lower(), parts[at + 1][: MAX_COMMAND + 1], call) for at in range(1, len(parts), 2)]


_split_again = lru_cache(maxsize=_BATCH)(_split)


class _Tally:
    """Parses each spelling once, and adds up what it means."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.requests: dict[Problem, Request] = {}
        self.faults: dict[Spelling, tuple[Fault, int]] = {}
        self.unlisted = 0
        self.result = Reading()

    def add(self, seen: dict[Spelling, list[int]]) -> None:
        for spelling, (number, count) in seen.items():
            where = f"{self.origin}:{number}"
            try:
                requests = self._parse(spelling, count)
            except RefusedError as error:
                self._refuse(spelling, Fault(where, str(error)), count)
                continue
            for request in requests:
                request = replace(request, where=where, count=count)
                earlier = self.requests.get(request.problem)
                self.requests[request.problem] = earlier.plus(request) if earlier else request

    def _refuse(self, spelling: Spelling, fault: Fault, count: int) -> None:
        if spelling in self.faults or len(self.faults) < MAX_FAULTS:
            first, before = self.faults.get(spelling, (fault, 0))
            self.faults[spelling] = (first, before + count)
        else:
            self.unlisted += count

    def _parse(self, spelling: Spelling, count: int) -> list[Request]:
        program, text, call = spelling
        if program == "key":
            return [Request(parse_key(text))]
        words = _SHELL.split(text.translate(_PLAIN), maxsplit=1)[0].rstrip(" \t,.])}").split()
        if len(text) > MAX_COMMAND and any(map(_FLAG.match, words[:2])):
            raise RefusedError(f"the command is longer than {MAX_COMMAND} characters")
        if program not in ("miopendriver", ""):  # a test program, which is a command by itself
            if not words or not words[0].startswith("--"):
                return []  # prose or a build log that names the program
            words = [program, *" ".join(words).replace(",", " ").split()]
        name = words[0].lower() if words else ""
        ours = name.startswith(driver_commands()) or (not program and name in _own_commands())
        if not ours and (name.startswith(_OTHER_OPERATIONS) or (call and name.isalnum())):
            self.result.skipped[name[:40]] += count
            return []
        if not ours and not any(map(_FLAG.match, words[1:2])):
            return []  # prose that names the program
        operation = operation_with(name)
        words, notes = _without_tail([name, *words[1:]], partial(operation.arity, name))
        return [request.noting(*notes) for request in operation.parse(words, call)]

    def reading(self) -> Reading:
        errors = [
            replace(fault, message=f"{fault.message} (on {count} lines)") if count > 1 else fault
            for fault, count in self.faults.values()
        ]
        if self.unlisted:
            errors.append(Fault(self.origin, f"{self.unlisted} more commands could not be read"))
        return replace(self.result, requests=list(self.requests.values()), errors=errors)


def _without_tail(words: list[str], arity: Callable[[str], int]) -> tuple[list[str], list[str]]:
    """The command, without other output that follows it on its line, and a note if there was any."""
    last = max((at for at, word in enumerate(words) if _FLAG.match(word)), default=None)
    if last is None:
        return words, []
    end = last + 1 + arity(words[last])
    tail = words[end:]
    if not tail or tail[0][0].isdigit():  # a stray number is a slip in the command itself
        return words, []
    if len(tail) == 1 and tail[0].endswith(("/", "\\")):  # the folder of the next command's program
        return words[:end], []
    return words[:end], [f"the text after the flags is ignored: {shown(tail[0])} and what follows"]
