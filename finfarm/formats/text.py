"""From bytes to lines of text."""

import bz2
import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

import webencodings

MAX_LINE = 2**20
READ_ERRORS = (OSError, EOFError, zlib.error)

_ENCODING = "finfarm_utf_8_or_bom"
_DECOMPRESSORS: dict[bytes, Any] = {b"BZh": bz2.open, b"\x1f\x8b\x08": gzip.open}
_UTF_16 = re.compile("(?:[ -~]\0){4}")
_FLAG_BYTES = re.compile(rb" -\w \d")


class _Decoder(webencodings.IncrementalDecoder, codecs.IncrementalDecoder):  # type: ignore[misc]
    """webencodings' decoder, in the form that `io.TextIOWrapper` takes."""

    def __init__(self, errors: str = "strict") -> None:
        webencodings.IncrementalDecoder.__init__(self, "utf-8", errors)


_CODEC = codecs.CodecInfo(codecs.utf_8_encode, codecs.utf_8_decode, incrementaldecoder=_Decoder)
codecs.register({_ENCODING: _CODEC}.get)


def decompressed(binary: BinaryIO) -> BinaryIO:
    """The stream itself, or its content if it is bzip2 or gzip."""
    buffered: Any = binary if isinstance(binary, io.BufferedReader) else io.BufferedReader(binary)
    decompress = _DECOMPRESSORS.get(buffered.peek(3)[:3])
    stream: BinaryIO = decompress(buffered) if decompress else buffered
    return stream


def decoded(binary: BinaryIO) -> TextIO:
    """The text of a stream that may be compressed: UTF-8, unless a byte-order mark says UTF-16. It cannot seek."""
    return io.TextIOWrapper(decompressed(binary), _ENCODING, errors="replace")


def lines_of(stream: TextIO) -> Iterator[str]:
    """The lines, each cut to MAX_LINE characters, so that one endless line cannot fill the memory."""
    while line := stream.readline(MAX_LINE):
        yield line
        while len(line) == MAX_LINE and not line.endswith("\n"):
            line = stream.readline(MAX_LINE)


def wrong_encoding(line: str) -> str | None:
    """What to report of a line that is not in its file's encoding, as when two programs appended to one log."""
    if "\0" in line and _UTF_16.search(line):
        return (
            "this is UTF-16 text, but the file does not start with UTF-16's byte-order mark; save it as UTF-8"
        )
    if not line.isascii() and any(
        _FLAG_BYTES.search(line.encode(f"utf-16-{end}", "ignore")) for end in ("le", "be")
    ):
        return "this is UTF-8 text in a UTF-16 file; save all of it as UTF-8"
    return None
