"""Jobs, workers and queues as their public JSON."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from finfarm.db.farm import OPEN, Record, State
from finfarm.jobs.results import Error, Result
from finfarm.service.api.context import Farm
from finfarm.service.api.errors import ApiError
from finfarm.service.models import Job, JobSummary, Progress, Queue, Task, Worker


def summaries(farm: Farm, jobs: Sequence[Record]) -> list[JobSummary]:
    counts = defaultdict(list)
    for count in farm.jobs.counts([job.id for job in jobs]):
        counts[count.job_id].append(count)
    served = set(farm.workers.serving())
    return [_summary(job, counts[job.id], served) for job in jobs]


def summary(farm: Farm, job_id: str) -> JobSummary:
    if (job := farm.jobs.get(job_id)) is None:
        raise ApiError(404, "id", "there is no such job")
    return summaries(farm, [job])[0]


def job(farm: Farm, job_id: str, after: int, limit: int) -> Job:
    """The state is read first, so a job that is shown as ended has all of its results."""
    head, end = summary(farm, job_id), after + limit
    whole = Job(**dict(head), results=[], errors=[], next=end if end < head.progress.total else None)
    if after == 0:
        whole.errors += map(Error.model_validate, farm.jobs.refused(job_id))
    for label, result, error in farm.jobs.results(job_id, after, limit):
        if result:
            notes = list(dict.fromkeys([*label["notes"], *result["notes"]]))
            whole.results.append(Result.model_validate(result | {"count": label["count"], "notes": notes}))
        if error is not None:
            whole.errors.append(Error(where=label["where"], message=error))
    return whole


def workers(farm: Farm) -> list[Worker]:
    tasks: dict[int, Task] = {}
    latest: dict[str, Task] = {}  # by worker
    for row in farm.tasks.running():
        latest[row.worker] = tasks.setdefault(row.id, Task(**row._asdict(), jobs=[]))
        tasks[row.id].jobs.append(row.job_id)
    return [
        Worker(**row._asdict(), task=latest.get(row.id), busy_share=busy_share(row, "task_seconds"))
        for row in farm.workers.all()
    ]


def queues(farm: Farm) -> list[Queue]:
    """Those that have a known worker or an unfinished task."""
    serving = farm.workers.serving()
    depths = Counter({(queue, state): number for queue, state, number in farm.tasks.depths()})
    names = {worker.queue for worker in farm.workers.all()} | {queue for queue, _ in depths}
    return [
        Queue(name=name, workers=serving[name], **{state.value: depths[name, state] for state in OPEN})
        for name in sorted(names)
    ]


def busy_share(worker: Record, counter: str) -> float:
    return float(min(worker.tally.get(counter, 0) / max(worker.seen_at - worker.started_at, 1e-3), 1))


def _summary(job: Record, counts: list[Record], served: set[str]) -> JobSummary:
    states = Counter[str]()
    for count in counts:  # a cancelled job has left the tasks that go on for other jobs
        states[State.CANCELLED if job.cancelled_at and count.state in OPEN else count.state] += count.number
    unserved = (
        sorted({count.queue for count in counts if count.state in OPEN} - served) if job.state in OPEN else []
    )
    last: Any = max((count.finished_at or 0 for count in counts), default=None)
    return JobSummary(
        **job._asdict(),
        finished_at=None if job.state in OPEN else job.cancelled_at or last,
        progress=Progress(total=states.total(), refused=job.refused, **states),
        waiting=f"no worker is serving {' or '.join(unserved)}; it goes on when one does"
        if unserved
        else None,
    )
