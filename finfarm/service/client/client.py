"""`finfarm.Client`."""

import json
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote
from uuid import uuid4

import httpx
from pydantic import BaseModel, ValidationError

from finfarm.core import RefusedError
from finfarm.formats import Input, command, read_arguments
from finfarm.formats.output import atomic
from finfarm.formats.records import Json
from finfarm.jobs.results import Error, Report, Result, SolverInfo
from finfarm.service.client.remote import RemoteRun, wanted_devices, with_count_and_notes
from finfarm.service.models import (
    Job,
    JobList,
    JobSummary,
    Pruned,
    Queue,
    QueueList,
    SolverList,
    Worker,
    WorkerList,
)

DEFAULT_URL = "http://127.0.0.1:8000"
PAGE = 1000

M = TypeVar("M", bound=BaseModel)


class _UnreachableError(Exception):
    """The server, or its database, did not answer."""


class Client:
    """By default the URL is FINFARM_SERVER and the token FINFARM_TOKEN. Any refusal is a RefusedError.

    Once the server has answered, a call waits `patience` seconds for it to come back from a restart.
    """

    def __init__(self, url: str | None = None, token: str | None = None, *, patience: float = 120) -> None:
        url = url or os.environ.get("FINFARM_SERVER") or DEFAULT_URL
        token = (token or os.environ.get("FINFARM_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):  # httpx would quote it in its error
            raise RefusedError("a token must be printable ASCII")
        try:
            self._http = httpx.Client(
                base_url=url if "://" in url else f"http://{url}",
                headers={"Authorization": f"Bearer {token}"} if token else None,
                timeout=httpx.Timeout(120, connect=10),
            )
        except httpx.InvalidURL as error:
            raise RefusedError(f"the server's URL is malformed: {error}") from None
        self._patience = patience
        self._answered = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(
        self,
        body: str | bytes | Json | list[Json],
        *,
        name: str | None = None,
        arch: str | None = None,
        num_cu: int | None = None,
        budget: float | None = None,
        priority: int = 0,
        solvers: Sequence[str] = (),
        baseline: bool = False,
        compile_only: bool = False,
        wait_for_worker: bool = False,
        idempotency_key: str | None = None,
    ) -> Job:
        """Start a job from driver text, or from Fin jobs as JSON text, a dict or a list."""
        query: Json = {"name": name, "arch": arch, "num_cu": num_cu, "budget": budget, "priority": priority}
        query |= {"solver": solvers if isinstance(solvers, str) else [*solvers], "baseline": baseline}
        query |= {"compile_only": compile_only or None, "wait_for_worker": wait_for_worker or None}
        content = body if isinstance(body, str | bytes) else json.dumps(body)
        headers = {"Idempotency-Key": idempotency_key or uuid4().hex}  # makes our own retries safe
        return self._call(Job, "POST", "/v1/jobs", query, content=content, headers=headers)

    def job(self, id: str) -> Job:
        """A job with its results so far."""
        job = self._call(Job, "GET", _path(id), {"limit": PAGE})
        while job.next is not None:
            page = self._call(Job, "GET", _path(id), {"after": job.next, "limit": PAGE})
            job.results += page.results
            job.compilations += page.compilations
            job.errors += page.errors
            job.next = page.next
        return job

    def jobs(self, *, state: str | None = None, limit: int = 100) -> list[JobSummary]:
        """The newest first."""
        return self._call(JobList, "GET", "/v1/jobs", {"state": state, "limit": limit}).jobs

    def cancel(self, id: str) -> JobSummary:
        return self._call(JobSummary, "DELETE", _path(id))

    def events(self, id: str) -> Iterator[JobSummary]:
        """A job's summary now and at each change, until it has ended."""
        while True:
            response = self._send("GET", f"{_path(id)}/events", stream=True)
            with closing(response), suppress(httpx.TransportError):  # then it connects again
                for line in response.iter_lines():
                    if line.startswith("data:"):
                        yield (summary := JobSummary.model_validate_json(line.removeprefix("data:")))
                        if summary.finished_at:
                            return
            time.sleep(0.2)

    def wait(self, id: str) -> Job:
        """The job once it has ended."""
        for _ in self.events(id):
            pass
        return self.job(id)

    def fin(self, id: str) -> list[Json]:
        """A finished Fin job's output."""
        return list(self._send("GET", f"{_path(id)}/fin").json())

    def find(
        self,
        *inputs: Input,
        arch: str | None = None,
        num_cu: int | None = None,
        max_workspace: int | None = None,
        deterministic: bool = False,
        runnable: bool = False,
        dynamic: bool = False,
    ) -> Report[Result]:
        """As `finfarm.find`, from the farm's results."""
        reading = read_arguments(inputs)
        report = Report[Result](errors=Error.of(reading.errors))
        limits = {
            "max_workspace": max_workspace,
            "deterministic": deterministic,
            "runnable": runnable or None,
            "dynamic": dynamic or None,
        }
        devices = wanted_devices(reading.requests, arch, num_cu)
        for request, device in zip(reading.requests, devices, strict=True):
            query = {"problem": command(request.problem), "arch": device[0], "num_cu": device[1], **limits}
            answer = self._call(Report[Result], "GET", "/v1/find", query)
            report.results += (with_count_and_notes(result, request) for result in answer.results)
            report.errors += (Error(where=request.where, message=each.message) for each in answer.errors)
        return report

    def tune(
        self,
        *inputs: Input,
        arch: str | None = None,
        num_cu: int | None = None,
        budget: float | None = None,
        priority: int = 0,
        solvers: Sequence[str] = (),
        baseline: bool = False,
        wait_for_worker: bool = False,
    ) -> Report[Result]:
        """As `finfarm.tune`, on the farm. Files are read here, and only their problems are sent."""
        tuning = RemoteRun.tuning(self, read_arguments(inputs))
        options: Json = {"budget": budget, "priority": priority, "solvers": solvers, "baseline": baseline}
        tuning.run(arch, num_cu, wait_for_worker=wait_for_worker, **options)
        return tuning.report

    def bundle(
        self,
        out: str | os.PathLike[str],
        *,
        arch: str | None = None,
        num_cu: int | None = None,
        model: str | None = None,
        campaign: str | None = None,
    ) -> None:
        """Download one device's winners as a bundle."""
        query = {"format": "bundle", "arch": arch, "num_cu": num_cu, "model": model, "campaign": campaign}
        response = self._send("GET", "/v1/export", query)
        with atomic(Path(out)) as file:
            file.buffer.write(response.content)
        if left_out := int(response.headers.get("Finfarm-Left-Out", 0)):
            message = f"the bundle lacks the problems whose operation the server lacks: {left_out} in all"
            warnings.warn(message, stacklevel=2)

    def code_object(self, sha256: str) -> bytes:
        """The bytes of a code object that one of a job's `compilations` lists."""
        return self._send("GET", f"/v1/objects/{quote(sha256, safe='')}").content

    def solvers(self) -> list[SolverInfo]:
        """Those that the server has installed."""
        return self._call(SolverList, "GET", "/v1/solvers").solvers

    def workers(self) -> list[Worker]:
        return self._call(WorkerList, "GET", "/v1/workers").workers

    def queues(self) -> list[Queue]:
        return self._call(QueueList, "GET", "/v1/queues").queues

    def prune(self, *, older_than_days: float) -> Pruned:
        """Delete ended jobs, workers that have left, and code objects that no result uses."""
        return self._call(Pruned, "POST", "/v1/prune", {"older_than_days": older_than_days})

    def _call(self, model: type[M], method: str, path: str, query: Json | None = None, **options: Any) -> M:
        response = self._send(method, path, query, **options)
        try:
            return model.model_validate_json(response.content)
        except ValidationError:
            raise RefusedError(f"{self._name} does not answer as a finfarm server does") from None

    def _send(
        self, method: str, path: str, query: Json | None = None, *, stream: bool = False, **options: Any
    ) -> httpx.Response:
        given = {name: value for name, value in (query or {}).items() if value is not None}
        request = self._http.build_request(method, path, params=given, **options)
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return self._send_once(request, stream)
            except _UnreachableError as error:
                if not self._answered or time.monotonic() > deadline:
                    raise RefusedError(f"cannot reach the server at {self._name}: {error}") from None
            time.sleep(0.5)

    def _send_once(self, request: httpx.Request, stream: bool) -> httpx.Response:
        try:
            response = self._http.send(request, stream=stream)
            self._answered = True
            if response.is_success:
                return response
            response.read()
        except httpx.TransportError as error:
            raise _UnreachableError(str(error) or type(error).__name__) from None
        raise (_UnreachableError if response.status_code in (502, 503, 504) else RefusedError)(
            _error_text(response)
        )

    @property
    def _name(self) -> str:
        return f"{self._http.base_url.scheme}://{self._http.base_url.netloc.decode()}"


def _path(job: str) -> str:
    return f"/v1/jobs/{quote(job, safe='')}"


def _error_text(response: httpx.Response) -> str:
    try:
        errors = [Error(**error) for error in response.json()["errors"]]
    except (ValueError, LookupError, TypeError):  # a proxy's page, or another kind of server
        return f"the server answered {response.status_code} {response.reason_phrase}"
    more = f"; and {len(errors) - 10} more" if len(errors) > 10 else ""
    return "; ".join(f"{error.where}: {error.message}" for error in errors[:10]) + more
