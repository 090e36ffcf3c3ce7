"""`finfarm solvers`."""

import json

import typer

from finfarm.cli.options import Arch, Json, NumCu, OptionalInputs, Strict

app = typer.Typer()


@app.command()
def solvers(
    inputs: OptionalInputs = None,
    arch: Arch = None,
    num_cu: NumCu = None,
    as_json: Json = False,
    strict: Strict = False,
) -> None:
    """List the solvers, or say which apply and why the others don't."""
    from finfarm.cli import report, tables
    from finfarm.cli.inputs import read
    from finfarm.jobs.batch import each
    from finfarm.jobs.solvers import applicability, catalogue

    if inputs:
        reading = read(inputs, strict=strict, arch=arch, num_cu=num_cu)
        report.finish(each(reading, applicability), as_json, tables.surveyed)
    listed = [solver.model_dump() for solver in catalogue()]
    if as_json:
        print(json.dumps({"solvers": listed}, indent=2))
    else:
        rows = ([each["name"], each["operation"], each["algorithm"], each["summary"]] for each in listed)
        tables.table(["solver", "operation", "algorithm", "summary"], rows)
