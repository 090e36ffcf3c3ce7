"""Reads a job's body, after a quick pass that refuses one that would take too much time or memory."""

from collections.abc import Iterable
from contextlib import suppress
from io import BytesIO
from typing import Any, TextIO

from finfarm.formats import Reading
from finfarm.formats.inputs import is_fin, read_stream
from finfarm.formats.records import TooManyError
from finfarm.formats.text import READ_ERRORS, decoded, lines_of
from finfarm.service.api.errors import ApiError
from finfarm.service.settings import Settings

MAX_EXPANSION = 16  # a compressed log may unpack to this many times the limit on a body
MAX_QUOTE = 500

_BLOCK = 2**16


def read_body(body: bytes, origin: str, settings: Settings) -> Reading:
    try:
        _check_limits(_text(body), settings)
    except READ_ERRORS as error:
        raise ApiError(422, origin, f"cannot be unpacked: {error}") from None
    with suppress(TooManyError):
        reading = read_stream(_text(body), origin, settings.max_problems)
        if len(reading.requests) <= settings.max_problems:
            return reading
    raise ApiError(413, "body", f"a job may have at most {settings.max_problems} problems")


def add_quotes(errors: Iterable[dict[str, Any]], body: bytes, origin: str) -> None:
    """Give each error whose `where` is ORIGIN:LINE the text of that line."""
    wanted: dict[int, list[dict[str, Any]]] = {}
    for error in errors:
        name, _, line = error["where"].rpartition(":")
        if name == origin and line.isdecimal():
            wanted.setdefault(int(line), []).append(error)
    for number, line in zip(range(1, max(wanted, default=0) + 1), lines_of(_text(body)), strict=False):
        for error in wanted.get(number, ()):
            text = line.strip()
            error["quote"] = text if len(text) <= MAX_QUOTE else f"{text[:MAX_QUOTE]}…"


def _text(body: bytes) -> TextIO:
    return decoded(BytesIO(body))


def _check_limits(text: TextIO, settings: Settings) -> None:
    """A JSON value follows a comma or an opening bracket, so counting those bounds what parsing will build."""
    block = text.read(_BLOCK)
    if is_fin(block):
        kind, max_size = "Fin JSON", settings.max_body_bytes
        marks, unit, max_count = ",[{", "values", settings.max_json_values
    else:
        kind, max_size = "a log", MAX_EXPANSION * settings.max_body_bytes
        marks, unit, max_count = "\n", "lines", settings.max_lines
    size = count = 0
    while block:
        size, count = size + len(block), count + sum(map(block.count, marks))
        if size > max_size:
            raise ApiError(413, "body", f"{kind} may unpack to at most {max_size} bytes")
        if count > max_count:
            raise ApiError(413, "body", f"{kind} may hold at most {max_count} {unit}")
        block = text.read(_BLOCK)
