"""`finfarm find`."""

from typing import Annotated

import typer

from finfarm.cli.options import Arch, Db, Dynamic, Inputs, Json, NumCu, Strict

app = typer.Typer()


@app.command()
def find(
    inputs: Inputs,
    max_workspace: Annotated[
        int | None, typer.Option(min=0, metavar="BYTES", help="The most scratch memory a kernel may need.")
    ] = None,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Only kernels that give the same bits on every run.")
    ] = False,
    runnable: Annotated[
        bool, typer.Option("--runnable", help="Pass over imported rows, which finfarm cannot run.")
    ] = False,
    dynamic: Dynamic = False,
    arch: Arch = None,
    num_cu: NumCu = None,
    db: Db = None,
    as_json: Json = False,
    strict: Strict = False,
) -> None:
    """Give the best known kernel at once, measured or predicted."""
    from finfarm.cli import report, tables
    from finfarm.cli.inputs import open_existing, read
    from finfarm.jobs.batch import each
    from finfarm.jobs.find.lookup import Limits, find

    reading = read(inputs, strict=strict, arch=arch, num_cu=num_cu)
    limits = Limits(max_workspace, deterministic, runnable, dynamic)
    with open_existing(db) as store:
        found = each(reading, lambda request: find(store, request, limits))
    report.finish(found, as_json, tables.found)
