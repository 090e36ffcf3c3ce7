"""`finfarm export`."""

import sys
from enum import StrEnum
from typing import Annotated, cast

import typer

from finfarm.cli.options import Db, Json, NumCu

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
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write the results as a find-db, a perf-db, CSV, a bundle or C source.

    A file appears whole or not at all.
    """
    from finfarm.cli import report
    from finfarm.cli.inputs import read
    from finfarm.core import RefusedError
    from finfarm.db import Store
    from finfarm.formats import Reading
    from finfarm.jobs.exchange import bundling, exports
    from finfarm.jobs.exchange.exports import Export, Exports, Written
    from finfarm.jobs.exchange.selection import Selection
    from finfarm.jobs.results import Error

    kernels = form in (Format.BUNDLE, Format.C)
    if kernels and source is Source.IMPORTED:
        raise RefusedError("imported rows cannot be run, so a bundle has none")
    if not kernels and (inputs or predicted):
        raise RefusedError(f"only a bundle or C takes {'an INPUT' if inputs else '--predicted'}")
    if out == "-" and form is Format.C:
        raise RefusedError("C is two files, so it cannot go to standard output")
    if out == "-" and as_json:
        raise RefusedError("--json and --out - cannot share standard output")
    reading, selection = read(inputs) if inputs else Reading(), Selection(arch, num_cu, model, campaign)
    errors, written = Error.of(reading.errors), {}
    with Store(db) as store:
        if kernels:
            gather = bundling.gather_or_predict if predicted else bundling.gather
            contents, missing = gather(store, selection, reading.requests or None)
            errors += missing
            if out == "-":
                sys.stdout.buffer.write(contents.pack())
            else:
                paths = (
                    bundling.save_as_c(contents, out) if form is Format.C else [bundling.save(contents, out)]
                )
                written = dict.fromkeys(paths, len(contents.manifest.winners))
            if unverified := sum(not winner.verified for winner in contents.manifest.winners):
                print(f"{unverified} of the kernels are predicted, and marked as unverified", file=sys.stderr)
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
    report.leave(Exports(results=results, errors=errors) if as_json else None, errors)
