"""Importing MIOpen's databases, reading what was imported, and exporting."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from io import BufferedReader, BytesIO
from tempfile import TemporaryFile
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse

from finfarm.core import RefusedError
from finfarm.core.registry import is_key, operation_of
from finfarm.db import Store
from finfarm.formats import parse_problem
from finfarm.formats.dbtext import Kind, arch_name
from finfarm.jobs.exchange.bundling import gather
from finfarm.jobs.exchange.exports import Export, Format, Source
from finfarm.jobs.exchange.imports import Imports, import_database
from finfarm.jobs.exchange.selection import Selection
from finfarm.jobs.find.imported import candidates
from finfarm.jobs.results import Device
from finfarm.service.api.context import TheFarm
from finfarm.service.api.errors import ApiError, as_field_error, refusals
from finfarm.service.api.routes.parameters import PRINTABLE, After, Arch, Body, Name, NumCu, PageSize
from finfarm.service.models import ImportedPage, ImportedRow

router = APIRouter(prefix="/v1", tags=["import and export"])

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_BODY = {
    "required": True,
    "description": "A find-db, a text or SQLite perf-db, or exported CSV. It may be compressed with bzip2.",
    "content": {"application/octet-stream": _BINARY},
}
_importing = threading.Lock()  # one at a time, since each is unpacked on disk

Text = Annotated[str | None, Query(max_length=200, pattern=PRINTABLE)]


def _arch(arch: Arch = None) -> str | None:
    with as_field_error("arch"):
        return None if arch is None else arch_name(arch)


AnyArch = Annotated[str | None, Depends(_arch)]


@router.post("/import", responses=refusals(413), openapi_extra={"requestBody": _BODY})
def import_file(farm: TheFarm, body: Body, arch: AnyArch, num_cu: NumCu = None, name: Name = None) -> Imports:
    """Keep a file's good rows. The bad ones are listed in `errors`. The name may give the chip."""
    with _importing, as_field_error("body"):
        done = import_database(farm.store, BufferedReader(BytesIO(body)), name or "body", arch, num_cu)
    if not done.results:
        raise ApiError.of(422, done.errors)
    return done


@router.get("/imported")
def list_imported(
    farm: TheFarm,
    arch: AnyArch,
    num_cu: NumCu = None,
    problem: Annotated[str | None, Query(max_length=4000, description="A key or a driver command")] = None,
    kind: Kind | None = None,
    solver: Text = None,
    after: After = 0,
    limit: PageSize = 100,
) -> ImportedPage:
    """The imported lines, for any arch, be it a target or not."""
    with as_field_error("problem"):
        keys = None if problem is None else _keys(problem)
    total, lines = farm.store.imported.page(
        kind, arch, num_cu, keys=keys, solver=solver, limit=limit, offset=after
    )
    rows = [
        ImportedRow(
            kind=line.kind, key=line.key, device=Device(**line.chip._asdict()), candidates=candidates([line])
        )
        for line in lines
    ]
    return ImportedPage(rows=rows, next=after + limit if after + limit < total else None, total=total)


@router.get(
    "/export",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/plain": _BINARY, "text/csv": _BINARY, "application/zip": _BINARY}}},
)
def export_file(
    farm: TheFarm,
    format: Literal[Format, "bundle"],
    arch: AnyArch,
    num_cu: NumCu = None,
    model: Text = None,
    source: Source | None = None,
    campaign: Text = None,
    problem: Annotated[tuple[str, ...], Query(description="For a bundle: only these keys or commands")] = (),
) -> Response:
    """Each solver's best verified kernel, and the imported rows. `fdb` and `perfdb` hold one chip's.

    A `bundle` holds one device's winners, ready to run.
    """
    selection = Selection(arch, num_cu, model, campaign)
    if format == "bundle":
        if source == "imported":
            raise ApiError(422, "source", "imported rows cannot be run, so a bundle has none")
        return _bundle(farm.store, selection, problem)
    if problem:
        raise ApiError(422, "problem", "only a bundle can be limited to some problems")
    export = Export(farm.store, selection, source)
    with as_field_error("arch"):
        chip = None if format == "csv" else export.only_chip(format)
    name = "finfarm.csv" if format == "csv" or chip is None else chip.file_name(format)
    file = TemporaryFile("w+", encoding="utf-8", newline="")  # noqa: SIM115 (the response closes it)
    export.write(format, file, chip)  # all of it first, so that a slow client holds no transaction open
    return StreamingResponse(
        _blocks(file),
        media_type="text/csv" if format == "csv" else "text/plain",
        headers={"Content-Disposition": f'attachment; filename="{name}"'},
    )


def _bundle(store: Store, selection: Selection, texts: tuple[str, ...]) -> Response:
    with as_field_error("problem"):
        requests = [replace(request, where="problem") for text in texts for request in parse_problem(text)]
    with as_field_error("arch"):
        contents, missing = gather(store, selection, requests or None)
    if missing:
        raise ApiError.of(422, missing)
    disposition = f'attachment; filename="{contents.manifest.arch}.bundle"'
    return Response(
        contents.pack(), media_type="application/zip", headers={"Content-Disposition": disposition}
    )


def _keys(problem: str) -> list[str]:
    try:
        return [
            key
            for request in parse_problem(problem)
            for key in operation_of(request.problem).key_spellings(request.problem)
        ]
    except RefusedError:
        if not is_key(problem):
            raise
        return [problem]  # a file may hold problems that finfarm does not cover


def _blocks(file: IO[str]) -> Iterator[str]:
    with file:
        file.seek(0)
        while block := file.read(2**16):
            yield block
