"""Submitting, following and cancelling jobs."""

import json
from collections.abc import AsyncIterable
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, Header, Path, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent
from sqlalchemy.exc import OperationalError

from finfarm.db.farm import OPEN, KeyReusedError, QueueFullError, State
from finfarm.jobs.fin.steps import document, failed_output
from finfarm.jobs.solvers import solver_names
from finfarm.jobs.tune.tuner import DEFAULT_BUDGET
from finfarm.service.api import documents
from finfarm.service.api.context import TheFarm
from finfarm.service.api.device_kinds import DeviceKinds
from finfarm.service.api.errors import ApiError, as_field_error, refusals
from finfarm.service.api.intake import JobOptions, plan_job
from finfarm.service.api.routes.parameters import AFTER, Arch, Body, Name, NumCu, PageSize
from finfarm.service.logs import log
from finfarm.service.models import Job, JobPage, JobState, JobSummary
from finfarm.service.work import FIN, MAX_PRIORITY

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_ID = "^[0-9A-Za-z_-]{1,64}$"
JobId = Annotated[str, Path(pattern=_ID)]
EVERY_PROBLEM = 10**9
MAX_BUDGET = 86_400
EVENT_SECONDS = 0.25

_BUDGET = f"Seconds a problem. By default {DEFAULT_BUDGET:g}, and no limit for a Fin job's evaluate step"
_COMMANDS = "bnorm -n 4 -c 8 -H 6 -W 6 -m 1 --forw 1 -r 1"
_FIN_JOB = {"steps": ["get_solvers"]}
_BODY = {
    "required": True,
    "description": "Fin JSON, whose steps are run, or driver commands or a log, which are tuned. "
    "The content decides, whatever the media type.",
    "content": {
        "text/plain": {"schema": {"type": "string"}, "example": _COMMANDS},
        "application/json": {"schema": {"type": "array", "items": {"type": "object"}}, "example": [_FIN_JOB]},
    },
}


@router.post("", status_code=202, responses=refusals(409, 413, 429), openapi_extra={"requestBody": _BODY})
def submit_job(
    farm: TheFarm,
    body: Body,
    response: Response,
    arch: Arch = None,
    num_cu: NumCu = None,
    budget: Annotated[float | None, Query(gt=0, le=MAX_BUDGET, description=_BUDGET)] = None,
    priority: Annotated[int, Query(ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="Highest first")] = 0,
    solver: Annotated[tuple[str, ...], Query(description="Tune only these")] = (),
    baseline: Annotated[
        bool, Query(description="Time the vendor's library too, with the worker's PyTorch")
    ] = False,
    name: Name = None,
    idempotency_key: Annotated[
        str | None,
        Header(pattern="^[ -~]+$", max_length=255, description="A retry with it gets the same job"),
    ] = None,
) -> Job:
    """Accept a job. Its bad entries are listed in `errors`, and the others run."""
    with as_field_error("solver"):
        solvers = tuple(sorted(set(solver_names(solver))))
    order = JobOptions(arch, num_cu, budget, solvers, priority, baseline, name or None)
    submission = plan_job(body, order, DeviceKinds.of(farm.workers), farm.settings, idempotency_key)
    try:
        job_id = farm.jobs.submit(submission, farm.settings.max_unfinished_jobs)
    except QueueFullError as error:
        raise ApiError(429, "jobs", str(error), {"Retry-After": "10"}) from None
    except KeyReusedError as error:
        raise ApiError(422, "Idempotency-Key", str(error)) from None
    farm.new_tasks.set()
    log.info("job accepted", extra={"job": job_id, "tasks": len(submission.items)})
    response.headers["Location"] = f"{router.prefix}/{job_id}"
    return documents.job(farm, job_id, 0, EVERY_PROBLEM)


@router.get("")
def list_jobs(
    farm: TheFarm,
    state: JobState | None = None,
    after: Annotated[str | None, Query(pattern=_ID, description=AFTER)] = None,
    limit: PageSize = 100,
) -> JobPage:
    """The newest first."""
    found = farm.jobs.newest(state, after, limit + 1)
    jobs = documents.summaries(farm, found[:limit])
    return JobPage(jobs=jobs, next=jobs[-1].id if len(found) > limit else None)


@router.get("/{id}", responses=refusals(404))
def get_job(
    farm: TheFarm,
    id: JobId,
    after: Annotated[int, Query(ge=0, le=EVERY_PROBLEM, description="How many problems to pass over")] = 0,
    limit: Annotated[int, Query(ge=0, le=EVERY_PROBLEM, description="By default, all")] = EVERY_PROBLEM,
) -> Job:
    """A job and its results so far."""
    return documents.job(farm, id, after, limit)


@router.delete("/{id}", responses=refusals(404))
def cancel_job(farm: TheFarm, id: JobId) -> JobSummary:
    """Stop a job, and its running kernels unless another job wants them. One that has ended stays as it is."""
    if tasks := farm.jobs.cancel(id):
        farm.engine.withdraw(tasks)
        log.info("job cancelled", extra={"job": id, "tasks": len(tasks)})
    return documents.summary(farm, id)


def _existing(farm: TheFarm, id: JobId) -> JobSummary:
    return documents.summary(farm, id)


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
            job = await run_in_threadpool(documents.summary, farm, job.id)
        except OperationalError:
            continue
        except ApiError:  # it has been pruned
            return
    yield ServerSentEvent(event="done", data=job)


@router.get("/{id}/fin", response_model=list[dict[str, Any]], responses=refusals(404, 409))
def get_fin_output(farm: TheFarm, job: Annotated[JobSummary, Depends(_existing)]) -> Response:
    """The output file that Fin would write."""
    if job.kind != FIN:
        raise ApiError(409, "id", "this job was driver text, so it has `results` but no Fin output")
    if job.state not in (State.SUCCEEDED, State.FAILED):
        raise ApiError(409, "id", f"the job is {job.state}; Fin's output is written once all of it has run")
    outputs = {
        error["position"]: failed_output(error["job"], error["message"])
        for error in farm.jobs.refused(job.id)
    }
    for label, payload, output, error in farm.jobs.fin_outputs(job.id):
        outputs[label["position"]] = output or failed_output(payload["job"], error)
    return Response(
        json.dumps(document(outputs[position] for position in sorted(outputs))), media_type="application/json"
    )
