"""Gathering the store's winners into a bundle."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from finfarm.db import Store, Tuning
from finfarm.formats import Request
from finfarm.formats.dbtext import arch_name
from finfarm.jobs.results import Error
from finfarm.jobs.staleness import revive
from finfarm.problems import Problem, RefusedError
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
            if candidate := revive(row, tuning.problem, tuning.card.target):
                objects = store.objects.of_rows([row.id])[row.id]
                binaries |= {code.digest: code.binary for code in objects}
                winners[tuning.problem] = Winner(
                    problem=tuning.problem,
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


@dataclass(frozen=True)
class Selection:
    """Which results go into a bundle. They must all be one card's."""

    arch: str | None = None
    num_cu: int | None = None
    model: str | None = None
    campaign: str | None = None  # by default, what `find` serves

    def bundle(self, store: Store, workload: Sequence[Request] | None = None) -> tuple[Contents, list[Error]]:
        """The winners of a workload, or else of everything, and an error for each problem that has none."""
        tunings = [tuning for tuning in store.tunings(self.campaign) if self._wants(tuning)]
        if workload is not None:
            keys = {request.problem.key for request in workload}
            tunings = [tuning for tuning in tunings if tuning.key in keys]
        if len(cards := sorted({tuning.card for tuning in tunings})) > 1:
            choices = ", ".join(f"{card.arch}/{card.num_cu} ({card.name})" for card in cards)
            raise RefusedError(
                f"a bundle is for one device; give the arch, CUs or model of one of: {choices}"
            )
        if (contents := pack(store, tunings)) is None:
            raise RefusedError(
                "there are no tuned kernels to bundle" + (f" for {self.arch}" if self.arch else "")
            )
        held = {winner.problem for winner in contents.manifest.winners}
        return contents, [
            Error(where=request.where, message=f"{request.problem.key} has no fresh winner: tune it first")
            for request in workload or ()
            if request.problem not in held
        ]

    def _wants(self, tuning: Tuning) -> bool:
        return (
            (self.arch is None or arch_name(self.arch) == tuning.card.arch)
            and self.num_cu in (None, tuning.card.num_cu)
            and self.model in (None, tuning.card.name)
        )
