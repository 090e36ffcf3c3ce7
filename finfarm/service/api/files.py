"""Imports and exports, as a subprocess runs them."""

from dataclasses import replace
from io import BufferedReader, BytesIO
from pathlib import Path

from finfarm.db import Store
from finfarm.formats import parse_problem
from finfarm.jobs.exchange.bundling import gather
from finfarm.jobs.exchange.exports import Export, Format, Source
from finfarm.jobs.exchange.imports import import_database
from finfarm.jobs.exchange.selection import Selection
from finfarm.service.api.errors import ApiError, as_field_error


def import_body(store: Store, body: bytes, name: str, arch: str | None, num_cu: int | None) -> bytes:
    """Returns an Imports as JSON."""
    with as_field_error("body"):
        done = import_database(store, BufferedReader(BytesIO(body)), name, arch, num_cu)
    if not done.results:
        raise ApiError.of(422, done.errors)
    return done.model_dump_json().encode()


def write_rows(store: Store, path: Path, format: Format, selection: Selection, source: Source | None) -> str:
    """Returns the name that the download should have."""
    export = Export(store, selection, source)
    with as_field_error("arch"):
        chip = None if format == "csv" else export.only_chip(format)
    with path.open("w", encoding="utf-8", newline="") as file:
        export.write(format, file, chip)
    return "finfarm.csv" if format == "csv" or chip is None else chip.file_name(format)


def write_bundle(store: Store, path: Path, selection: Selection, problems: tuple[str, ...]) -> str:
    """Returns the name that the download should have."""
    with as_field_error("problem"):
        requests = [replace(request, where="problem") for text in problems for request in parse_problem(text)]
    with as_field_error("arch"):
        contents, missing = gather(store, selection, requests or None)
    if missing:
        raise ApiError.of(422, missing)
    path.write_bytes(contents.pack())
    return f"{contents.manifest.arch}.bundle"
