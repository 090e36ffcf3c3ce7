"""Importing MIOpen's databases, and answering from what was imported."""

from io import BufferedReader

from pydantic import BaseModel, Field

from finfarm.db import Store
from finfarm.formats import Fault, Request
from finfarm.formats.dbfiles import read_database
from finfarm.formats.dbtext import Chip, Line, Timing, named_chip
from finfarm.formats.keys import spellings
from finfarm.formats.logs import MAX_FAULTS
from finfarm.jobs.results import Candidate, Device, Error, Printable, Result, entry
from finfarm.problems import RefusedError, Target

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


def candidates(lines: list[Line]) -> list[Candidate]:
    """Each solver with its time from a find-db and its parameters from a perf-db, the fastest first."""
    values: dict[str, dict[str, str]] = {"fdb": {}, "perfdb": {}}
    for line in lines:
        values[line.kind] = line.values | values[line.kind]
    timings = {solver: Timing.of(value) for solver, value in values["fdb"].items()}
    return [
        Candidate(
            solver=solver,
            params=values["perfdb"].get(solver, ""),
            time_ms=timings[solver].time_ms if solver in timings else None,
            workspace=timings[solver].workspace if solver in timings else None,
        )
        for solver in dict.fromkeys([*sorted(timings, key=timings.__getitem__), *values["perfdb"]])
    ]


def imported(store: Store, request: Request, target: Target, max_workspace: int | None) -> Result | None:
    """What imported files say of a problem on this very chip, if anything."""
    keys = spellings(request.problem)
    lines = store.imported.under(keys, Chip(target.arch, target.num_cu))
    found = [
        each
        for each in candidates(sorted(lines, key=lambda line: keys.index(line.key)))
        if max_workspace is None or (each.workspace is not None and each.workspace <= max_workspace)
    ]
    if not found:
        return None
    return Result(
        **entry(request, "imported from a file: finfarm has not verified these rows and cannot run them"),
        source="imported",
        device=Device(arch=target.arch, num_cu=target.num_cu),
        best=found[0].kernel() if found[0].time_ms else None,
        candidates=found,
        flops=request.problem.flops,
        bytes=request.problem.traffic,
    )
