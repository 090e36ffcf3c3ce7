"""Joins the lines of a command that was written over several."""

import re
from collections.abc import Callable, Iterable, Iterator

MAX_COMMAND = 4096

_QUOTE = r"(?:\s*(?:>|More\?|\.\.\.))*+\s*+"  # of a mail, or a shell's prompt for the next line
_QUOTE_PREFIX = re.compile(_QUOTE)
_FLAGS = re.compile(rf"{_QUOTE}(?:\w++\s++)?+(?:[-–−][^\s\d.-](?:\s|$|=?\d)|(?:--|—)[a-zA-Z])")
_LAST_FLAG = re.compile(r"\s--?[^\s\d.-]\w*$")


def unquoted(line: str) -> str:
    """The line without its indentation and its quote prefix."""
    return _QUOTE_PREFIX.sub("", line, count=1)


def joined(lines: Iterable[str], holds_command: Callable[[str], bool]) -> Iterator[tuple[int, str]]:
    """Numbered lines. One is joined to the last if that ends in a continuation mark, or is a command and this
    one starts with a flag. Empty lines are left out, and only flags continue a command after one."""
    start, held, gap = 0, "", False
    for number, line in enumerate(lines, 1):
        line = line.rstrip()
        if not line or (line[-1] == ">" and not unquoted(line)):
            gap = True
            continue
        marked = held[-1:] in "\\`^" and _ends_in_mark(held)
        if marked:
            held = held[:-1]
        continues = (marked and not gap) or (
            "Command [" not in line and _is_wrapped(held, line, holds_command)
        )
        if continues and len(held) <= MAX_COMMAND:
            held = f"{held} {unquoted(line)}"
        else:
            yield start, held
            start, held = number, line
        gap = False
    yield start, held[:-1] if _ends_in_mark(held) else held


def is_comment(line: str) -> bool:
    return unquoted(line).startswith(("#", "//"))


def _ends_in_mark(line: str) -> bool:
    """The marks are sh's backslash, PowerShell's backtick and cmd's caret. `-^` is one of the driver's flags."""
    if line.endswith("`"):  # not the end of Markdown's inline code, or a fence
        marked = line.count("`") % 2 == 1 and not line.endswith("``") and not line[-2:-1].isalnum()
    else:
        marked = line.endswith(("\\", "^")) and not line.endswith("-^")
    return marked and not is_comment(line)


def _is_wrapped(held: str, line: str, holds_command: Callable[[str], bool]) -> bool:
    """Whether a terminal or an editor broke a command between these two lines."""
    if held.endswith(("Driver", "Driver.exe")):
        return "Command [" in held
    if _FLAGS.match(line):  # a word in front of the first flag must be a number, or the last flag's value
        return (not unquoted(line)[0].isalpha() or bool(_LAST_FLAG.search(held))) and holds_command(held)
    return line.isdecimal() and bool(_LAST_FLAG.search(held)) and holds_command(held)
