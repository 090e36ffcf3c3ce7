"""What every command does first and last: read its inputs, and print a report with the right exit status."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from sqlalchemy.exc import DBAPIError

from finfarm.formats import Fault, Reading, read_inputs
from finfarm.jobs.batch import aim
from finfarm.jobs.results import E, Entry, Error, Report
from finfarm.problems import RefusedError

DONE, FAILED, UNUSABLE, INTERRUPTED = 0, 1, 2, 130


class NothingUsableError(RefusedError):
    """No problem could be read from the inputs, for these reasons."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__("; ".join(fault.message for fault in faults))
        self.faults = faults


def read(
    inputs: Sequence[str], strict: bool = False, arch: str | None = None, num_cu: int | None = None
) -> Reading:
    aim([], arch, num_cu)  # a bad arch is refused before a long log is read
    reading = read_inputs(inputs)
    if reading.skipped:
        calls = ", ".join(f"{number} {name}" for name, number in reading.skipped.items())
        print(f"note: skipped other operations: {calls}", file=sys.stderr)
    if not reading.requests:
        raise NothingUsableError(reading.errors or [Fault("input", "it holds no convolution or batch norm")])
    noted = [request for request in reading.requests if strict and request.notes]
    return replace(
        reading,
        requests=aim((each for each in reading.requests if not (strict and each.notes)), arch, num_cu),
        errors=[*reading.errors, *(Fault(each.where, "; ".join(each.notes)) for each in noted)],
    )


def finish(report: Report[E], as_json: bool, show: Callable[[list[E]], None], status: int = DONE) -> NoReturn:
    """Print the results on stdout, as JSON or through `show`, and the notes and errors on stderr."""
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        if report.results:
            show(report.results)
        for result in report.results:
            for note in result.notes:
                print(f"note: {result.key}: {note}", file=sys.stderr)
    _complain(report.errors)
    raise typer.Exit(status or (FAILED if report.errors else DONE))


def give_up(error: Exception, as_json: bool) -> NoReturn:
    """End a command that could not go on. Any error but these is a fault of ours, and keeps its traceback."""
    if isinstance(error, NothingUsableError):
        errors = Error.of(error.faults)
    elif isinstance(error, DBAPIError):
        errors = [Error(where="database", message=str(error.orig))]
    elif isinstance(error, RefusedError | OSError):
        errors = [Error(where="request", message=str(error))]
    else:
        raise error
    if as_json:
        print(Report[Entry](errors=errors).model_dump_json(indent=2))
    _complain(errors)
    sys.exit(UNUSABLE)


def _complain(errors: Iterable[Error]) -> None:
    for error in errors:
        print(f"error: {error.where}: {error.message}", file=sys.stderr)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows as plain text. A header that starts with > is a column of numbers."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        number = header.startswith(">")
        grid.add_column(
            header.lstrip(">"), justify="right" if number else "left", no_wrap=number, overflow="fold"
        )
    for row in rows:
        grid.add_row(*("" if cell is None else str(cell) for cell in row))
    width = None if sys.stdout.isatty() else 10_000  # a pipe gets each row on one line
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as text:
        console.print(grid)
    print("\n".join(line.rstrip() for line in text.get().splitlines()))
