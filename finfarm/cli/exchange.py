"""`finfarm import` and `finfarm export`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn, cast

import typer

from finfarm.cli.options import Db, Json, NumCu

if TYPE_CHECKING:
    from finfarm.jobs.bundling import Selection
    from finfarm.jobs.exports import Format as TextFormat

app = typer.Typer()


class Format(StrEnum):
    FDB = "fdb"
    PERFDB = "perfdb"
    CSV = "csv"
    BUNDLE = "bundle"


class Source(StrEnum):
    MEASURED = "measured"
    IMPORTED = "imported"


@app.command("import")
def import_(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...", help="A find-db, a text or SQLite perf-db, or exported CSV; .bz2 too."
        ),
    ],
    arch: Annotated[
        str | None, typer.Option("--arch", metavar="ARCH", help="By default the one in the file's name.")
    ] = None,
    num_cu: NumCu = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Import MIOpen's databases. Their rows can be queried and exported, but never run."""
    from finfarm.cli import report
    from finfarm.db import Store
    from finfarm.formats.dbtext import arch_name
    from finfarm.jobs.imports import Imports, import_database
    from finfarm.jobs.results import Error
    from finfarm.problems import RefusedError

    arch = None if arch is None else arch_name(arch)
    whole = Imports()
    with Store(db) as store:
        for name in files:
            try:
                with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as stream:
                    one = import_database(store, stream, name, arch, num_cu)
            except (RefusedError, OSError) as error:
                one = Imports(
                    errors=[Error(where=name, message=getattr(error, "strerror", None) or str(error))]
                )
            whole.results += one.results
            whole.errors += one.errors

    if as_json:
        print(whole.model_dump_json(indent=2))
    elif whole.results:
        rows = (
            (each.file, ", ".join(f"{d.arch}/{d.num_cu}" for d in each.devices), each.rows, each.changed)
            for each in whole.results
        )
        report.table(["file", "device", ">rows", ">keys changed"], rows)
    for result in whole.results:
        for note in result.notes:
            print(f"note: {result.file}: {note}", file=sys.stderr)
    for fault in whole.errors:
        print(f"error: {fault.where}: {fault.message}", file=sys.stderr)
    raise typer.Exit(report.UNUSABLE if not whole.results else report.FAILED if whole.errors else report.DONE)


@app.command()
def export(
    form: Annotated[Format, typer.Option("--format", case_sensitive=False, help="What to write.")],
    out: Annotated[
        str,
        typer.Option(
            metavar="PATH", help="A file (.bz2 compresses), a folder for one file a chip, or - for stdout."
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[INPUT]...", help="For a bundle: the workload. By default all that is tuned."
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
    source: Annotated[Source | None, typer.Option(help="Only these rows. By default both kinds.")] = None,
    campaign: Annotated[
        str | None, typer.Option(metavar="LABEL", help="This campaign's results, not those that are served.")
    ] = None,
    db: Db = None,
) -> None:
    """Write the results to a file, which appears whole or not at all."""
    from finfarm.db import Store
    from finfarm.jobs.bundling import Selection
    from finfarm.jobs.exports import Export
    from finfarm.problems import RefusedError

    if form is Format.BUNDLE:
        if source is Source.IMPORTED:
            raise RefusedError("imported rows cannot be run, so a bundle has none")
        _export_bundle(Selection(arch, num_cu, model, campaign), inputs, out, db)
    if inputs:
        raise RefusedError("only a bundle takes an INPUT")
    kind = cast("TextFormat", form.value)
    with Store(db) as store:
        rows = Export(store, arch, num_cu, model, source.value if source else None, campaign)
        if out == "-":
            rows.write(kind, sys.stdout)
        else:
            for path, count in rows.save(kind, out).items():
                print(f"wrote {count} rows to {path}", file=sys.stderr)


def _export_bundle(selection: "Selection", inputs: list[str] | None, out: str, db: str | None) -> NoReturn:
    from finfarm.cli import report
    from finfarm.db import Store
    from finfarm.formats.output import atomic
    from finfarm.jobs.results import Entry, Error, Report

    reading = report.read(inputs) if inputs else None
    with Store(db) as store:
        contents, missing = selection.bundle(store, reading.requests if reading else None)
    if out == "-":
        sys.stdout.buffer.write(contents.pack())
    else:
        path = Path(out)
        if path.is_dir() or out.endswith("/"):
            path.mkdir(parents=True, exist_ok=True)
            path /= f"{contents.manifest.arch}.bundle"
        with atomic(path) as file:
            file.buffer.write(contents.pack())
        print(f"wrote {len(contents.manifest.winners)} kernels to {path}", file=sys.stderr)
    report.finish(
        Report[Entry](errors=[*Error.of(reading.errors if reading else ()), *missing]), False, print
    )
