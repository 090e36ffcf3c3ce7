"""Importing MIOpen's databases, reading what was imported, and exporting."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse

from finfarm.core import RefusedError
from finfarm.core.registry import is_key, operation_of
from finfarm.formats import parse_problem
from finfarm.formats.chips import Kind, arch_name
from finfarm.jobs.exchange.exports import Format, Source
from finfarm.jobs.exchange.imports import Imports
from finfarm.jobs.exchange.selection import Selection
from finfarm.jobs.find.imported import candidates
from finfarm.jobs.results import Device
from finfarm.service.api.context import TheFarm
from finfarm.service.api.errors import ApiError, as_field_error, refusals
from finfarm.service.api.files import import_body, write_bundle, write_rows
from finfarm.service.api.routes.parameters import (
    BINARY,
    PRINTABLE,
    After,
    Arch,
    Body,
    Name,
    NumCu,
    PageSize,
    json_reply,
)
from finfarm.service.api.subprocesses import Pool
from finfarm.service.models import ImportedPage, ImportedRow

router = APIRouter(prefix="/v1", tags=["import and export"])

_BODY = {
    "required": True,
    "description": "A find-db, a text or SQLite perf-db, or exported CSV. It may be compressed with bzip2.",
    "content": {"application/octet-stream": BINARY},
}
_MEDIA_TYPES = {"csv": "text/csv", "bundle": "application/zip"}

Text = Annotated[str | None, Query(max_length=200, pattern=PRINTABLE)]


def _arch(arch: Arch = None) -> str | None:
    with as_field_error("arch"):
        return None if arch is None else arch_name(arch)


AnyArch = Annotated[str | None, Depends(_arch)]


@router.post("/import", response_model=Imports, responses=refusals(413), openapi_extra={"requestBody": _BODY})
async def import_file(
    farm: TheFarm, body: Body, arch: AnyArch, num_cu: NumCu = None, name: Name = None
) -> Response:
    """Keep a file's good rows. The bad ones are listed in `errors`. The name may give the chip."""
    return json_reply(
        await farm.subprocesses.run(Pool.IMPORT, import_body, body, name or "body", arch, num_cu)
    )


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
    """The imported lines, for any arch, whether or not it is a target."""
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
    responses={200: {"content": {"text/plain": BINARY, "text/csv": BINARY, "application/zip": BINARY}}},
)
async def export_file(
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

    A `bundle` holds one device's winners, ready to run. The header Finfarm-Left-Out counts the problems that are
    missing because their operation is not installed.
    """
    selection = Selection(arch, num_cu, model, campaign)
    if format == "bundle" and source == "imported":
        raise ApiError(422, "source", "imported rows cannot be run, so a bundle has none")
    if format != "bundle" and problem:
        raise ApiError(422, "problem", "only a bundle can be limited to some problems")
    with NamedTemporaryFile() as temporary:  # written whole, so that a slow client holds no transaction open
        path = Path(temporary.name)
        if format == "bundle":
            name, left_out = await farm.subprocesses.run(Pool.EXPORT, write_bundle, path, selection, problem)
        else:
            name, left_out = await farm.subprocesses.run(
                Pool.EXPORT, write_rows, path, format, selection, source
            )
        return StreamingResponse(
            _blocks(path.open("rb")),
            media_type=_MEDIA_TYPES.get(format, "text/plain"),
            headers={
                "Content-Disposition": f'attachment; filename="{name}"',
                "Finfarm-Left-Out": str(left_out),
            },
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


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while block := file.read(2**16):
            yield block
