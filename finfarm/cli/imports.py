"""`finfarm import`."""

from typing import Annotated

import typer

from finfarm.cli.options import Db, Json, NumCu

app = typer.Typer()


@app.command("import")
def import_(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE", help="A find-db, a text or SQLite perf-db, or exported CSV; .bz2 too."
        ),
    ],
    arch: Annotated[
        str | None, typer.Option("--arch", metavar="ARCH", help="By default the one in the file's name.")
    ] = None,
    num_cu: NumCu = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Import MIOpen's find-db and perf-db files.

    Their rows can be queried and exported, but never run.
    """
    from finfarm.cli import report, tables
    from finfarm.db import Store
    from finfarm.jobs.exchange.imports import import_files

    with Store(db) as store:
        done = import_files(store, files, arch, num_cu)
    if done.results and not as_json:
        rows = (
            (each.file, ", ".join(f"{d.arch}/{d.num_cu}" for d in each.devices), each.rows, each.changed)
            for each in done.results
        )
        tables.table(["file", "device", ">rows", ">keys changed"], rows)
        for result in done.results:
            for text in result.notes:
                report.note(result.file, text)
    report.exit_with(done if as_json else None, done.errors, report.DONE if done.results else report.UNUSABLE)
