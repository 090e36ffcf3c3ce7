"""Imports and exports, as a subprocess runs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import NamedTuple

from finfarm.core import RefusedError
from finfarm.db import Store
from finfarm.formats import parse_problem
from finfarm.jobs.exchange.bundling import gather
from finfarm.jobs.exchange.exports import Export, Format, Source
from finfarm.jobs.exchange.imports import import_database
from finfarm.jobs.exchange.selection import Selection
from finfarm.jobs.results import Error
from finfarm.service.api.errors import ApiError, as_field_error


class Download(NamedTuple):
    name: str
    left_out: int  # problems whose operation is not installed


def import_body(store: Store, body: bytes, name: str, arch: str | None, num_cu: int | None) -> bytes:
    """Returns an Imports as JSON."""
    with as_field_error("body"):
        done = import_database(store, BufferedReader(BytesIO(body)), name, arch, num_cu)
    if not done.results:
        raise ApiError.of(422, done.errors)
    return done.model_dump_json().encode()


def write_rows(
    store: Store, path: Path, format: Format, selection: Selection, source: Source | None
) -> Download:
    export = Export(store, selection, source)
    unknown = [] if source == "imported" else selection.unknown(store)
    with _explained_by(unknown):
        chip = None if format == "csv" else export.only_chip(format)
        with path.open("w", encoding="utf-8", newline="") as file:
            export.write(format, file, chip)
    name = "finfarm.csv" if format == "csv" or chip is None else chip.file_name(format)
    return Download(name, len(unknown))


def write_bundle(store: Store, path: Path, selection: Selection, problems: tuple[str, ...]) -> Download:
    with as_field_error("problem"):
        requests = [replace(request, where="problem") for text in problems for request in parse_problem(text)]
    unknown = [] if problems else selection.unknown(store)
    with _explained_by(unknown):
        contents, missing = gather(store, selection, requests or None)
    if missing:
        raise ApiError.of(422, missing)
    path.write_bytes(contents.pack())
    return Download(f"{contents.manifest.arch}.bundle", len(unknown))


@contextmanager
def _explained_by(unknown: list[Error]) -> Iterator[None]:
    """A refusal may be due to the problems that were left out, so it lists them."""
    try:
        yield
    except RefusedError as error:
        raise ApiError.of(422, [Error(where="arch", message=str(error)), *unknown]) from None
