"""Comparing the winners of two databases or two campaigns."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from finfarm.core import RefusedError
from finfarm.db import Card, Store, Tuning
from finfarm.formats import Request
from finfarm.jobs.results import Device, Entry, Error, Kernel, Report, entry

Status = Literal["slower", "faster", "same", "broken", "added", "removed"]


class Change(Entry):
    device: Device
    status: Status = Field(description="Broken: it had a verified kernel, was tuned again, and has none")
    old: Kernel | None
    new: Kernel | None
    ratio: float | None = Field(description="The new time over the old")

    def failure(self) -> str | None:
        if self.status == "slower" and self.ratio:
            return f"{self.ratio - 1:.1%} slower on {self.device.name}"
        return f"no verified kernel any more on {self.device.name}" if self.status == "broken" else None


@dataclass(frozen=True)
class Side:
    """A campaign in a store; or with no label, whatever the store serves."""

    store: Store
    campaign: str | None = None

    def tunings(self) -> dict[tuple[str, Card], Tuning]:
        return {(tuning.key, tuning.card): tuning for tuning in self.store.tunings(self.campaign)}

    def winner(self, tuning: Tuning | None) -> Kernel | None:
        """As it was measured, stale or not: an old database is compared because the kernels have changed."""
        for row in self.store.ranking(tuning) if tuning else ():
            return Kernel(
                solver=row.solver,
                params=row.params,
                time_ms=row.measurement.time_ms,
                spread_ms=row.measurement.spread_ms,
                workspace=row.workspace,
                deterministic=row.deterministic,
            )
        return None


def diff(old: Side, new: Side, tolerance: float) -> Report[Change]:
    """A change counts if it exceeds both `tolerance`, a share of the old time, and the sum of the spreads."""
    before, after = old.tunings(), new.tunings()
    if not before.keys() & after.keys():
        raise RefusedError("the two have no problem in common on the same model of device")
    changes = []
    for place, tuning in (before | after).items():
        was, now = old.winner(before.get(place)), new.winner(after.get(place))
        ratio = None
        status: Status
        if was and now and was.time_ms and now.time_ms:
            ratio = now.time_ms / was.time_ms
            noise = max(tolerance, ((was.spread_ms or 0) + (now.spread_ms or 0)) / was.time_ms)
            status = "slower" if ratio > 1 + noise else "faster" if ratio < 1 - noise else "same"
        elif was:
            status = "broken" if place in after else "removed"
        else:
            status = "added" if now else "same"
        fields, device = entry(Request(tuning.problem)), Device(**tuning.card._asdict())
        changes.append(Change(**fields, device=device, status=status, old=was, new=now, ratio=ratio))
    changes.sort(key=lambda change: (change.status != "broken", -(change.ratio or 0)))
    errors = [Error(where=change.key, message=failure) for change in changes if (failure := change.failure())]
    return Report(results=changes, errors=errors)
