"""The registered workers, their heartbeats, and the version that they must have."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any
from uuid import uuid4

from sqlalchemy import Engine, case, delete, select, update

from finfarm.db.connection import insert, writing
from finfarm.db.farm.tables import Now, Record, farm, workers


class Status(StrEnum):
    RUNNING = "running"
    DRAINING = "draining"
    BROKEN = "broken"
    STOPPED = "stopped"
    REFUSED = "refused"
    LOST = "lost"  # never stored: it is what an overdue heartbeat means


_SERVING = (Status.RUNNING, Status.DRAINING)
_LIVE = (*_SERVING, Status.BROKEN)
_OVERDUE = workers.c.state.in_(_LIVE) & (workers.c.expires_at < Now())
_STATUS = case((_OVERDUE, Status.LOST.value), else_=workers.c.state)
_WORKERS = select(*(column for column in workers.c if column.name != "state"), _STATUS.label("state"))
_DEVICES = select(workers.c.device).where(workers.c.device.is_not(None), workers.c.state != Status.REFUSED)


@dataclass(frozen=True)
class WorkerInfo:
    """What does not change while a worker's process runs."""

    id: str
    host: str
    pid: int
    version: str
    queue: str
    device: dict[str, Any] | None
    incarnation: str = field(default_factory=lambda: uuid4().hex)


@dataclass(frozen=True)
class WorkerReport:
    """What a worker reports."""

    state: Status = Status.RUNNING
    reason: str | None = None
    tally: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Workers:
    engine: Engine

    def join(self, info: WorkerInfo, report: WorkerReport, timeout: float) -> None:
        """Add a worker, in place of an earlier one with its id."""
        row = vars(info) | _heartbeat_columns(report, timeout) | {"started_at": Now()}
        with writing(self.engine) as connection:
            upsert = insert(connection, workers).values(row)
            connection.execute(upsert.on_conflict_do_update(index_elements=["id"], set_=row))

    def beat(self, info: WorkerInfo, report: WorkerReport, timeout: float) -> bool:
        """Record a heartbeat. False if another process has joined under this id, or it was pruned."""
        change = update(workers).where(workers.c.id == info.id, workers.c.incarnation == info.incarnation)
        with writing(self.engine) as connection:
            return connection.execute(change.values(_heartbeat_columns(report, timeout))).rowcount == 1

    def all(self) -> Sequence[Record]:
        with self.engine.connect() as connection:
            return connection.execute(_WORKERS.order_by(workers.c.id)).all()

    def live(self) -> Sequence[str]:
        """The ids of the workers whose process is running."""
        with self.engine.connect() as connection:
            return connection.scalars(select(workers.c.id).where(_STATUS.in_(_LIVE))).all()

    def serving(self) -> Counter[str]:
        """How many workers each queue has that are running and not broken."""
        with self.engine.connect() as connection:
            return Counter(connection.scalars(select(workers.c.queue).where(_STATUS.in_(_SERVING))))

    def devices(self) -> Sequence[dict[str, Any]]:
        """The device of each evaluate worker that was not refused, including those that have left."""
        with self.engine.connect() as connection:
            return connection.scalars(_DEVICES).all()

    def prune(self, older_than: float) -> int:
        """Delete the workers that have been gone for so many seconds, and say how many there were."""
        gone = (_STATUS.not_in(_LIVE), workers.c.seen_at < Now() - older_than)
        with writing(self.engine) as connection:
            return connection.execute(delete(workers).where(*gone)).rowcount

    def require_version(self, version: str) -> None:
        with writing(self.engine) as connection:
            upsert = insert(connection, farm).values(id=1, version=version)
            connection.execute(upsert.on_conflict_do_update(index_elements=["id"], set_={"version": version}))

    def required_version(self) -> str | None:
        with self.engine.connect() as connection:
            version: str | None = connection.scalar(select(farm.c.version))
            return version


def _heartbeat_columns(report: WorkerReport, timeout: float) -> dict[str, Any]:
    reason = report.reason and report.reason.replace("\0", "")  # PostgreSQL text has no NUL
    return vars(report) | {"reason": reason, "seen_at": Now(), "expires_at": Now() + timeout}
