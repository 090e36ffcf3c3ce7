"""Tasks as workers see them.

The engine may start a workflow more than once, even while a frozen worker still believes that it has it.
So every change names the round and the attempt that it comes from, and one from an older attempt is ignored.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, func, select, update

from finfarm.db.connection import writing
from finfarm.db.farm.tables import OPEN, Now, Record, State, job_items, jobs, tasks


@dataclass(frozen=True)
class Task:
    """One attempt at a task."""

    id: int
    round: int
    attempts: int
    kind: str
    payload: dict[str, Any]


@dataclass(frozen=True)
class TaskResult:
    """How a task ended. It failed if it has an error, and may have a result all the same."""

    result: dict[str, Any] | None = None
    fin_output: dict[str, Any] | None = None
    error: str | None = None
    compilation: dict[str, Any] | None = None


_TASK = tasks.c["id", "round", "attempts", "kind", "payload"]
_UNDISPATCHED = (
    select(*tasks.c["id", "round", "kind", "queue", "priority"])
    .where(tasks.c.state == State.QUEUED, tasks.c.dispatched == False)  # noqa: E712, so that the index is used
    .order_by(tasks.c.priority.desc(), tasks.c.id)
)


@dataclass(frozen=True)
class Tasks:
    engine: Engine

    def any_undispatched(self) -> bool:
        with self.engine.connect() as connection:
            return connection.execute(_UNDISPATCHED.limit(1)).first() is not None

    def dispatch(self, enqueue: Callable[[Connection, Record], None], limit: int) -> int:
        """Pass the most urgent new tasks to `enqueue`, inside the transaction that marks them, and count them."""
        with writing(self.engine) as connection:
            rows = connection.execute(_UNDISPATCHED.limit(limit).with_for_update(skip_locked=True)).all()
            for row in rows:
                enqueue(connection, row)
            connection.execute(
                update(tasks).where(tasks.c.id.in_([row.id for row in rows])).values(dispatched=True)
            )
            return len(rows)

    def claim(self, task: int, round: int, worker: str) -> Task | None:
        """Begin an attempt, unless the task has ended or was queued again."""
        current = (tasks.c.id == task, tasks.c.round == round, tasks.c.state.in_(OPEN))
        change = update(tasks).where(*current)
        change = change.values(
            state=State.RUNNING, attempts=tasks.c.attempts + 1, worker=worker, started_at=Now()
        )
        with writing(self.engine) as connection:
            row = connection.execute(change.returning(*_TASK)).first()
        return Task(*row) if row else None

    def waiting(self, task: int) -> Task | None:
        """The task, if no worker has begun it."""
        with self.engine.connect() as connection:
            row = connection.execute(
                select(*_TASK).where(tasks.c.id == task, tasks.c.state == State.QUEUED)
            ).first()
        return Task(*row) if row else None

    def holds(self, task: Task) -> bool:
        """False once the task is cancelled, or another worker has taken it over."""
        with self.engine.connect() as connection:
            return connection.scalar(select(tasks.c.id).where(_held(task))) is not None

    def finish(self, task: Task, outcome: TaskResult) -> bool:
        """End a task. False, and nothing changes, if this attempt no longer holds it."""
        error = outcome.error and outcome.error.replace("\0", "")  # PostgreSQL text has no NUL
        state = State.SUCCEEDED if error is None else State.FAILED
        return self._change(
            task, **vars(outcome) | {"error": error}, state=state, identity=None, finished_at=Now()
        )

    def requeue(self, task: Task, *, counted: bool = False) -> None:
        """Queue a task again. This attempt counts towards its limit only if it is `counted`."""
        attempts = task.attempts if counted else task.attempts - 1
        self._change(task, state=State.QUEUED, round=task.round + 1, dispatched=False, attempts=attempts)

    def move(self, queue: str, destination: str) -> None:
        """Move a queue's waiting tasks to another."""
        change = update(tasks).where(tasks.c.state == State.QUEUED, tasks.c.queue == queue)
        with writing(self.engine) as connection:
            connection.execute(change.values(queue=destination, round=tasks.c.round + 1, dispatched=False))

    def depths(self) -> Sequence[Record]:
        """How many tasks are queued and running on each queue."""
        group = (tasks.c.queue, tasks.c.state)
        with self.engine.connect() as connection:
            query = select(*group, func.count()).where(tasks.c.state.in_(OPEN)).group_by(*group)
            return connection.execute(query).all()

    def running(self) -> Sequence[Record]:
        """The running tasks in the order that they began, each once for every item of a job that wants it."""
        query = select(*tasks.c["id", "worker", "kind", "command", "started_at"])
        query = query.add_columns(*job_items.c["job_id", "label"]).select_from(
            tasks.join(job_items).join(jobs)
        )
        query = query.where(tasks.c.state == State.RUNNING, jobs.c.cancelled_at.is_(None))
        with self.engine.connect() as connection:
            return connection.execute(query.order_by(tasks.c.started_at, job_items.c.job_id)).all()

    def _change(self, task: Task, **values: Any) -> bool:
        with writing(self.engine) as connection:
            return connection.execute(update(tasks).where(_held(task)).values(values)).rowcount == 1


def _held(task: Task) -> ColumnElement[bool]:
    same = (tasks.c.id == task.id) & (tasks.c.round == task.round) & (tasks.c.attempts == task.attempts)
    return same & (tasks.c.state == State.RUNNING)
