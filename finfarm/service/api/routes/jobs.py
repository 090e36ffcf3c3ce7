"""Submitting, following and cancelling jobs."""

from collections.abc import AsyncIterable
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, Header, Path, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent

from finfarm.db.farm import OPEN
from finfarm.db.farm.health import DATABASE_ERRORS
from finfarm.jobs.solvers import solver_names
from finfarm.jobs.tune.tuner import DEFAULT_BUDGET
from finfarm.service.api import documents
from finfarm.service.api.context import TheFarm
from finfarm.service.api.documents import EVERY_PROBLEM
from finfarm.service.api.errors import ApiError, as_field_error, refusals
from finfarm.service.api.intake import JobOptions, submit
from finfarm.service.api.routes.parameters import (
    AFTER,
    PRINTABLE,
    Arch,
    Body,
    Name,
    NumCu,
    PageSize,
    json_reply,
)
from finfarm.service.api.rows import search_words
from finfarm.service.api.subprocesses import Pool
from finfarm.service.logs import log
from finfarm.service.models import Job, JobPage, JobState, JobSummary
from finfarm.service.work import MAX_PRIORITY

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_ID = "^[0-9A-Za-z_-]{1,64}$"
JobId = Annotated[str, Path(pattern=_ID)]
MAX_BUDGET = 86_400
EVENT_SECONDS = 0.25

_BUDGET = f"Seconds a problem. By default {DEFAULT_BUDGET:g}, and no limit for a Fin job's evaluate step"
_SEARCH = "Words that must each be in the job's name, description, kind or archs, or start its id"
_COMMANDS = "bnorm -n 4 -c 8 -H 6 -W 6 -m 1 --forw 1 -r 1"
_FIN_JOB = {"steps": ["get_solvers"]}
_BODY = {
    "required": True,
    "description": "Fin JSON, whose steps are run, or driver commands or a log, which are tuned. "
    "It may be compressed with gzip or bzip2. "
    "The content decides, whatever the media type.",
    "content": {
        "text/plain": {"schema": {"type": "string"}, "example": _COMMANDS},
        "application/json": {"schema": {"type": "array", "items": {"type": "object"}}, "example": [_FIN_JOB]},
    },
}


@router.post(
    "",
    status_code=202,
    response_model=Job,
    responses=refusals(409, 413, 429),
    openapi_extra={"requestBody": _BODY},
)
async def submit_job(
    farm: TheFarm,
    body: Body,
    arch: Arch = None,
    num_cu: NumCu = None,
    budget: Annotated[float | None, Query(gt=0, le=MAX_BUDGET, description=_BUDGET)] = None,
    priority: Annotated[int, Query(ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="Highest first")] = 0,
    solver: Annotated[tuple[str, ...], Query(description="Tune only these")] = (),
    baseline: Annotated[
        bool, Query(description="Time the vendor's library too, with the worker's PyTorch")
    ] = False,
    compile_only: Annotated[
        bool, Query(description="Build each solver's best known kernel, with no GPU, and time nothing")
    ] = False,
    wait_for_worker: Annotated[
        bool, Query(description="Accept the job even if no worker with this arch has joined yet")
    ] = False,
    name: Name = None,
    idempotency_key: Annotated[
        str | None,
        Header(pattern="^[ -~]+$", max_length=255, description="A retry with it gets the same job"),
    ] = None,
) -> Response:
    """Accept a job. Its bad entries are listed in `errors`, and the others run."""
    with as_field_error("solver"):
        solvers = tuple(sorted(set(solver_names(solver))))
    options = JobOptions(
        arch, num_cu, budget, solvers, priority, baseline, name or None, compile_only, wait_for_worker
    )
    job_id, job = await farm.subprocesses.run(
        Pool.SUBMIT, submit, body, options, farm.settings, idempotency_key
    )
    farm.new_tasks.set()
    log.info("job accepted", extra={"job": job_id})
    response = json_reply(job, 202)
    response.headers["Location"] = f"{router.prefix}/{job_id}"
    return response


@router.get("")
def list_jobs(
    farm: TheFarm,
    state: JobState | None = None,
    q: Annotated[str | None, Query(max_length=400, pattern=PRINTABLE, description=_SEARCH)] = None,
    after: Annotated[str | None, Query(pattern=_ID, description=AFTER)] = None,
    limit: PageSize = 100,
) -> JobPage:
    """The newest first."""
    found = farm.jobs.newest(state, after, limit + 1, search_words(q))
    jobs = documents.summaries(farm.store, found[:limit])
    return JobPage(jobs=jobs, next=jobs[-1].id if len(found) > limit else None)


@router.get("/{id}", response_model=Job, responses=refusals(404))
async def get_job(
    farm: TheFarm,
    id: JobId,
    after: Annotated[int, Query(ge=0, le=EVERY_PROBLEM, description="How many problems to skip")] = 0,
    limit: Annotated[int, Query(ge=0, le=EVERY_PROBLEM, description="By default, all")] = EVERY_PROBLEM,
    unfinished: Annotated[bool, Query(include_in_schema=False)] = False,  # private: for the dashboard
) -> Response:
    """A job and its results so far."""
    return json_reply(
        await farm.subprocesses.run(Pool.READ, documents.job_json, id, after, limit, unfinished)
    )


@router.delete("/{id}", responses=refusals(404))
def cancel_job(farm: TheFarm, id: JobId) -> JobSummary:
    """Stop a job, and its running kernels unless another job wants them. One that has ended stays as it is."""
    if tasks := farm.jobs.cancel(id):
        farm.engine.withdraw(tasks)
        log.info("job cancelled", extra={"job": id, "tasks": len(tasks)})
    return documents.summary(farm.store, id)


def _existing(farm: TheFarm, id: JobId) -> JobSummary:
    return documents.summary(farm.store, id)


@router.get("/{id}/events", response_class=EventSourceResponse, responses=refusals(404))
async def follow_job(
    farm: TheFarm, job: Annotated[JobSummary, Depends(_existing)]
) -> AsyncIterable[ServerSentEvent]:
    """Server-sent events with the job's summary: `progress` now and at each change, and `done` at the end."""
    sent = None
    while job.state in OPEN:
        if job != sent:
            yield ServerSentEvent(event="progress", data=(sent := job))
        await anyio.sleep(EVENT_SECONDS + job.progress.total / 10_000)  # a large job takes longer to count
        try:
            job = await run_in_threadpool(documents.summary, farm.store, job.id)
        except DATABASE_ERRORS:
            continue
        except ApiError:  # it has been pruned
            return
    yield ServerSentEvent(event="done", data=job)


@router.get("/{id}/fin", response_model=list[dict[str, Any]], responses=refusals(404, 409))
async def get_fin_output(farm: TheFarm, id: JobId) -> Response:
    """The output file that Fin would write."""
    return json_reply(await farm.subprocesses.run(Pool.READ, documents.fin_json, id))
