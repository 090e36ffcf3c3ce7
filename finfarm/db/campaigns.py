"""Campaigns: labelled sets of tunings, which `find` ignores until they are served."""

from dataclasses import dataclass

from sqlalchemy import Engine, ScalarSelect, func, select, update

from finfarm.core import RefusedError
from finfarm.db.connection import writing_alone
from finfarm.db.schema import campaigns, tunings

UNLABELLED = ""
"""The campaign of results that were given no label. It is always served, with the lowest precedence."""


@dataclass(frozen=True)
class Campaign:
    label: str
    tunings: int
    served: bool


@dataclass(frozen=True)
class Campaigns:
    engine: Engine

    def all(self) -> list[Campaign]:
        """The served ones first, in the order that `find` looks through them."""
        query = (
            select(campaigns.c.label, func.count(tunings.c.id), campaigns.c.precedence.is_not(None))
            .outerjoin(tunings)
            .group_by(campaigns.c.id)
            .order_by(campaigns.c.precedence.desc().nulls_last(), campaigns.c.id)
        )
        with self.engine.connect() as connection:
            return [Campaign(*row) for row in connection.execute(query)]

    def serve(self, label: str) -> None:
        """Serve a campaign, with precedence over those that are served already."""
        self._set(
            label, select(func.coalesce(func.max(campaigns.alias().c.precedence), 0) + 1).scalar_subquery()
        )

    def withdraw(self, label: str) -> None:
        """Stop serving a campaign. Its rows stay, and `find` falls back to the other campaigns."""
        self._set(label, None)

    def _set(self, label: str, precedence: ScalarSelect[int] | None) -> None:
        named = (campaigns.c.label == label) & (campaigns.c.label != UNLABELLED)
        with writing_alone(self.engine, b"serving") as connection:
            if not connection.execute(update(campaigns).where(named).values(precedence=precedence)).rowcount:
                raise RefusedError(f"there is no campaign labelled {label!r}")
