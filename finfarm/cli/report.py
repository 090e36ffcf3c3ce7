"""How every command ends: results on stdout, notes and errors on stderr, and the exit status."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NoReturn

from pydantic import BaseModel

from finfarm.core import RefusedError
from finfarm.formats import Fault
from finfarm.jobs.results import E, Entry, Error, Report

DONE, FAILED, UNUSABLE, INTERRUPTED = 0, 1, 2, 130


class NothingUsableError(RefusedError):
    """No problem could be read from the inputs, for these reasons."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__("; ".join(fault.message for fault in faults))
        self.faults = faults


def note(where: str, text: str) -> None:
    print(f"note: {where}: {text}", file=sys.stderr)


def print_error(error: Error) -> None:
    print(f"error: {error.where}: {error.message}", file=sys.stderr)


def finish(report: Report[E], as_json: bool, show: Callable[[list[E]], None], status: int = DONE) -> NoReturn:
    """End a command that works on problems. Without JSON, a note that several of them share is printed once."""
    if report.results and not as_json:
        show(report.results)
        noted = defaultdict(list)
        for result in report.results:
            for text in result.notes:
                noted[text].append(result.key)
        for text, (key, *others) in noted.items():
            note(f"{key} and {len(others)} more" if others else key, text)
    exit_with(report if as_json else None, report.errors, status)


def exit_with(document: BaseModel | None, errors: Sequence[Error] = (), status: int = DONE) -> NoReturn:
    """Print the JSON, if there is any, and the errors, which make the status FAILED unless it is another."""
    if document:
        print(document.model_dump_json(indent=2))
    for error in errors:
        print_error(error)
    sys.exit(status or (FAILED if errors else DONE))


def exit_on_error(error: Exception, as_json: bool) -> NoReturn:
    """End a command that could not go on. Any error but these is a fault of ours, and keeps its traceback."""
    if isinstance(error, NothingUsableError):
        errors = Error.of(error.faults)
    elif isinstance(error, RefusedError | OSError):
        errors = [Error(where="request", message=str(error))]
    else:
        from sqlalchemy.exc import DBAPIError  # slow to load, and some commands open no database

        if not isinstance(error, DBAPIError):
            raise error
        errors = [Error(where="database", message=str(error.orig))]
    exit_with(Report[Entry](errors=errors) if as_json else None, errors, UNUSABLE)
