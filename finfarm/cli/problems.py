"""`finfarm problems`."""

import typer

from finfarm.cli.options import Inputs, Json, Strict

app = typer.Typer()


@app.command()
def problems(inputs: Inputs, as_json: Json = False, strict: Strict = False) -> None:
    """Show how the input is read: the distinct problems, and how often each is asked for."""
    from finfarm.cli import report
    from finfarm.jobs.results import Entry, Error, Report, entry

    def show(results: list[Entry]) -> None:
        report.table([">count", "key", "command"], ((each.count, each.key, each.command) for each in results))

    reading = report.read(inputs, strict)
    results = [Entry(**entry(request)) for request in reading.requests]
    report.finish(Report[Entry](results=results, errors=Error.of(reading.errors)), as_json, show)
