"""`finfarm compile`."""

from pathlib import Path
from typing import Annotated

import typer

from finfarm.cli.options import Arch, Db, Dynamic, Inputs, Json, NumCu, Solvers, Strict

app = typer.Typer()


@app.command()
def compile(
    inputs: Inputs,
    arch: Arch = None,
    num_cu: NumCu = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help="Write the code objects to this folder."),
    ] = None,
    solver: Solvers = None,
    dynamic: Dynamic = False,
    server: Annotated[
        str | None,
        typer.Option("--server", metavar="URL", help="Compile on this farm. FINFARM_TOKEN is its token."),
    ] = None,
    db: Db = None,
    as_json: Json = False,
    strict: Strict = False,
) -> None:
    """Compile for any arch, with no GPU.

    Builds each solver's best known kernel, and shows what it uses.
    """
    from finfarm.cli import report, tables
    from finfarm.cli.inputs import read
    from finfarm.core import RefusedError
    from finfarm.db import Store
    from finfarm.jobs.batch import each
    from finfarm.jobs.compile import Builder
    from finfarm.jobs.solvers import solver_names
    from finfarm.tuning.compiler import CompilePool

    if server is not None and db:
        raise RefusedError("--server takes no --db")
    if dynamic:
        solver = list(solver_names(solver or (), dynamic))
    if server is None:
        reading, names = read(inputs, strict=strict, arch=arch, num_cu=num_cu), solver_names(solver or ())
    else:  # the server has its own solvers, and takes a missing arch from its workers
        reading, names = read(inputs, strict=strict), tuple(solver or ())
    if out:
        out.mkdir(parents=True, exist_ok=True)
    if server is not None:
        from finfarm.cli.remote import compile_remotely

        report.finish(
            compile_remotely(server, reading, arch, num_cu, out, solvers=names), as_json, tables.compiled
        )
    with Store(db) as store, CompilePool() as pool:
        builder = Builder(store, pool, names, out)
        compiled = each(reading, builder.compile)
    report.finish(compiled, as_json, tables.compiled)
