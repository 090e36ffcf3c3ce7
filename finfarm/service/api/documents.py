"""Jobs, workers and queues as their public JSON."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from finfarm.db import Store
from finfarm.db.farm import OPEN, Jobs, Record, State, Tasks, Workers
from finfarm.jobs.fin.steps import document, failed_output
from finfarm.jobs.results import Compilation, Error, Result
from finfarm.service.api.errors import ApiError
from finfarm.service.models import Job, JobSummary, Progress, Queue, Task, Unfinished, Worker
from finfarm.service.work import FIN

EVERY_PROBLEM = 10**9


def summaries(store: Store, jobs: Sequence[Record]) -> list[JobSummary]:
    counts = defaultdict(list)
    for count in Jobs(store.engine).counts([job.id for job in jobs]):
        counts[count.job_id].append(count)
    served = set(Workers(store.engine).serving())
    return [_summary(job, counts[job.id], served) for job in jobs]


def summary(store: Store, job_id: str) -> JobSummary:
    if (job := Jobs(store.engine).get(job_id)) is None:
        raise ApiError(404, "id", "there is no such job")
    return summaries(store, [job])[0]


def job_json(
    store: Store, job_id: str, after: int = 0, limit: int = EVERY_PROBLEM, unfinished: bool = False
) -> bytes:
    """A Job. The state is read first, so one that is shown as ended has all of its results."""
    jobs, head, end = Jobs(store.engine), summary(store, job_id), after + limit
    whole = Job(**dict(head), results=[], errors=[], next=end if end < head.progress.total else None)
    if after == 0:
        whole.errors += map(Error.model_validate, jobs.refused(job_id))
    for label, command, result, compilation, error in jobs.results(job_id, after, limit):
        if result:
            whole.results.append(Result.model_validate(_labelled(result, label)))
        if compilation:
            whole.compilations.append(Compilation.model_validate(_labelled(compilation, label)))
        if error is not None:
            whole.errors.append(Error(where=label["where"], message=error, quote=command))
    if unfinished:
        whole.unfinished = [_unfinished(head, *item) for item in jobs.unfinished(job_id, after, limit)]
    return whole.model_dump_json().encode()


def fin_json(store: Store, job_id: str) -> bytes:
    """The output file that Fin would write."""
    jobs, job = Jobs(store.engine), summary(store, job_id)
    if job.kind != FIN:
        raise ApiError(409, "id", "this job was driver text, so it has no Fin output")
    if job.state not in (State.SUCCEEDED, State.FAILED):
        raise ApiError(409, "id", f"the job is {job.state}; Fin's output is written once all of it has run")
    outputs = {
        error["position"]: failed_output(error["job"], error["message"]) for error in jobs.refused(job_id)
    }
    for label, payload, output, error in jobs.fin_outputs(job_id):
        outputs[label["position"]] = output or failed_output(payload["job"], error)
    return json.dumps(document(outputs[position] for position in sorted(outputs))).encode()


def workers(store: Store) -> list[Worker]:
    tasks: dict[int, Task] = {}
    latest: dict[str, Task] = {}  # by worker
    for row in Tasks(store.engine).running():
        task = Task(**row._asdict(), description=row.label.get("description"), jobs=[])
        latest[row.worker] = tasks.setdefault(row.id, task)
        if row.job_id not in tasks[row.id].jobs:  # a Fin file may hold the same job twice
            tasks[row.id].jobs.append(row.job_id)
    return [
        Worker(**row._asdict(), task=latest.get(row.id), busy_share=busy_share(row, "task_seconds"))
        for row in Workers(store.engine).all()
    ]


def queues(store: Store) -> list[Queue]:
    """Those that have a known worker or an unfinished task."""
    known = Workers(store.engine)
    serving = known.serving()
    depths = Counter({(queue, state): number for queue, state, number in Tasks(store.engine).depths()})
    names = {worker.queue for worker in known.all()} | {queue for queue, _ in depths}
    return [
        Queue(name=name, workers=serving[name], **{state.value: depths[name, state] for state in OPEN})
        for name in sorted(names)
    ]


def busy_share(worker: Record, counter: str) -> float:
    return float(min(worker.tally.get(counter, 0) / max(worker.seen_at - worker.started_at, 1e-3), 1))


def _labelled(entry: dict[str, Any], label: dict[str, Any]) -> dict[str, Any]:
    """A shared task's result, with the count and the notes from this job's input."""
    return entry | {"count": label["count"], "notes": list(dict.fromkeys([*label["notes"], *entry["notes"]]))}


def _unfinished(job: JobSummary, label: dict[str, Any], command: str | None, state: Any) -> Unfinished:
    return Unfinished(
        where=label["where"],
        description=label.get("description") or command or "a Fin job",  # release 0.1.0 stored none
        key=label.get("key"),
        state="cancelled" if job.state == "cancelled" else state,
    )


def _summary(job: Record, counts: list[Record], served: set[str]) -> JobSummary:
    states = Counter[str]()
    for count in counts:  # a cancelled job's tasks may still be open for other jobs
        states[State.CANCELLED if job.cancelled_at and count.state in OPEN else count.state] += count.number
    needed = {count.queue for count in counts if count.state in OPEN} if job.state in OPEN else set()
    unserved = " or ".join(sorted(needed - served))
    last: Any = max((count.finished_at or 0 for count in counts), default=None)
    fields: dict[str, Any] = job._asdict() | {
        "archs": job.archs or [],
        "skipped": job.skipped or {},
        "failure": job.failure and job.failure.partition("\n")[0][:500],
    }
    return JobSummary(
        **fields,
        finished_at=None if job.state in OPEN else job.cancelled_at or last,
        progress=Progress(total=states.total(), refused=job.refused, **states),
        waiting=f"no worker is serving {unserved}; the job continues when one joins" if unserved else None,
    )
