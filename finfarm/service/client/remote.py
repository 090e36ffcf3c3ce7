"""Inputs that are read here, and tuned, compiled or looked up on a server. Only their canonical commands travel."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol

from finfarm.core import RefusedError
from finfarm.core.registry import operation_of
from finfarm.formats import Reading, Request, command
from finfarm.jobs.batch import aim
from finfarm.jobs.results import Compilation, E, Error, Report, Result, SolverInfo
from finfarm.service.models import Job, JobSummary

WantedDevice = tuple[str | None, int | None]
"""An arch and a number of compute units. The server takes what is None from its workers."""


def wanted_devices(requests: list[Request], arch: str | None, num_cu: int | None) -> list[WantedDevice]:
    """One for each request. A Fin job names its own, which must agree with the arguments."""
    aim([request for request in requests if request.target], arch, num_cu)
    return [_named_device(request) or (arch, num_cu) for request in requests]


def with_count_and_notes(result: E, request: Request) -> E:
    """The server saw only the canonical command, which has neither."""
    return result.model_copy(update={"count": request.count, "notes": [*request.notes, *result.notes]})


class JobServer(Protocol):
    """The part of Client that RemoteRun uses."""

    @property
    def submit(self) -> Callable[..., Job]: ...

    def events(self, id: str, /) -> Iterator[JobSummary]: ...

    def solvers(self) -> list[SolverInfo]: ...

    def job(self, id: str, /) -> Job: ...

    def cancel(self, id: str, /) -> object: ...


class RemoteRun(Generic[E]):
    """Problems that were read here, submitted as one job for each target that they name."""

    def __init__(
        self, client: JobServer, reading: Reading, report: Report[E], entries: Callable[[Job], list[E]]
    ) -> None:
        self.report = report
        self.report.errors += Error.of(reading.errors)
        self._client, self._requests, self._entries = client, reading.requests, entries

    @staticmethod
    def tuning(client: JobServer, reading: Reading) -> "RemoteRun[Result]":
        return RemoteRun(client, reading, Report[Result](), lambda job: job.results)

    @staticmethod
    def compiling(client: JobServer, reading: Reading) -> "RemoteRun[Compilation]":
        """Run it with compile_only."""
        return RemoteRun(client, reading, Report[Compilation](), lambda job: job.compilations)

    def run(
        self,
        arch: str | None,
        num_cu: int | None,
        watch: Callable[[JobSummary], None] = lambda _: None,
        **options: Any,
    ) -> None:
        """Fill `report`. If it is interrupted, the jobs are cancelled, and it has what was done by then."""
        groups: dict[WantedDevice, list[Request]] = defaultdict(list)
        installed = {solver.operation for solver in self._client.solvers()}
        for request, device in zip(self._requests, wanted_devices(self._requests, arch, num_cu), strict=True):
            if (name := operation_of(request.problem).name) in installed:
                groups[device].append(request)
            else:  # the server would skip its command, as it does any other line of a log
                message = f"the server lacks the operation {name}: install it there and on the workers"
                self.report.errors.append(Error(where=request.where, message=message))
        started: dict[str, list[Request]] = {}
        try:
            for (their_arch, their_cu), requests in groups.items():
                text = "\n".join(command(request.problem) for request in requests)
                try:
                    job = self._client.submit(text, arch=their_arch, num_cu=their_cu, **options)
                    started[job.id] = requests
                except RefusedError as error:
                    if len(groups) == 1:
                        raise
                    self.report.errors += [Error(where=each.where, message=str(error)) for each in requests]
            for id in list(started):
                for summary in self._client.events(id):
                    watch(summary)
                self._collect(self._client.job(id), started.pop(id))
        except KeyboardInterrupt:
            for id, requests in started.items():
                self._client.cancel(id)
                self._collect(self._client.job(id), requests)
            raise

    def _collect(self, job: Job, requests: list[Request]) -> None:
        by_command = {result.command: result for result in self._entries(job)}
        for request in requests:
            if result := by_command.get(command(request.problem)):
                self.report.results.append(with_count_and_notes(result, request))
        places = {f"body:{line}": request.where for line, request in enumerate(requests, 1)}
        self.report.errors += [
            Error(where=places.get(e.where, e.where), message=e.message) for e in job.errors
        ]
        if job.progress.cancelled:
            message = f"cancelled with {job.progress.cancelled} of {job.progress.total} problems to go"
            self.report.errors.append(Error(where=f"job {job.id}", message=message))


def _named_device(request: Request) -> WantedDevice | None:
    """A Fin job's arch, and its compute units if it gives them."""
    if request.target is None:
        return None
    return request.target.arch, request.target.num_cu if request.job and "num_cu" in request.job else None
