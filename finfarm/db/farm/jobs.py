"""Jobs. A job is a list of items, each pointing at a task that other jobs may share; its state follows theirs."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, TypeVar
from uuid import uuid4

from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    Select,
    Text,
    case,
    cast,
    delete,
    exists,
    func,
    literal,
    or_,
    select,
    tuple_,
    update,
)

from finfarm.core import RefusedError
from finfarm.db.connection import writing_alone
from finfarm.db.farm.tables import OPEN, Now, Record, State, job_items, jobs, tasks
from finfarm.db.listing import spellings

T = TypeVar("T")

_RAN = (State.SUCCEEDED, State.FAILED)


class QueueFullError(RefusedError):
    """As many jobs as the farm allows are unfinished."""


class KeyReusedError(RefusedError):
    """An idempotency key came again with another request."""


@dataclass(frozen=True)
class Work:
    """What a worker on `queue` is to do. Equal work is done once, however many jobs ask for it."""

    kind: str
    queue: str
    payload: dict[str, Any]
    command: str | None = None  # for display only

    @cached_property
    def identity(self) -> str:
        return sha256(json.dumps([self.kind, self.queue, self.payload]).encode()).hexdigest()


@dataclass(frozen=True)
class Item:
    work: Work
    label: dict[str, Any]


@dataclass(frozen=True)
class Submission:
    kind: str
    items: Sequence[Item]
    errors: list[dict[str, Any]]
    digest: str
    priority: int = 0
    idempotency_key: str | None = None
    name: str | None = None
    description: str | None = None
    archs: Sequence[str] = ()
    skipped: dict[str, int] = field(default_factory=dict)


def _has_task(*states: State) -> ColumnElement[bool]:
    return exists().where(
        job_items.c.job_id == jobs.c.id, job_items.c.task_id == tasks.c.id, tasks.c.state.in_(states)
    )


_STATE = case(
    (jobs.c.cancelled_at.is_not(None), State.CANCELLED.value),
    (~_has_task(State.RUNNING, State.SUCCEEDED, State.FAILED), State.QUEUED.value),
    (_has_task(*OPEN), State.RUNNING.value),
    (_has_task(State.FAILED), State.FAILED.value),
    else_=State.SUCCEEDED.value,
)
_FIRST_FAILURE = (
    select(tasks.c.error)
    .where(job_items.c.job_id == jobs.c.id, job_items.c.task_id == tasks.c.id, tasks.c.state == State.FAILED)
    .order_by(job_items.c.position)
    .limit(1)
    .scalar_subquery()
)
_JOBS = select(
    *jobs.c["id", "name", "description", "archs", "kind", "priority", "created_at", "cancelled_at"],
    *jobs.c["refused", "skipped"],
    _STATE.label("state"),
    _FIRST_FAILURE.label("failure"),
)
_UNFINISHED = (
    select(func.count(jobs.c.id.distinct()))
    .select_from(tasks.join(job_items).join(jobs))
    .where(tasks.c.state.in_(OPEN), jobs.c.cancelled_at.is_(None))
)


@dataclass(frozen=True)
class Jobs:
    engine: Engine

    def submit(self, submission: Submission, max_unfinished: int) -> str:
        """Store a job and its tasks in one transaction, and give its id; a retry gets the first one's."""
        with self._exclusive() as connection:
            if earlier := _retried(connection, submission):
                return earlier
            if connection.execute(_UNFINISHED).scalar_one() >= max_unfinished:
                raise QueueFullError(f"{max_unfinished} jobs are unfinished, which is the limit; try later")
            job = uuid4().hex
            facts = {name: value for name, value in vars(submission).items() if name != "items"}
            refused = len(submission.errors)
            connection.execute(jobs.insert().values(id=job, created_at=Now(), refused=refused, **facts))
            ids = _share_or_add(connection, [item.work for item in submission.items], submission.priority)
            links = [
                {"job_id": job, "position": position, "task_id": ids[item.work.identity], "label": item.label}
                for position, item in enumerate(submission.items)
            ]
            connection.execute(job_items.insert(), links)
            return job

    def cancel(self, job: str) -> Sequence[Record]:
        """Cancel a job if it is unfinished, with the tasks that no other job wants. Gives their ids and rounds."""
        with self._exclusive() as connection:
            unfinished = (jobs.c.id == job, jobs.c.cancelled_at.is_(None), _has_task(*OPEN))
            connection.execute(update(jobs).where(*unfinished).values(cancelled_at=Now()))
            mine = tasks.c.id.in_(select(job_items.c.task_id).where(job_items.c.job_id == job))
            wanted = exists().where(
                job_items.c.task_id == tasks.c.id,
                job_items.c.job_id == jobs.c.id,
                jobs.c.cancelled_at.is_(None),
            )
            change = update(tasks).where(mine, tasks.c.state.in_(OPEN), ~wanted)
            change = change.values(state=State.CANCELLED, identity=None, finished_at=Now())
            return connection.execute(change.returning(tasks.c.id, tasks.c.round)).all()

    def prune(self, older_than: float) -> int:
        """Delete the jobs that ended more than so many seconds ago, and say how many there were."""
        cutoff = Now() - older_than
        recent = exists().where(
            job_items.c.job_id == jobs.c.id,
            job_items.c.task_id == tasks.c.id,
            tasks.c.finished_at.is_(None) | (tasks.c.finished_at > cutoff),
        )
        old = (jobs.c.cancelled_at <= cutoff) | (jobs.c.cancelled_at.is_(None) & ~recent)
        with self._exclusive() as connection:
            count = connection.execute(delete(jobs).where(old)).rowcount
            connection.execute(delete(tasks).where(~exists().where(job_items.c.task_id == tasks.c.id)))
            return count

    def get(self, job: str) -> Record | None:
        with self.engine.connect() as connection:
            return connection.execute(_JOBS.where(jobs.c.id == job)).first()

    def newest(
        self, state: str | None, after: str | None, limit: int, words: Sequence[str] = ()
    ) -> Sequence[Record]:
        """The newest first, from the one that follows the job `after`. Each word must be in a job's labels."""
        query = _JOBS.order_by(jobs.c.created_at.desc(), jobs.c.id.desc()).limit(limit)
        labels = (*jobs.c["name", "description", "kind"], cast(jobs.c.archs, Text))
        for word in words:
            found = [label.icontains(each, autoescape=True) for label in labels for each in spellings(word)]
            query = query.where(or_(jobs.c.id.startswith(word, autoescape=True), *found))
        if state:
            query = query.where(_STATE.in_([state]))
        if after:
            last = jobs.alias()
            moment = select(last.c.created_at).where(last.c.id == after).scalar_subquery()
            query = query.where(tuple_(jobs.c.created_at, jobs.c.id) < tuple_(moment, literal(after)))
        with self.engine.connect() as connection:
            return connection.execute(query).all()

    def counts(self, ids: Sequence[str]) -> Sequence[Record]:
        """For each job, queue and state: how many items there are, and when the last one ended."""
        group = (job_items.c.job_id, tasks.c.queue, tasks.c.state)
        query = select(
            *group, func.count().label("number"), func.max(tasks.c.finished_at).label("finished_at")
        )
        with self.engine.connect() as connection:
            return connection.execute(
                query.join_from(job_items, tasks).where(job_items.c.job_id.in_(ids)).group_by(*group)
            ).all()

    def refused(self, job: str) -> list[dict[str, Any]]:
        with self.engine.connect() as connection:
            return connection.scalar(select(jobs.c.errors).where(jobs.c.id == job)) or []

    def results(self, job: str, after: int, limit: int) -> Sequence[Record]:
        """Among the `limit` items that follow the first `after`, those that have run."""
        window = job_items.c.position.between(after, after + limit - 1)
        with self.engine.connect() as connection:
            return connection.execute(
                _ended(job, "command", "result", "compilation", "error").where(window)
            ).all()

    def unfinished(self, job: str, after: int, limit: int) -> Sequence[Record]:
        """As `results`, but the items that have not run."""
        window = job_items.c.position.between(after, after + limit - 1)
        query = _items(job, "command", "state").where(window, tasks.c.state.not_in(_RAN))
        with self.engine.connect() as connection:
            return connection.execute(query).all()

    def fin_outputs(self, job: str) -> Sequence[Record]:
        with self.engine.connect() as connection:
            return connection.execute(_ended(job, "payload", "fin_output", "error")).all()

    def _exclusive(self) -> AbstractContextManager[Connection]:
        """A transaction that no other submission, cancelling or pruning overlaps. Workers are not blocked."""
        return writing_alone(self.engine, b"jobs")


def _items(job: str, *columns: str) -> Select[Any]:
    query = select(job_items.c.label, *tasks.c[columns]).join_from(job_items, tasks)
    return query.where(job_items.c.job_id == job).order_by(job_items.c.position)


def _ended(job: str, *columns: str) -> Select[Any]:
    return _items(job, *columns).where(tasks.c.state.in_(_RAN))


def _retried(connection: Connection, submission: Submission) -> str | None:
    if submission.idempotency_key is None:
        return None
    same_key = jobs.c.idempotency_key == submission.idempotency_key
    earlier = connection.execute(select(jobs.c.id, jobs.c.digest).where(same_key)).first()
    if earlier and earlier.digest != submission.digest:
        raise KeyReusedError(f"this key was used for another request, job {earlier.id}")
    return earlier and earlier.id


def _share_or_add(connection: Connection, works: Sequence[Work], priority: int) -> dict[str, int]:
    """The open task for each identity: an existing one, with its priority raised if need be, or a new one."""
    wanted = {work.identity: work for work in works}
    ids = _open_tasks(connection, list(wanted))
    for shared in _batches(list(ids.values())):
        slower = (tasks.c.id.in_(shared), tasks.c.state == State.QUEUED, tasks.c.priority < priority)
        promoted = {"priority": priority, "round": tasks.c.round + 1, "dispatched": False}
        connection.execute(update(tasks).where(*slower).values(promoted))
    start = {"priority": priority, "state": State.QUEUED, "round": 0, "dispatched": False, "attempts": 0}
    new = [
        {**vars(work), "identity": identity, **start}
        for identity, work in wanted.items()
        if identity not in ids
    ]
    if new:
        connection.execute(tasks.insert(), new)  # with RETURNING it takes three times as long
    return ids | _open_tasks(connection, [identity for identity in wanted if identity not in ids])


def _open_tasks(connection: Connection, identities: list[str]) -> dict[str, int]:
    query = select(tasks.c.identity, tasks.c.id)
    batches = (connection.execute(query.where(tasks.c.identity.in_(batch))) for batch in _batches(identities))
    return {identity: number for rows in batches for identity, number in rows}


def _batches(values: list[T], size: int = 5000) -> Iterator[list[T]]:
    """A statement takes only so many parameters."""
    return (values[start : start + size] for start in range(0, len(values), size))
