"""`finfarm export`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from finfarm.cli.options import Db, Dynamic, Json, NumCu

if TYPE_CHECKING:
    from finfarm.jobs.results import Error

app = typer.Typer()


class Format(StrEnum):
    FDB = "fdb"
    PERFDB = "perfdb"
    CSV = "csv"
    BUNDLE = "bundle"
    C = "c"


class Source(StrEnum):
    MEASURED = "measured"
    IMPORTED = "imported"


@contextmanager
def _keeping(errors: "list[Error]") -> Iterator[None]:
    """A refusal keeps the errors that came before it, which may be why there is nothing to export."""
    from finfarm.cli.report import NothingUsableError
    from finfarm.core import RefusedError
    from finfarm.formats import Fault

    try:
        yield
    except RefusedError as refusal:
        earlier = (Fault(error.where, error.message) for error in errors)
        raise NothingUsableError([*earlier, Fault("request", str(refusal))]) from None


@app.command()
def export(
    form: Annotated[
        Format,
        typer.Option("--format", metavar="F", case_sensitive=False, help="fdb, perfdb, csv, bundle or c."),
    ],
    out: Annotated[
        str,
        typer.Option(
            metavar="PATH", help="A file (.bz2 compresses), a folder for one file a chip, or - for stdout."
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT", help="For a bundle or C: the workload. By default all that is tuned."
        ),
    ] = None,
    arch: Annotated[
        str | None,
        typer.Option("--arch", metavar="ARCH", help="By default the one in PATH's name, else all."),
    ] = None,
    num_cu: NumCu = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only what was measured on this model.")
    ] = None,
    source: Annotated[
        Source | None, typer.Option(metavar="KIND", help="Only measured, or only imported rows.")
    ] = None,
    campaign: Annotated[
        str | None, typer.Option(metavar="LABEL", help="This campaign's results, not those that are served.")
    ] = None,
    predicted: Annotated[
        bool,
        typer.Option(
            "--predicted",
            help="For a bundle or C: give untuned problems their predicted, unverified kernels.",
        ),
    ] = False,
    dynamic: Dynamic = False,
    user_db: Annotated[
        bool,
        typer.Option(
            "--user-db", help="Merge the imported rows into MIOpen's user databases in the folder PATH."
        ),
    ] = False,
    miopen_version: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION", help="For --user-db. By default the one in the imported files' names."
        ),
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write the results as a bundle, C, CSV or MIOpen's files.

    A file appears whole or not at all.
    """
    from finfarm.cli import report
    from finfarm.cli.inputs import open_existing, read
    from finfarm.core import RefusedError
    from finfarm.formats import Reading
    from finfarm.formats.chips import Kind
    from finfarm.jobs.exchange import bundling, exports
    from finfarm.jobs.exchange.exports import Export, Exports, Written
    from finfarm.jobs.exchange.selection import Selection
    from finfarm.jobs.exchange.user_db import save as save_user_db
    from finfarm.jobs.results import Error

    kernels = form in (Format.BUNDLE, Format.C)
    if kernels and source is Source.IMPORTED:
        raise RefusedError("imported rows cannot be run, so a bundle has none")
    if not kernels and (inputs or predicted or dynamic):
        given = "an INPUT" if inputs else "--predicted" if predicted else "--dynamic"
        raise RefusedError(f"only a bundle or C takes {given}")
    if out == "-" and form is Format.C:
        raise RefusedError("C is two files, so it cannot go to standard output")
    if out == "-" and as_json:
        raise RefusedError("--json and --out - cannot share standard output")
    user_db = user_db or miopen_version is not None
    if user_db and (form not in (Format.FDB, Format.PERFDB) or out == "-" or Path(out).is_file()):
        raise RefusedError("--user-db takes --format fdb or perfdb, and a folder")
    if user_db and (source is Source.MEASURED or model is not None or campaign is not None):
        raise RefusedError("--user-db writes only imported rows, since MIOpen cannot run finfarm's solvers")
    reading, selection = read(inputs) if inputs else Reading(), Selection(arch, num_cu, model, campaign)
    errors, written = Error.of(reading.errors), {}
    with open_existing(db) as store, _keeping(errors):
        if not (inputs or user_db or source is Source.IMPORTED):
            errors += selection.unknown(store)
        if user_db:
            written = save_user_db(store, selection, cast("Kind", form.value), out, miopen_version)
        elif kernels:
            gather = bundling.gather_or_predict if predicted else bundling.gather
            contents, missing = gather(store, selection, reading.requests or None, dynamic)
            errors += missing
            if out == "-":
                sys.stdout.buffer.write(contents.pack())
            else:
                paths = (
                    bundling.save_as_c(contents, out) if form is Format.C else [bundling.save(contents, out)]
                )
                written = dict.fromkeys(paths, len(contents.manifest.winners))
            if unverified := sum(not winner.verified for winner in contents.manifest.winners):
                print(f"predicted, and marked as unverified: {unverified} of the kernels", file=sys.stderr)
        else:
            kind = cast("exports.Format", form.value)
            rows = Export(store, selection, source.value if source else None)
            if out == "-":
                rows.write(kind, sys.stdout)
            else:
                written = rows.save(kind, out)
    unit = "kernel" if kernels else "row"
    for path, count in written.items():
        print(f"wrote {count} {unit}{'s' * (count != 1)} to {path}", file=sys.stderr)
    results = [Written(file=str(path), rows=count) for path, count in written.items()]
    report.exit_with(Exports(results=results, errors=errors) if as_json else None, errors)
