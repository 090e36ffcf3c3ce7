"""Importing MIOpen's databases."""

import sys
from collections import Counter
from collections.abc import Iterable
from io import BufferedReader
from pathlib import Path

from pydantic import BaseModel, Field

from finfarm.core import RefusedError
from finfarm.db import Store
from finfarm.formats import Fault
from finfarm.formats.chips import Chip, arch_name, file_name, named_chip
from finfarm.formats.dbfiles import read_database
from finfarm.formats.dbtext import Line
from finfarm.jobs.exchange.hints import import_hints, is_report
from finfarm.jobs.results import Device, Error, Printable

_BATCH = 5000  # lines a transaction, so that other writers never wait for long
_PLACES = 10  # listed for each kind of bad row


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


class _Faults:
    """One file's bad rows, by kind."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counts = Counter[str]()
        self.first: dict[str, list[Fault]] = {}

    def add(self, fault: Fault) -> None:
        self.counts[fault.kind] += 1
        if self.counts[fault.kind] <= _PLACES:
            self.first.setdefault(fault.kind, []).append(fault)

    def errors(self) -> list[Error]:
        errors = []
        for kind, (first, *others) in self.first.items():
            places = ", ".join(fault.where.removeprefix(self.name).lstrip(": ") for fault in others)
            count = f" ({self.counts[kind]} lines like this; also {places}{', …' * (self.counts[kind] > _PLACES)})"
            errors.append(Error(where=first.where, message=first.message + count * bool(others)))
        return errors


def import_database(
    store: Store, stream: BufferedReader, name: str, arch: str | None = None, num_cu: int | None = None
) -> Imports:
    """Keep a file's good rows and report the bad ones. Raises RefusedError if the whole file is unusable."""
    done, chips, faults = Import(file=name), set(), _Faults(name)
    batch: list[Line] = []
    for each in read_database(stream, name, arch, num_cu):
        if isinstance(each, Fault):
            faults.add(each)
            continue
        batch.append(each)
        chips.add(each.chip)
        done.rows += len(each.values)
        if len(batch) == _BATCH:
            done.changed += store.imported.merge(batch)
            batch.clear()
    done.changed += store.imported.merge(batch)
    if not done.rows and not faults.counts:
        raise RefusedError("the file holds no rows" + (f" for {arch}" if arch else ""))
    done.devices = [Device(**chip._asdict()) for chip in sorted(chips)]
    named, given = named_chip(Path(name).name)[0], file_name(Path(name).name)
    if given and (chip := named_chip(given.base)) in chips:
        store.imported.add_file_name(Chip._make(chip), given)
    if arch and named and all(chip.arch != named for chip in chips):
        done.notes.append(f"imported for {arch}, though the file's name says {named}")
    return Imports(results=[done] if done.rows else [], errors=faults.errors())


def _import_report(store: Store, stream: BufferedReader, name: str) -> Imports:
    device, rows, changed = import_hints(store, stream)
    note = "its winners are hints for `tune` and for predictions on the report's device, and are never served"
    return Imports(results=[Import(file=name, devices=[device], rows=rows, changed=changed, notes=[note])])


def import_files(store: Store, names: Iterable[str], arch: str | None, num_cu: int | None) -> Imports:
    """An unusable file does not stop the others. "-" is standard input."""
    whole, arch = Imports(), None if arch is None else arch_name(arch)
    for name in names:
        try:
            with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as stream:
                if is_report(stream.peek()):
                    one = _import_report(store, stream, name)
                else:
                    one = import_database(store, stream, name, arch, num_cu)
        except (RefusedError, OSError) as error:
            one = Imports(errors=[Error(where=name, message=getattr(error, "strerror", None) or str(error))])
        whole.results += one.results
        whole.errors += one.errors
    return whole
