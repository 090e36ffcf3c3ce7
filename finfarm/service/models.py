"""The service's own JSON. What it shares with the command line is in jobs/results.py."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

from finfarm.formats.chips import Kind
from finfarm.jobs.results import Candidate, Compilation, Device, Error, Result, SolverInfo

JobKind = Literal["tune", "compile", "fin"]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]

_NEXT = "The `after` for the next page; null on the last"


class Progress(BaseModel):
    """How many of a job's problems, or Fin jobs, are in each state."""

    total: int = 0
    queued: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    refused: int = Field(default=0, description="Entries that were not accepted, so are not in the total")


class JobSummary(BaseModel):
    id: str
    name: str | None
    description: str | None = Field(default=None, description="Its input in words")
    archs: list[str] = Field(default=[], description="Those that it tunes or compiles for")
    kind: JobKind
    state: JobState
    priority: int
    created_at: datetime
    finished_at: datetime | None
    progress: Progress
    waiting: str | None = Field(description="Why it cannot go on, if no worker for it is there")
    failure: str | None = Field(
        default=None, description="The first line of its first failed problem's error"
    )
    skipped: dict[str, int] = Field(default={}, description="The input's calls of other operations, by name")


@dataclass
class Unfinished:
    """A problem, or a Fin job, that has no result yet. FastAPI would put a pydantic model in the schema."""

    where: str
    description: str
    key: str | None
    state: JobState


class Job(JobSummary):
    results: list[Result] = Field(description="Of the problems that are done, in the order of the input")
    compilations: list[Compilation] = Field(default=[], description="What compile jobs and Fin's steps built")
    unfinished: SkipJsonSchema[list[Unfinished]] = []  # private: empty unless the dashboard asks for it
    errors: list[Error] = Field(description="The entries that were refused, then those that failed")
    next: int | None = Field(description=_NEXT)


class JobList(BaseModel):
    jobs: list[JobSummary]


class JobPage(JobList):
    next: str | None = Field(description=_NEXT)


class Task(BaseModel):
    kind: JobKind
    command: str | None = Field(description="Null for a Fin job that has no problem")
    description: str | None = Field(default=None, description="The problem in words")
    jobs: list[str] = Field(description="The ids of the jobs that want it")
    started_at: datetime


class Worker(BaseModel):
    id: str
    host: str
    pid: int
    version: str
    queue: str
    device: Device | None = Field(description="Null for a compile worker")
    state: Literal["running", "draining", "broken", "stopped", "lost", "refused"]
    reason: str | None = Field(description="Why it is broken or refused")
    started_at: datetime
    seen_at: datetime
    task: Task | None = Field(description="What it is working on")
    busy_share: float = Field(description="Of the time since it started, the part spent on tasks")


class WorkerList(BaseModel):
    workers: list[Worker]


class Queue(BaseModel):
    name: str
    workers: int = Field(description="Those that are running or draining")
    queued: int
    running: int


class QueueList(BaseModel):
    queues: list[Queue]


class Pruned(BaseModel):
    """How many of each were deleted."""

    jobs: int
    workers: int
    code_objects: int


class Row(Candidate):
    """A candidate's verdict on one problem and device."""

    id: int
    key: str
    command: str
    description: str
    device: Device
    campaign: str
    rank: int | None = Field(description="In the find-db, where 1 is the fastest solver; null if not in it")
    stale: bool = Field(description="Its kernel or plan has changed since, so `find` does not serve it")
    toolchain: str | None


class RowPage(BaseModel):
    rows: list[Row]
    previous: SkipJsonSchema[int | None]  # private: the dashboard's `before` for the previous page
    next: int | None = Field(description=_NEXT)


class ImportedRow(BaseModel):
    """One line of an imported file. finfarm has not verified its solvers and cannot run them."""

    source: Literal["imported"] = "imported"
    kind: Kind
    key: str = Field(description="As the file spells it")
    device: Device
    candidates: list[Candidate]


class ImportedPage(BaseModel):
    rows: list[ImportedRow]
    next: int | None = Field(description=_NEXT)
    total: int = Field(description="On all pages")


class SolverList(BaseModel):
    solvers: list[SolverInfo]


class TargetInfo(BaseModel):
    arch: str
    platform: str
    num_cu: int = Field(description="Unless a request gives another")
    wave: int
    shared_per_block: int = Field(description="The most shared memory that a block may use, in bytes")
    features: list[str]


class TargetList(BaseModel):
    targets: list[TargetInfo]


class Access(BaseModel):
    may_write: bool = Field(description="False for the read token")


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str
