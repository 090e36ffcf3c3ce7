"""Reading a command's INPUT, and the database of a command that only reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from finfarm.cli.report import NothingUsableError, note
from finfarm.formats import Fault, Reading, read_inputs
from finfarm.formats.inputs import only_skipped
from finfarm.formats.records import counted
from finfarm.jobs.batch import aim

if TYPE_CHECKING:
    from finfarm.db import Store


def read(
    inputs: Sequence[str], *, strict: bool = False, arch: str | None = None, num_cu: int | None = None
) -> Reading:
    reading = read_inputs(inputs)
    if reading.skipped and (reading.requests or reading.errors):
        note("skipped other operations", counted(reading.skipped))
    if not reading.requests:
        raise NothingUsableError(reading.errors or [only_skipped(reading)])
    noted = [request for request in reading.requests if strict and request.notes]
    return replace(
        reading,
        requests=aim((each for each in reading.requests if not (strict and each.notes)), arch, num_cu),
        errors=[*reading.errors, *(Fault(each.where, "; ".join(each.notes)) for each in noted)],
    )


def open_existing(db: str | None) -> "Store":
    """The database, or with a note an empty one in its place. Nothing is created."""
    from finfarm.db import Store
    from finfarm.db.connection import describe, for_reading, locate

    named = locate(db)
    if (url := for_reading(named)) != named:
        note(describe(named), "this database does not exist, so it is read as an empty one")
    return Store(url)
