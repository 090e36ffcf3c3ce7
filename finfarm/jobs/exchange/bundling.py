"""Gathering the store's winners into a bundle."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from finfarm.core import Problem, RefusedError
from finfarm.core.signature import Signature
from finfarm.db import Store, Tuning
from finfarm.formats import Request
from finfarm.formats.output import as_folder, atomic
from finfarm.jobs.exchange.selection import Selection
from finfarm.jobs.results import Error
from finfarm.jobs.staleness import candidate_if_fresh
from finfarm.runtime.bundle import VERSION, Contents, Manifest, Winner


def pack(store: Store, tunings: Iterable[Tuning]) -> Contents | None:
    """The fastest fresh kernel of each of one card's tunings, with the very bytes that were verified."""
    winners: dict[Problem, Winner] = {}
    binaries: dict[str, bytes] = {}
    for tuning in tunings:
        for row in store.rows(tuning):
            time_ms = row.measurement.time_ms
            if tuning.problem in winners or time_ms is None:
                break
            if candidate := candidate_if_fresh(row, tuning.problem, tuning.card.target):
                objects = store.objects.of_rows([row.id])[row.id]
                binaries |= {code.digest: code.binary for code in objects}
                winners[tuning.problem] = Winner(
                    problem=Signature.of(tuning.problem),
                    solver=row.solver,
                    params=row.params,
                    time_ms=time_ms,
                    vendor_is_faster=bool(tuning.baseline and tuning.baseline.beats(time_ms)),
                    plan=candidate.plan,
                    objects=tuple(code.digest for code in objects),
                )
    if not winners:
        return None
    ordered = sorted(winners.values(), key=lambda winner: winner.problem.key)
    return Contents(Manifest(VERSION, *tuning.card, tuple(ordered)), binaries)


def gather(
    store: Store, selection: Selection, workload: Sequence[Request] | None = None
) -> tuple[Contents, list[Error]]:
    """One card's winners for a workload, or else for everything, and an error for each problem that has none."""
    tunings = selection.tunings(store)
    if workload is not None:
        keys = {request.problem.key for request in workload}
        tunings = [tuning for tuning in tunings if tuning.key in keys]
    if len(cards := sorted({tuning.card for tuning in tunings})) > 1:
        choices = ", ".join(f"{card.arch}/{card.num_cu} ({card.name})" for card in cards)
        raise RefusedError(f"a bundle is for one device; give the arch, CUs or model of one of: {choices}")
    if (contents := pack(store, tunings)) is None:
        raise selection.lacks("tuned kernels to bundle")
    held = {winner.problem.key for winner in contents.manifest.winners}
    return contents, [
        Error(where=request.where, message=f"{request.problem.key} has no fresh winner: tune it first")
        for request in workload or ()
        if request.problem.key not in held
    ]


def save(contents: Contents, out: str) -> Path:
    """Write a bundle to a file, or into a folder under its arch's name."""
    path = folder / f"{contents.manifest.arch}.bundle" if (folder := as_folder(out)) else Path(out)
    with atomic(path) as file:
        file.buffer.write(contents.pack())
    return path
