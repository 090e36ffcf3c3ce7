"""`finfarm problems`."""

import typer

from finfarm.cli.options import Inputs, Json, Strict

app = typer.Typer()


@app.command()
def problems(inputs: Inputs, as_json: Json = False, strict: Strict = False) -> None:
    """Show how the input is read: the distinct problems, and how often each is asked for."""
    from finfarm.cli import report
    from finfarm.jobs.results import Entry, Error, Report, entry

    class Problems(Report[Entry]):
        skipped: dict[str, int]  # the calls of other operations

    def show(results: list[Entry]) -> None:
        report.table([">count", "key", "command"], ((each.count, each.key, each.command) for each in results))

    reading = report.read(inputs, strict)
    results = [Entry(**entry(request)) for request in reading.requests]
    found = Problems(results=results, errors=Error.of(reading.errors), skipped=reading.skipped)
    report.finish(found, as_json, show)
