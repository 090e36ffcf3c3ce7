"""Reads the problems of a list, a shell script or an application's log, in one pass."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from finfarm.core import Problem, RefusedError
from finfarm.core.errors import shown
from finfarm.core.registry import operation_of, operation_with, parse_key
from finfarm.core.request import Request
from finfarm.formats.continuation import joined
from finfarm.formats.records import Fault, Reading, TooManyError
from finfarm.formats.spellings import FLAG, Finder, Spelling

MAX_FAULTS = 10_000
_BATCH = 8000  # distinct spellings held at once

_LEADING_NUMBER = re.compile(r"(?:>(?: ?>)* ?)?( *)([1-9][0-9]{0,8}) (?! )")


@dataclass(slots=True)
class _Seen:
    """The lines that hold one spelling."""

    first_line: int
    calls: int = 0
    doubtful_calls: int = 0  # more, if the numbers in front of these lines turn out to be counts


def read_lines(lines: Iterable[str], origin: str, at_most: float = inf) -> Reading:
    """The distinct problems, with their call counts. Lines that hold no command or key are passed over.

    `uniq -c` right-aligns its counts, so an indented number in front of a line is one. A number that is not
    indented may instead be a logged line's thread id, or the next number of a list.
    """
    finder, tally = Finder(), _Tally(origin)
    seen: dict[Spelling, _Seen] = {}
    last_number = 0
    for line_number, line in joined(lines, finder.holds_command):
        if not (spellings := finder.find(line)):
            continue
        calls, doubtful = 1, 0
        if line[0] in " >123456789" and (match := _LEADING_NUMBER.match(line)):
            indented, number = bool(match[1]), int(match[2])
            tally.has_counts |= indented
            if indented or not (spellings[0].call or number == last_number + 1):
                calls = number
            else:
                doubtful = number - 1
            last_number = number
        for spelling in spellings:
            entry = seen.get(spelling) or seen.setdefault(spelling, _Seen(line_number))
            entry.calls += calls
            entry.doubtful_calls += doubtful
        if len(seen) >= _BATCH:
            tally.add(seen)
            seen.clear()
            if len(tally) > at_most:
                raise TooManyError
    tally.add(seen)
    return tally.reading()


class _Tally:
    """Parses each spelling once, and adds up what it means."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.has_counts = False
        self.requests: dict[Problem, Request] = {}
        self.mentions: dict[Spelling, tuple[str, int]] = {}
        self.faults: dict[Spelling, tuple[Fault, int]] = {}
        self.unlisted = 0
        self.result = Reading()

    def __len__(self) -> int:
        return len(self.requests) + len(self.mentions) + len(self.faults) + self.unlisted

    def add(self, seen: dict[Spelling, _Seen]) -> None:
        for spelling, entry in seen.items():
            where = f"{self.origin}:{entry.first_line}"
            count = entry.calls + entry.doubtful_calls * self.has_counts
            if spelling.kind == "skipped":
                self.result.skipped[spelling.text] += count
            elif spelling.kind == "mention":
                where, before = self.mentions.get(spelling, (where, 0))
                self.mentions[spelling] = (where, before + count)
            else:
                self._read(spelling, where, count)

    def reading(self) -> Reading:
        self._read_mentions()
        errors = [
            replace(fault, message=f"{fault.message} (on {count} lines)") if count > 1 else fault
            for fault, count in self.faults.values()
        ]
        if self.unlisted:
            errors.append(Fault(self.origin, f"{self.unlisted} more commands could not be read"))
        return replace(self.result, requests=list(self.requests.values()), errors=errors)

    def _read(self, spelling: Spelling, where: str, count: int) -> list[Request]:
        try:
            requests = _parse(spelling)
        except RefusedError as error:
            self._refuse(spelling, Fault(where, str(error)), count)
            return []
        for request in requests:
            request = replace(request, where=where, count=count)
            earlier = self.requests.get(request.problem)
            self.requests[request.problem] = earlier.plus(request) if earlier else request
        return requests

    def _read_mentions(self) -> None:
        """A verbose log names one call many times: by its command, its own key and its perf-db key. The most
        exact of these counts."""
        known = {key for problem in self.requests for key in _keys_of(problem)} if self.mentions else set()
        for spelling in sorted(self.mentions, key=lambda each: not _is_exact(each.text)):
            if spelling.text not in known:
                for request in self._read(spelling, *self.mentions[spelling]):
                    known.update(_keys_of(request.problem))

    def _refuse(self, spelling: Spelling, fault: Fault, count: int) -> None:
        if spelling in self.faults or len(self.faults) < MAX_FAULTS:
            first, before = self.faults.get(spelling, (fault, 0))
            self.faults[spelling] = (first, before + count)
        else:
            self.unlisted += count


def _keys_of(problem: Problem) -> list[str]:
    return operation_of(problem).key_spellings(problem)


def _is_exact(key: str) -> bool:
    with suppress(RefusedError):
        return parse_key(key).key == key
    return False


def _parse(spelling: Spelling) -> list[Request]:
    if spelling.kind == "fault":
        raise RefusedError(spelling.text)
    if spelling.kind != "command":
        return [Request(parse_key(spelling.text))]
    words = spelling.text.split()
    operation = operation_with(words[0])
    words, notes = _without_tail(words, partial(operation.arity, words[0]))
    return [request.noting(*notes) for request in operation.parse(words, spelling.call)]


def _without_tail(words: list[str], arity: Callable[[str], int]) -> tuple[list[str], list[str]]:
    """The command, without other output that follows it on its line, and a note if there was any."""
    last = max((at for at, word in enumerate(words) if FLAG.match(word)), default=None)
    if last is None:
        return words, []
    end = last + 1 + arity(words[last])
    tail = words[end:]
    # A stray number, or a flag with no dash, is kept so that the command is refused.
    if not tail or re.match(r"(?:[a-zA-Z] )?\d", " ".join(tail[:2])):
        return words, []
    if len(tail) == 1 and tail[0].endswith(("/", "\\")):  # the folder of the next command's program
        return words[:end], []
    return words[:end], [f"the text after the flags is ignored: {shown(tail[0])} and what follows"]
