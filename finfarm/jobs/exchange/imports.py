"""Importing MIOpen's databases."""

import sys
from collections.abc import Iterable
from io import BufferedReader

from pydantic import BaseModel, Field

from finfarm.core import RefusedError
from finfarm.db import Store
from finfarm.formats import Fault
from finfarm.formats.dbfiles import read_database
from finfarm.formats.dbtext import Line, arch_name, named_chip
from finfarm.formats.logs import MAX_FAULTS
from finfarm.jobs.results import Device, Error, Printable

_BATCH = 5000  # lines a transaction, so that other writers never wait for long


class Import(BaseModel):
    """What one file gave."""

    file: Printable
    devices: list[Device] = []
    rows: int = Field(default=0, description="The solver entries that were good")
    changed: int = Field(default=0, description="The keys that were new or got new values")
    notes: list[str] = []


class Imports(BaseModel):
    results: list[Import] = []
    errors: list[Error] = []


def import_database(
    store: Store, stream: BufferedReader, name: str, arch: str | None = None, num_cu: int | None = None
) -> Imports:
    """Keep a file's good rows and report the bad ones. Raises RefusedError if the whole file is unusable."""
    done, chips, bad = Import(file=name), set(), 0
    faults: list[Fault] = []
    batch: list[Line] = []
    for each in read_database(stream, name, arch, num_cu):
        if isinstance(each, Fault):
            bad += 1
            faults += [each] if bad <= MAX_FAULTS else []
            continue
        batch.append(each)
        chips.add(each.chip)
        done.rows += len(each.values)
        if len(batch) == _BATCH:
            done.changed += store.imported.merge(batch)
            batch.clear()
    done.changed += store.imported.merge(batch)
    if not done.rows and not bad:
        raise RefusedError("the file holds no rows" + (f" for {arch}" if arch else ""))
    if bad > MAX_FAULTS:
        faults.append(Fault(name, f"{bad - MAX_FAULTS} more lines are bad"))
    done.devices = [Device(**chip._asdict()) for chip in sorted(chips)]
    named = named_chip(name)[0]
    if arch and named and all(chip.arch != named for chip in chips):
        done.notes.append(f"imported for {arch}, though the file's name says {named}")
    return Imports(results=[done] if done.rows else [], errors=Error.of(faults))


def import_files(store: Store, names: Iterable[str], arch: str | None, num_cu: int | None) -> Imports:
    """An unusable file costs only itself. "-" is standard input."""
    whole, arch = Imports(), None if arch is None else arch_name(arch)
    for name in names:
        try:
            with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as stream:
                one = import_database(store, stream, name, arch, num_cu)
        except (RefusedError, OSError) as error:
            one = Imports(errors=[Error(where=name, message=getattr(error, "strerror", None) or str(error))])
        whole.results += one.results
        whole.errors += one.errors
    return whole
