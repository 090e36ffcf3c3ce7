"""From a request's body to tasks on queues. All that can be refused without a worker is refused here."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial
from hashlib import sha256
from typing import Any

from finfarm.db.farm import Item, Submission, Work, Workers
from finfarm.formats import FinJob, Reading, Request, command, read_text
from finfarm.formats.records import TooManyError
from finfarm.jobs.batch import aim
from finfarm.jobs.results import Device, Error
from finfarm.jobs.tune import DEFAULT_BUDGET
from finfarm.problems import Problem, RefusedError, Target
from finfarm.service.errors import ApiError, blaming
from finfarm.service.settings import Settings
from finfarm.service.work import FIN, TUNE, queue_for


class NoWorkerError(RefusedError):
    """The work needs a device that no worker has ever offered."""


@dataclass(frozen=True)
class Order:
    """A job's query parameters."""

    arch: str | None
    num_cu: int | None
    budget: float | None
    solvers: tuple[str, ...]
    priority: int
    baseline: bool = False


@dataclass(frozen=True)
class Fleet:
    """The kinds of device that workers have offered, be they there at the moment or not."""

    kinds: list[Device]

    @staticmethod
    def of(workers: Workers) -> "Fleet":
        kinds = sorted({(device["arch"], device["num_cu"]) for device in workers.devices()})
        return Fleet([Device(arch=arch, num_cu=num_cu) for arch, num_cu in kinds])

    def matching(self, arch: str | None, num_cu: int | None) -> list[Device]:
        return [kind for kind in self.kinds if arch in (None, kind.arch) and num_cu in (None, kind.num_cu)]

    def choose(self, arch: str | None, num_cu: int | None) -> Device:
        """The one kind that fits. Nothing falls back to another."""
        found = self.matching(arch, num_cu)
        if not found:
            wanted = f"{arch or 'a device'}{f' with {num_cu} compute units' if num_cu else ''}"
            raise NoWorkerError(
                f"timing needs a worker with {wanted}, and the workers have {_listed(self.kinds)}: "
                "start `finfarm worker` on such a machine, or ask only for compiling"
            )
        if len(found) > 1:
            raise RefusedError(f"name the {'num_cu' if arch else 'arch'}: the workers have {_listed(found)}")
        return found[0]


def plan_job(body: bytes, order: Order, fleet: Fleet, settings: Settings, key: str | None) -> Submission:
    """Bad entries become the job's errors. If there are only such, ApiError says so."""
    with blaming("arch"):
        arch = None if order.arch is None else Target.parse(order.arch, order.num_cu).arch
    reading = _read(body, settings.max_problems)
    intake = _Intake(order, fleet, settings)
    if reading.jobs:
        with blaming("arch" if arch else "num_cu"):
            aim([request for request in reading.requests if request.target], arch, order.num_cu)
        intake.take_fin(reading)
    else:
        intake.take_commands(reading, arch)
    if not intake.items:
        errors = [Error.model_validate(error) for error in intake.errors]
        nothing = Error(where="body", message="it holds no convolution or batch-norm problem")
        raise ApiError.of(409 if intake.lacks_worker else 422, errors or [nothing])
    digest = sha256(json.dumps(astuple(order)).encode() + body).hexdigest()
    return Submission(FIN if reading.jobs else TUNE, intake.items, intake.errors, digest, order.priority, key)


def _read(body: bytes, at_most: int) -> Reading:
    with suppress(TooManyError):
        reading = read_text(body.decode(errors="replace"), "body", at_most)
        if len(reading.requests) <= at_most:
            return reading
    raise ApiError(413, "body", f"a job may have at most {at_most} problems")


class _Intake:
    def __init__(self, order: Order, fleet: Fleet, settings: Settings) -> None:
        self._order, self._fleet, self._settings = order, fleet, settings
        self.items: list[Item] = []
        self.errors: list[dict[str, Any]] = []
        self.lacks_worker = False

    def take_commands(self, reading: Reading, arch: str | None) -> None:
        self.errors += [vars(fault) for fault in reading.errors]
        if not reading.requests:
            return
        try:
            device = self._fleet.choose(arch, self._order.num_cu)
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
        payload = {
            "command": command(request.problem),
            "target": (device.arch, device.num_cu),
            "budget": self._order.budget or DEFAULT_BUDGET,
            "solvers": self._order.solvers,
            "baseline": self._order.baseline,
        }
        return Work(TUNE, queue_for(device), payload)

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
            device = self._fleet.choose(job.target.arch, job.target.num_cu if "num_cu" in job.raw else None)
        return Work(FIN, queue_for(device), {"job": job.raw, "budget": self._order.budget})

    def _check_size(self, problem: Problem) -> None:
        limit = self._settings.max_tensor_bytes
        for tensor in problem.tensors:
            if tensor.nbytes > limit:
                raise RefusedError(
                    f"{tensor.name} takes {tensor.nbytes} bytes; a tensor may take at most {limit}"
                )


def _listed(kinds: list[Device]) -> str:
    return ", ".join(f"{kind.arch} with {kind.num_cu} compute units" for kind in kinds) or "none"
