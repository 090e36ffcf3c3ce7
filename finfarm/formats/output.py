"""Writing files that a crash leaves whole."""

import bz2
import gzip
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO
from uuid import uuid4

from finfarm.core import RefusedError

_OPENERS: dict[str, Any] = {".bz2": bz2.open, ".gz": gzip.open}


def as_folder(name: str) -> Path | None:
    """The folder, if the name is one's or ends in a slash. It is made if need be."""
    if not (name.endswith("/") or Path(name).is_dir()):
        return None
    with suppress(OSError):  # writing in it then says what is wrong
        Path(name).mkdir(parents=True, exist_ok=True)
    return Path(name)


@contextmanager
def atomic(path: Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` once it is whole, compressed if the name says so."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        special = path.exists() and not path.is_file()  # a pipe or a device is written, not replaced
        draft = path if special else path.resolve().with_name(f".finfarm-{uuid4().hex}")
        try:
            with opener(draft, "wt", encoding="utf-8", newline="") as file:
                yield file
            if not special:
                with draft.open("rb") as written:
                    os.fsync(written.fileno())
                draft.replace(path.resolve())
        finally:
            if not special:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise RefusedError(f"cannot write {path}: {error.strerror}") from None


class GrowingList:
    """A JSON list in a file that is complete after every `append`. In a pipe, it is so after `close`."""

    _END = b"\n]\n"

    def __init__(self, name: str) -> None:
        """Replaces the file with this name; "-" is standard output."""
        try:
            self._file = open(sys.stdout.fileno() if name == "-" else name, "wb", closefd=name != "-")  # noqa: SIM115
        except OSError as error:
            raise RefusedError(f"cannot write {name}: {error.strerror}") from None
        self._rewinds = name != "-" and Path(name).is_file()
        self._separator = b"[\n"

    def append(self, element: object) -> None:
        text = self._separator + json.dumps(element, indent=2, sort_keys=True).encode()
        self._separator = b",\n"
        self._file.write(text + self._END if self._rewinds else text)
        self._file.flush()
        if self._rewinds:
            self._file.seek(-len(self._END), os.SEEK_CUR)

    def close(self) -> None:
        self._file.write(self._END)
        self._file.close()
