"""The farm's tables. Times are seconds since 1970 on the database's clock, so no two clocks are compared."""

from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Index, Integer, Row, Table, Text
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from finfarm.db.schema import ID, metadata

Record = Row[*tuple[Any, ...]]


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


OPEN = (State.QUEUED, State.RUNNING)


class Now(FunctionElement[float]):
    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


farm = Table(
    "farm",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),  # there is one row
    Column("version", Text),  # of the server that started last
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text),
    Column("kind", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
    Column("cancelled_at", Double),
    Column("idempotency_key", Text, unique=True),
    Column("digest", Text, nullable=False),  # of the request, to tell a retry from a key used twice
    Column("errors", JSON, nullable=False),  # the entries that were refused at once
    Column("refused", Integer, nullable=False),  # how many, so that a list of jobs need not read them
    Column("description", Text),  # of its input; these three are null in jobs from release 0.1.0
    Column("archs", JSON),
    Column("skipped", JSON),  # the calls of other operations in its input, by name
)

tasks = Table(
    "tasks",
    metadata,
    Column("id", ID, primary_key=True),
    Column("identity", Text, unique=True),  # a hash of the work while it is open, so that jobs share it
    Column("kind", Text, nullable=False),
    Column("command", Text),  # of its problem, if it has one
    Column("queue", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column(
        "round", Integer, nullable=False
    ),  # rises when it is requeued, so that an older workflow is ignored
    Column("dispatched", Boolean, nullable=False),  # the engine has this round's workflow
    Column("attempts", Integer, nullable=False),
    Column("worker", Text),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("error", Text),
    Column("payload", JSON, nullable=False),
    Column("result", JSON),
    Column("fin_output", JSON),
    Column("compilation", JSON),
    Index("ix_tasks_state", "state", "dispatched", "priority"),
    sqlite_autoincrement=True,  # a pruned task's id must not come back, as it names workflows
)

job_items = Table(
    "job_items",
    metadata,
    Column("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("task_id", ID, ForeignKey("tasks.id"), nullable=False, index=True),
    Column("label", JSON, nullable=False),  # where this job's input asks for it, how often, with what notes
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("incarnation", Text, nullable=False),  # new at every start
    Column("host", Text, nullable=False),
    Column("pid", Integer, nullable=False),
    Column("version", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("device", JSON(none_as_null=True)),
    Column("state", Text, nullable=False),  # as it last reported
    Column("reason", Text),  # why it is broken or refused
    Column("started_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),  # with no heartbeat by then, it counts as lost
    Column("tally", JSON, nullable=False),  # counters since it started
)
