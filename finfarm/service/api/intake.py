"""From a request's body to tasks on queues. All that can be refused without a worker is refused here."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial
from hashlib import sha256
from typing import Any

from finfarm.core import Problem, RefusedError, Target
from finfarm.db.farm import Item, Submission, Work
from finfarm.formats import FinJob, Reading, Request, command, read_text
from finfarm.formats.records import TooManyError
from finfarm.jobs.batch import aim
from finfarm.jobs.results import Device, Error
from finfarm.jobs.tune.tuner import DEFAULT_BUDGET
from finfarm.service.api.device_kinds import DeviceKinds, NoWorkerError
from finfarm.service.api.errors import ApiError, as_field_error
from finfarm.service.settings import Settings
from finfarm.service.work import FIN, TUNE, FinWork, TuneWork, queue_for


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


def plan_job(
    body: bytes, order: JobOptions, kinds: DeviceKinds, settings: Settings, key: str | None
) -> Submission:
    """Bad entries become the job's errors. If there are only such, ApiError says so."""
    with as_field_error("arch"):
        arch = None if order.arch is None else Target.parse(order.arch, order.num_cu).arch
    reading = _read(body, order.name or "body", settings.max_problems)
    intake = _Intake(order, kinds, settings)
    if reading.jobs:
        with as_field_error("arch" if arch else "num_cu"):
            aim([request for request in reading.requests if request.target], arch, order.num_cu)
        intake.take_fin(reading)
    else:
        intake.take_commands(reading, arch)
    if not intake.items:
        errors = [Error.model_validate(error) for error in intake.errors]
        nothing = Error(where="body", message="it holds no convolution or batch-norm problem")
        raise ApiError.of(409 if intake.lacks_worker else 422, errors or [nothing])
    digest = sha256(json.dumps(astuple(order)).encode() + body).hexdigest()
    kind = FIN if reading.jobs else TUNE
    return Submission(kind, intake.items, intake.errors, digest, order.priority, key, order.name)


def _read(body: bytes, origin: str, at_most: int) -> Reading:
    with suppress(TooManyError):
        reading = read_text(body.decode(errors="replace"), origin, at_most)
        if len(reading.requests) <= at_most:
            return reading
    raise ApiError(413, "body", f"a job may have at most {at_most} problems")


class _Intake:
    def __init__(self, order: JobOptions, kinds: DeviceKinds, settings: Settings) -> None:
        self._order, self._kinds, self._settings = order, kinds, settings
        self.items: list[Item] = []
        self.errors: list[dict[str, Any]] = []
        self.lacks_worker = False

    def take_commands(self, reading: Reading, arch: str | None) -> None:
        self.errors += [vars(fault) for fault in reading.errors]
        if not reading.requests:
            return
        try:
            device = self._kinds.choose(arch, self._order.num_cu)
        except RefusedError as error:
            status = 409 if isinstance(error, NoWorkerError) else 422
            raise ApiError(status, "num_cu" if arch and status == 422 else "arch", str(error)) from None
        for request in reading.requests:
            label = {"where": request.where, "count": request.count, "notes": request.notes}
            self._take(partial(self._tuning, request, device), label)

    def take_fin(self, reading: Reading) -> None:
        """A refused Fin job keeps its place in the output, so its error carries it and its position."""
        for position, job in enumerate(reading.jobs):
            label = {"where": job.where, "count": 1, "notes": job.notes, "position": position}
            self._take(partial(self._fin, job), label, position=position, job=job.raw)

    def _take(self, make: Callable[[], Work], label: dict[str, Any], **if_refused: Any) -> None:
        try:
            self.items.append(Item(make(), label))
        except RefusedError as error:
            self.errors.append({"where": label["where"], "message": str(error), **if_refused})
            self.lacks_worker |= isinstance(error, NoWorkerError)

    def _tuning(self, request: Request, device: Device) -> Work:
        self._check_size(request.problem)
        order, budget = self._order, self._order.budget or DEFAULT_BUDGET
        work = TuneWork(
            command(request.problem), device.arch, device.num_cu, budget, order.solvers, order.baseline
        )
        return Work(TUNE, queue_for(device), vars(work), work.command)

    def _fin(self, job: FinJob) -> Work:
        if job.error or not job.steps:
            raise RefusedError(job.error or "steps is missing")
        if self._order.solvers:
            raise RefusedError("a Fin job names its solvers in its own `solvers`, not in the query")
        if self._order.baseline:
            raise RefusedError("a Fin job has no step for the baseline: send driver commands")
        if job.problem:
            self._check_size(job.problem)
        device = None
        if job.needs_device and job.target:
            device = self._kinds.choose(job.target.arch, job.target.num_cu if "num_cu" in job.raw else None)
        work = FinWork(job.raw, self._order.budget)
        return Work(FIN, queue_for(device), vars(work), command(job.problem) if job.problem else None)

    def _check_size(self, problem: Problem) -> None:
        limit = self._settings.max_tensor_bytes
        for tensor in problem.tensors:
            if tensor.nbytes > limit:
                raise RefusedError(
                    f"{tensor.name} takes {tensor.nbytes} bytes; a tensor may take at most {limit}"
                )
