"""The JSON that only the service speaks."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from finfarm.db.farm import State
from finfarm.jobs.results import Candidate, Device, Error, Result, SolverInfo


class Progress(BaseModel):
    """How many of a job's problems, or Fin jobs, are in each state."""

    total: int = 0
    queued: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0


class JobSummary(BaseModel):
    id: str
    kind: Literal["tune", "fin"]
    state: State
    priority: int
    created_at: datetime
    finished_at: datetime | None
    progress: Progress
    waiting: str | None = Field(description="Why it cannot go on, if no worker for it is there")


class Job(JobSummary):
    results: list[Result] = Field(description="Of the problems that are done, in the order of the input")
    errors: list[Error] = Field(description="The entries that were refused, then those that failed")


class JobList(BaseModel):
    jobs: list[JobSummary]


class Worker(BaseModel):
    id: str
    host: str
    pid: int
    version: str
    queue: str
    device: Device | None = Field(description="Null for a compile worker")
    state: Literal["running", "draining", "stopped", "lost", "refused"]
    started_at: datetime
    seen_at: datetime
    task: str | None = Field(description="What it is working on")
    busy_share: float = Field(description="Of the time since it started, the part spent on tasks")


class WorkerList(BaseModel):
    workers: list[Worker]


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
    device: Device
    campaign: str
    rank: int | None = Field(description="In the find-db, where 1 is the fastest solver; null if not in it")
    stale: bool = Field(description="Its kernel or plan has changed since, so `find` does not serve it")
    toolchain: str | None


class RowPage(BaseModel):
    rows: list[Row]
    next: int | None = Field(description="The `after` for the next page; null on the last")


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


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str
