"""`find`, with a cache of measured answers.

A cached answer is used only after one indexed read has shown that its problem's rows are unchanged. So it is never
out of date: a row goes stale only when the code changes, and that takes a restart.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from sqlalchemy.exc import DBAPIError

from finfarm.core import Target
from finfarm.db import Store
from finfarm.db.stamps import StampQuery, prefer_indexes
from finfarm.formats import Reading, Request, parse_problem
from finfarm.jobs.batch import each
from finfarm.jobs.find.lookup import Limits, find, recall
from finfarm.jobs.results import E, Report, Result, Survey
from finfarm.jobs.solvers import applicability
from finfarm.service.api.device_kinds import lookup_target
from finfarm.service.api.errors import as_field_error
from finfarm.service.api.subprocesses import Pool, Subprocesses
from finfarm.solvers import registry

CACHE_SIZE = 30_000  # entries, of about 4 KB each


@dataclass
class _Entry:
    """`answer` pairs the stamp of the problems' rows with the JSON, which is None if there is no measured one."""

    target: Target
    requests: list[Request]
    stamp: StampQuery
    answer: tuple[object, bytes | None] = (None, None)


class Answers:
    """A cached answer waits for neither a first answer, which has its own thread, nor a prediction."""

    def __init__(self, store: Store, subprocesses: Subprocesses) -> None:
        self._store = Store(store.url, reader=True)
        prefer_indexes(self._store.engine)
        self._subprocesses = subprocesses
        self._checking, self._recalling = ThreadPoolExecutor(4, "check"), ThreadPoolExecutor(1, "recall")
        self._entry = lru_cache(CACHE_SIZE)(_new_entry)

    async def find(self, problem: str, arch: str | None, num_cu: int | None, limits: Limits) -> bytes:
        """A Report as JSON. A prediction is not cached, since it depends on other problems' rows too."""
        loop = asyncio.get_running_loop()
        check = partial(loop.run_in_executor, self._checking, self._check, problem, arch, num_cu, limits)
        try:
            entry, stamp = await check()
        except DBAPIError as error:
            if not error.connection_invalidated:  # if it is, the database has restarted
                raise
            entry, stamp = await check()
        cached_stamp, body = entry.answer
        if stamp != cached_stamp:  # read before the rows, in case they change meanwhile
            body = await loop.run_in_executor(self._recalling, self._recall, entry.requests, limits)
            entry.answer = stamp, body
        return body or await self._subprocesses.run(Pool.PREDICT, _find, problem, entry.target, limits)

    async def warm_up(self) -> None:
        """Start a subprocess, so that the first prediction does not wait for one."""
        await self._subprocesses.run(Pool.PREDICT, _load_solvers)

    def close(self) -> None:
        for threads in (self._checking, self._recalling):
            threads.shutdown(wait=False, cancel_futures=True)
        self._store.close()

    def _check(
        self, problem: str, arch: str | None, num_cu: int | None, limits: Limits
    ) -> tuple[_Entry, object]:
        entry = self._entry(problem, lookup_target(self._store, arch, num_cu), limits)
        return entry, entry.stamp.read(self._store.engine)

    def _recall(self, requests: list[Request], limits: Limits) -> bytes | None:
        results = [result for request in requests if (result := recall(self._store, request, limits))]
        return _json(Report[Result](results=results)) if len(results) == len(requests) else None


def survey(store: Store, problem: str, arch: str | None, num_cu: int | None) -> bytes:
    """Which solvers apply, as a Report in JSON."""
    requests = _requests(problem, lookup_target(store, arch, num_cu))
    return _json(each(Reading(requests), applicability, Report[Survey]()))


def _new_entry(problem: str, target: Target, _limits: Limits) -> _Entry:
    """The arguments are the cache's key."""
    requests = _requests(problem, target)
    return _Entry(target, requests, StampQuery.of([request.problem for request in requests], target.arch))


def _requests(problem: str, target: Target) -> list[Request]:
    with as_field_error("problem"):
        return [replace(request, target=target) for request in parse_problem(problem)]


def _find(store: Store, problem: str, target: Target, limits: Limits) -> bytes:
    reading = Reading(_requests(problem, target))
    return _json(each(reading, lambda one: find(store, one, limits), Report[Result]()))


def _json(report: Report[E]) -> bytes:
    return report.model_dump_json().encode()


def _load_solvers(_: Store) -> None:
    registry()
