"""The roll of workers, their heartbeats, and the version that they must have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Engine, case, delete, select, update

from finfarm.db.connection import insert, writing
from finfarm.db.farm.tables import Now, Record, farm, workers

LIVE = ("running", "draining")
_STATUS = case((workers.c.state.in_(LIVE) & (workers.c.expires_at < Now()), "lost"), else_=workers.c.state)

_DEVICES = select(workers.c.device).where(workers.c.device.is_not(None), workers.c.state != "refused")


@dataclass(frozen=True)
class Workers:
    engine: Engine

    def join(self, timeout: float, **facts: Any) -> None:
        """Add a worker, in place of an earlier one with its id."""
        row = facts | {"started_at": Now(), "seen_at": Now(), "expires_at": Now() + timeout, "tally": {}}
        with writing(self.engine) as connection:
            upsert = insert(connection, workers).values(row)
            connection.execute(upsert.on_conflict_do_update(index_elements=["id"], set_=row))

    def beat(self, worker: str, incarnation: str, timeout: float, state: str, tally: dict[str, Any]) -> bool:
        """Show a sign of life. False if another process has joined under this id, or it was pruned."""
        change = update(workers).where(workers.c.id == worker, workers.c.incarnation == incarnation)
        change = change.values(seen_at=Now(), expires_at=Now() + timeout, state=state, tally=tally)
        with writing(self.engine) as connection:
            return connection.execute(change).rowcount == 1

    def all(self) -> Sequence[Record]:
        """Every known worker. Its `status` is its state, or "lost" if its heartbeat is overdue."""
        with self.engine.connect() as connection:
            return connection.execute(select(workers, _STATUS.label("status")).order_by(workers.c.id)).all()

    def live(self) -> dict[str, str]:
        """The queue of each worker that is there."""
        with self.engine.connect() as connection:
            rows = connection.execute(select(workers.c.id, workers.c.queue).where(_STATUS.in_(LIVE)))
            return {row.id: row.queue for row in rows}

    def devices(self) -> Sequence[dict[str, Any]]:
        """The device of each evaluate worker that was not refused, be it there or away."""
        with self.engine.connect() as connection:
            return connection.scalars(_DEVICES).all()

    def prune(self, older_than: float) -> int:
        """Forget the workers that have been away for so many seconds, and say how many there were."""
        away = (_STATUS.not_in(LIVE), workers.c.seen_at < Now() - older_than)
        with writing(self.engine) as connection:
            return connection.execute(delete(workers).where(*away)).rowcount

    def require_version(self, version: str) -> None:
        with writing(self.engine) as connection:
            upsert = insert(connection, farm).values(id=1, version=version)
            connection.execute(upsert.on_conflict_do_update(index_elements=["id"], set_={"version": version}))

    def required_version(self) -> str | None:
        with self.engine.connect() as connection:
            version: str | None = connection.scalar(select(farm.c.version))
            return version
