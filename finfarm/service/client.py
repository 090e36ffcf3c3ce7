"""The service from Python."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote
from uuid import uuid4

import httpx

from finfarm.db.farm import OPEN
from finfarm.formats import Reading, Request, command, read_inputs
from finfarm.formats.output import atomic
from finfarm.jobs.batch import aim
from finfarm.jobs.results import Error, Report, Result
from finfarm.problems import RefusedError, Target
from finfarm.service.models import Job, JobList, JobSummary, Pruned, Worker, WorkerList

DEFAULT_URL = "http://127.0.0.1:8000"
PAGE = 1000

T = TypeVar("T")


class _AwayError(Exception):
    """The server, or its database, did not answer."""


class Client:
    """By default the URL is FINFARM_SERVER and the token FINFARM_TOKEN. Any refusal is a RefusedError.

    Once the server has answered, a call waits `patience` seconds for it to come back from a restart.
    """

    def __init__(self, url: str | None = None, token: str | None = None, *, patience: float = 120) -> None:
        url = url or os.environ.get("FINFARM_SERVER") or DEFAULT_URL
        token = (token or os.environ.get("FINFARM_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):  # httpx would quote it in its complaint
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
        body: str | bytes | dict[str, Any] | list[dict[str, Any]],
        *,
        arch: str | None = None,
        num_cu: int | None = None,
        budget: float | None = None,
        priority: int = 0,
        solvers: Sequence[str] = (),
        baseline: bool = False,
        idempotency_key: str | None = None,
    ) -> Job:
        """Start a job from driver text, or from Fin jobs as JSON text, a dict or a list."""
        query: dict[str, Any] = {"arch": arch, "num_cu": num_cu, "budget": budget, "priority": priority}
        query |= {"solver": solvers if isinstance(solvers, str) else [*solvers], "baseline": baseline}
        content = body if isinstance(body, str | bytes) else json.dumps(body)
        headers = {"Idempotency-Key": idempotency_key or uuid4().hex}  # makes our own retries safe
        return Job(**self._call("POST", "/v1/jobs", query, content=content, headers=headers))

    def job(self, id: str) -> Job:
        """A job with its results so far."""
        pages = [Job(**self._call("GET", _path(id), {"limit": PAGE}))]
        for offset in range(PAGE, pages[0].progress.total, PAGE):
            pages.append(Job(**self._call("GET", _path(id), {"offset": offset, "limit": PAGE})))
        results, errors = chain(*(page.results for page in pages)), chain(*(page.errors for page in pages))
        return pages[0].model_copy(update={"results": [*results], "errors": [*errors]})

    def jobs(self, state: str | None = None, limit: int = 100) -> list[JobSummary]:
        """The newest first."""
        return JobList(**self._call("GET", "/v1/jobs", {"state": state, "limit": limit})).jobs

    def cancel(self, id: str) -> JobSummary:
        return JobSummary(**self._call("DELETE", _path(id)))

    def events(self, id: str) -> Iterator[JobSummary]:
        """A job's summary now and at each change, until it has ended."""
        request = self._http.build_request("GET", f"{_path(id)}/events")
        while True:
            response = self._patiently(partial(self._send, request, stream=True))
            try:
                with suppress(httpx.TransportError):  # then it connects again
                    for line in response.iter_lines():
                        if line.startswith("data:"):
                            yield (summary := JobSummary.model_validate_json(line.removeprefix("data:")))
                            if summary.state not in OPEN:
                                return
            finally:
                response.close()
            time.sleep(0.2)

    def wait(self, id: str, watch: Callable[[JobSummary], None] = lambda _: None) -> Job:
        """The job once it has ended. `watch` is told each change."""
        for summary in self.events(id):
            watch(summary)
        return self.job(id)

    def fin(self, id: str) -> list[dict[str, Any]]:
        """A finished Fin job's output."""
        return list(self._call("GET", f"{_path(id)}/fin"))

    def find(
        self,
        problem: str,
        *,
        arch: str | None = None,
        num_cu: int | None = None,
        max_workspace: int | None = None,
        deterministic: bool = False,
    ) -> Report[Result]:
        """The best known kernel for each direction of a driver command, or for a key."""
        limits = {"max_workspace": max_workspace, "deterministic": deterministic}
        query = {"problem": problem, "arch": arch, "num_cu": num_cu, **limits}
        return Report[Result](**self._call("GET", "/v1/find", query))

    def tune(
        self,
        *inputs: str | os.PathLike[str],
        arch: str | None = None,
        num_cu: int | None = None,
        budget: float | None = None,
        priority: int = 0,
        solvers: Sequence[str] = (),
        baseline: bool = False,
    ) -> Report[Result]:
        """As `finfarm.tune`, on the farm. Files are read here, and only their problems are sent."""
        tuning = RemoteTuning(self, read_inputs([os.fspath(name) for name in inputs]))
        tuning.run(arch, num_cu, budget=budget, priority=priority, solvers=solvers, baseline=baseline)
        return tuning.report

    def bundle(
        self,
        out: str | os.PathLike[str],
        *,
        arch: str | None = None,
        num_cu: int | None = None,
        model: str | None = None,
    ) -> None:
        """Download one device's winners as a bundle."""
        query = {"format": "bundle", "arch": arch, "num_cu": num_cu, "model": model}
        given = {name: value for name, value in query.items() if value is not None}
        response = self._patiently(
            partial(self._send, self._http.build_request("GET", "/v1/export", params=given))
        )
        with atomic(Path(out)) as file:
            file.buffer.write(response.content)

    def workers(self) -> list[Worker]:
        return WorkerList(**self._call("GET", "/v1/workers")).workers

    def prune(self, older_than_days: float) -> Pruned:
        """Delete ended jobs, workers that are away, and code objects that no result uses."""
        return Pruned(**self._call("POST", "/v1/prune", {"older_than_days": older_than_days}))

    def _call(self, method: str, path: str, query: dict[str, Any] | None = None, **options: Any) -> Any:
        given = {name: value for name, value in (query or {}).items() if value is not None}
        request = self._http.build_request(method, path, params=given, **options)
        try:
            return self._patiently(partial(self._send, request)).json()
        except json.JSONDecodeError:
            raise RefusedError(f"{self._name} is not a finfarm server") from None

    def _send(self, request: httpx.Request, stream: bool = False) -> httpx.Response:
        try:
            response = self._http.send(request, stream=stream)
            self._answered = True
            if response.is_success:
                return response
            response.read()
        except httpx.TransportError as error:
            raise _AwayError(str(error) or type(error).__name__) from None
        raise (_AwayError if response.status_code in (502, 503, 504) else RefusedError)(_complaint(response))

    def _patiently(self, action: Callable[[], T]) -> T:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return action()
            except _AwayError as error:
                if not self._answered or time.monotonic() > deadline:
                    raise RefusedError(f"cannot reach the server at {self._name}: {error}") from None
            time.sleep(0.5)

    @property
    def _name(self) -> str:
        return f"{self._http.base_url.scheme}://{self._http.base_url.netloc.decode()}"


class RemoteTuning:
    """Problems that were read here, tuned as one job for each target that they name."""

    def __init__(self, client: Client, reading: Reading) -> None:
        self.report = Report[Result](errors=Error.of(reading.errors))
        self._client = client
        self._requests = reading.requests

    def run(
        self,
        arch: str | None,
        num_cu: int | None,
        watch: Callable[[JobSummary], None] = lambda _: None,
        **options: Any,
    ) -> None:
        """Fill `report`. If it is interrupted, the jobs are cancelled, and it has what was done by then."""
        aim([request for request in self._requests if request.target], arch, num_cu)
        groups: dict[tuple[str | None, int | None], list[Request]] = defaultdict(list)
        for request in self._requests:
            groups[_own_target(request) or (arch, num_cu)].append(request)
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
                self._collect(self._client.wait(id, watch), started.pop(id))
        except KeyboardInterrupt:
            for id, requests in started.items():
                self._client.cancel(id)
                self._collect(self._client.job(id), requests)
            raise

    def _collect(self, job: Job, requests: list[Request]) -> None:
        """Put back what the canonical commands left out: each problem's count, notes and place."""
        by_command = {result.command: result for result in job.results}
        for request in requests:
            if result := by_command.get(command(request.problem)):
                own = {"count": request.count, "notes": [*request.notes, *result.notes]}
                self.report.results.append(result.model_copy(update=own))
        places = {f"body:{line}": request.where for line, request in enumerate(requests, 1)}
        self.report.errors += [
            Error(where=places.get(e.where, e.where), message=e.message) for e in job.errors
        ]
        if job.progress.cancelled:
            message = f"cancelled with {job.progress.cancelled} of {job.progress.total} problems to go"
            self.report.errors.append(Error(where=f"job {job.id}", message=message))


def _own_target(request: Request) -> tuple[str, int | None] | None:
    """A Fin job's arch, and its compute units if it gives them."""
    target: Target | None = request.target
    if target is None:
        return None
    return target.arch, target.num_cu if request.job and "num_cu" in request.job.raw else None


def _path(job: str) -> str:
    return f"/v1/jobs/{quote(job, safe='')}"


def _complaint(response: httpx.Response) -> str:
    try:
        errors = [Error(**error) for error in response.json()["errors"]]
    except (ValueError, LookupError, TypeError):  # a proxy's page, or another kind of server
        return f"the server answered {response.status_code} {response.reason_phrase}"
    more = f"; and {len(errors) - 10} more" if len(errors) > 10 else ""
    return "; ".join(f"{error.where}: {error.message}" for error in errors[:10]) + more
