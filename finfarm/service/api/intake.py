"""From a request's body to tasks on queues. All that can be refused without a worker is refused here."""

import json
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from hashlib import sha256
from typing import Any

from finfarm.core import Problem, RefusedError, Target
from finfarm.core.signature import command, describe
from finfarm.db import Store
from finfarm.db.farm import Item, Jobs, KeyReusedError, QueueFullError, Submission, Work
from finfarm.formats import FinJob, Reading, Request
from finfarm.jobs.batch import aim
from finfarm.jobs.results import Device, Error
from finfarm.jobs.tune.tuner import DEFAULT_BUDGET
from finfarm.service.api.body import add_quotes, read_body
from finfarm.service.api.device_kinds import DeviceKinds, NoWorkerError
from finfarm.service.api.documents import job_json
from finfarm.service.api.errors import ApiError, as_field_error
from finfarm.service.settings import Settings
from finfarm.service.work import (
    COMPILE,
    COMPILE_QUEUE,
    FIN,
    TUNE,
    CompileWork,
    FinWork,
    TuneWork,
    holding_queue,
    queue_for,
)


@dataclass(frozen=True)
class JobOptions:
    """A job's query parameters."""

    arch: str | None
    num_cu: int | None
    budget: float | None
    solvers: tuple[str, ...]
    priority: int
    baseline: bool
    name: str | None
    compile_only: bool
    wait_for_worker: bool


def submit(
    store: Store, body: bytes, options: JobOptions, settings: Settings, key: str | None
) -> tuple[str, bytes]:
    """Store a job. Returns its id and its JSON."""
    submission = _Intake(store, options, settings).read(body, key)
    try:
        job_id = Jobs(store.engine).submit(submission, settings.max_unfinished_jobs)
    except QueueFullError as error:
        raise ApiError(429, "jobs", str(error), {"Retry-After": "10"}) from None
    except KeyReusedError as error:
        raise ApiError(422, "Idempotency-Key", str(error)) from None
    return job_id, job_json(store, job_id)


class _Intake:
    def __init__(self, store: Store, options: JobOptions, settings: Settings) -> None:
        self._options, self._settings = options, settings
        self._kinds = DeviceKinds.of(store)
        self._items: list[Item] = []
        self._errors: list[dict[str, Any]] = []
        self._archs = set[str]()
        self._lacks_worker = False

    def read(self, body: bytes, key: str | None) -> Submission:
        """Bad entries become the job's errors. Raises ApiError if every entry is bad."""
        options, origin = self._options, self._options.name or "body"
        if options.compile_only and (options.baseline or options.budget):
            raise ApiError(422, "compile_only", "nothing is timed, so it takes no budget and no baseline")
        with as_field_error("arch"):
            arch = None if options.arch is None else Target.parse(options.arch, options.num_cu).arch
        reading = read_body(body, origin, self._settings)
        if reading.jobs:
            self._add_fin(reading, arch)
        else:
            self._add_commands(reading, arch)
        add_quotes(self._errors, body, origin)
        if not self._items:
            errors = [Error.model_validate(error) for error in self._errors]
            raise ApiError.of(409 if self._lacks_worker else 422, errors or [_nothing_usable(reading)])
        first, more = self._items[0].label["description"], len(self._items) - 1
        return Submission(
            kind=self._items[0].work.kind,
            items=self._items,
            errors=self._errors,
            digest=sha256(json.dumps(astuple(options)).encode() + body).hexdigest(),
            priority=options.priority,
            idempotency_key=key,
            name=options.name,
            description=f"{first}, and {more} more" if more else first,
            archs=sorted(self._archs),
            skipped=dict(reading.skipped),
        )

    def _add_commands(self, reading: Reading, arch: str | None) -> None:
        self._errors += [{"where": fault.where, "message": fault.message} for fault in reading.errors]
        if not reading.requests:
            return
        make = self._compiling() if self._options.compile_only else self._tuning(arch)
        for request in reading.requests:
            self._add(partial(make, request.problem), _label(request))

    def _add_fin(self, reading: Reading, arch: str | None) -> None:
        """A refused Fin job keeps its place in the output, so its error carries it and its position."""
        with as_field_error("arch" if arch else "num_cu"):
            aim([request for request in reading.requests if request.target], arch, self._options.num_cu)
        for position, job in enumerate(reading.jobs):
            self._add(partial(self._fin, job), _fin_label(job, position), position=position, job=job.raw)

    def _add(self, make: Callable[[], Work], label: dict[str, Any], **if_refused: Any) -> None:
        try:
            self._items.append(Item(make(), label))
        except RefusedError as error:
            self._errors.append({"where": label["where"], "message": str(error), **if_refused})
            self._lacks_worker |= isinstance(error, NoWorkerError)

    def _compiling(self) -> Callable[[Problem], Work]:
        target = self._kinds.target(self._options.arch, self._options.num_cu)
        self._archs.add(target.arch)

        def make(problem: Problem) -> Work:
            work = CompileWork(command(problem), target.id, target.num_cu, self._options.solvers)
            return Work(COMPILE, COMPILE_QUEUE, vars(work), work.command)

        return make

    def _tuning(self, named: str | None) -> Callable[[Problem], Work]:
        options = self._options
        try:
            arch, num_cu, queue = self._choose_device(named, options.num_cu)
        except RefusedError as error:
            status = 409 if isinstance(error, NoWorkerError) else 422
            raise ApiError(status, "num_cu" if named and status == 422 else "arch", str(error)) from None
        self._archs.add(arch)

        def make(problem: Problem) -> Work:
            self._check_size(problem)
            budget = options.budget or DEFAULT_BUDGET
            work = TuneWork(command(problem), arch, num_cu, budget, options.solvers, options.baseline)
            return Work(TUNE, queue, vars(work), work.command)

        return make

    def _fin(self, job: FinJob) -> Work:
        if job.error or not job.steps:
            raise RefusedError(job.error or "steps is missing")
        if self._options.solvers:
            raise RefusedError("a Fin job names its solvers in its own `solvers`, not in the query")
        if self._options.baseline:
            raise RefusedError("a Fin job has no step for the baseline: send driver commands")
        if self._options.compile_only and job.needs_device:
            raise RefusedError("this job has a step that needs a GPU, and compile_only rules that out")
        if job.problem:
            self._check_size(job.problem)
        queue = COMPILE_QUEUE
        if job.target:
            if job.needs_device:
                *_, queue = self._choose_device(
                    job.target.arch, job.target.num_cu if "num_cu" in job.raw else None
                )
            self._archs.add(job.target.arch)
        work = FinWork(job.raw, self._options.budget)
        return Work(FIN, queue, vars(work), command(job.problem) if job.problem else None)

    def _choose_device(self, arch: str | None, num_cu: int | None) -> tuple[str, int | None, str]:
        """The arch, the compute units and the queue of the device that is to do the timing."""
        if self._options.wait_for_worker and not self._kinds.matching(arch, num_cu):
            if arch is None:
                raise RefusedError("name the arch of the worker to wait for")
            queue = queue_for(Device(arch=arch, num_cu=num_cu)) if num_cu else holding_queue(arch)
            return arch, num_cu, queue
        device = self._kinds.choose(arch, num_cu)
        return device.arch, device.num_cu, queue_for(device)

    def _check_size(self, problem: Problem) -> None:
        limit = self._settings.max_tensor_bytes
        for tensor in problem.tensors:
            if tensor.nbytes > limit:
                raise RefusedError(
                    f"{tensor.name} takes {tensor.nbytes} bytes; a tensor may take at most {limit}"
                )


def _label(request: Request) -> dict[str, Any]:
    problem = {"key": request.problem.key, "description": describe(request.problem)}
    return {"where": request.where, "count": request.count, "notes": request.notes, **problem}


def _fin_label(job: FinJob, position: int) -> dict[str, Any]:
    steps = ", ".join(step for step in job.steps if "_buf" not in step) or ", ".join(job.steps)
    return {
        "where": job.where,
        "count": 1,
        "notes": job.notes,
        "position": position,
        "key": job.problem.key if job.problem else None,
        "description": f"{describe(job.problem)} ({steps})" if job.problem else steps,
    }


def _nothing_usable(reading: Reading) -> Error:
    skipped = ", ".join(f"{number} {name}" for name, number in reading.skipped.items())
    return Error(where="body", message=f"it holds only calls of operations that this server lacks: {skipped}")
