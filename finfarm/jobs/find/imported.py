"""Answering from rows that were imported from MIOpen's files."""

from finfarm.core import Target
from finfarm.core.registry import operation_of
from finfarm.db import Store
from finfarm.formats import Request
from finfarm.formats.chips import Chip, hip_count
from finfarm.formats.dbtext import Line, Timing
from finfarm.jobs.results import Candidate, Device, Result, entry

_NOTE = "imported from a file: finfarm has not verified these rows and cannot run them; --runnable gives its own kernel"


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
    """What imported files say of a problem on exactly this chip, if anything."""
    keys = operation_of(request.problem).key_spellings(request.problem)
    lines = store.imported.under(keys, Chip(target.arch, hip_count(target.arch, target.num_cu)))
    found = [
        each
        for each in candidates(sorted(lines, key=lambda line: keys.index(line.key)))
        if max_workspace is None or (each.workspace is not None and each.workspace <= max_workspace)
    ]
    if not found:
        return None
    return Result(
        **entry(request, _NOTE),
        source="imported",
        device=Device(arch=target.arch, num_cu=target.num_cu),
        best=found[0].kernel() if found[0].time_ms else None,
        candidates=found,
        flops=request.problem.flops,
        bytes=request.problem.traffic,
    )
