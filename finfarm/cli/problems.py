"""`finfarm problems`."""

import typer

from finfarm.cli.options import Inputs, Json, Strict

app = typer.Typer()


@app.command()
def problems(inputs: Inputs, as_json: Json = False, strict: Strict = False) -> None:
    """Show how the input is read.

    Lists the distinct problems, and how often each is asked for.
    """
    from finfarm.cli import report, tables
    from finfarm.cli.inputs import read
    from finfarm.jobs.results import Entry, Error, Report, entry

    class Problems(Report[Entry]):
        skipped: dict[str, int]  # the calls of other operations

    reading = read(inputs, strict=strict)
    results = [Entry(**entry(request)) for request in reading.requests]
    found = Problems(results=results, errors=Error.of(reading.errors), skipped=reading.skipped)
    report.finish(found, as_json, tables.listed)
