"""`find`, with a cache of measured answers.

A cached answer is used only after a query has shown that its problem's rows are unchanged, and concurrent requests
share that query. A row also goes stale when its kernel changes, but that takes a restart.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from sqlalchemy.exc import DBAPIError

from finfarm.core import Target
from finfarm.core.registry import operation_of
from finfarm.db import Store
from finfarm.db.stamps import Stamp, prefer_indexes, read_stamps
from finfarm.formats import Reading, Request, parse_problem
from finfarm.jobs.batch import each
from finfarm.jobs.find.lookup import Limits, find, find_measured
from finfarm.jobs.results import E, Report, Result, Survey
from finfarm.jobs.solvers import applicability
from finfarm.service.api.batching import BatchedQuery
from finfarm.service.api.device_kinds import DeviceKinds
from finfarm.service.api.errors import as_field_error
from finfarm.service.api.subprocesses import Pool, Subprocesses
from finfarm.solvers import registry

CACHE_SIZE = 30_000  # entries, of a few KB each

T = TypeVar("T")


@dataclass(slots=True)
class _Entry:
    keys: tuple[tuple[str, str], ...]  # the arch with each spelling of each direction's key
    stamps: tuple[Stamp, ...] | None = None
    body: bytes | None = None  # None if there is no measured answer


class Answers:
    """A cached answer waits for neither a first answer, which has its own thread, nor a prediction."""

    def __init__(self, store: Store, subprocesses: Subprocesses) -> None:
        self._store = store = Store(store.url, reader=True)
        prefer_indexes(store.engine)
        self._subprocesses = subprocesses
        self._checking = checking = ThreadPoolExecutor(1, "check")
        self._filling = ThreadPoolExecutor(1, "fill")
        self._stamps = BatchedQuery(lambda keys: _reconnecting(read_stamps, store.engine, keys), checking)
        self._kinds = BatchedQuery(lambda _: _reconnecting(DeviceKinds.of, store), checking)
        self._entry = lru_cache(CACHE_SIZE)(_new_entry)

    async def find(self, problem: str, arch: str | None, num_cu: int | None, limits: Limits) -> bytes:
        """A Report as JSON. A prediction is not cached, since it depends on other problems' rows too."""
        kinds = DeviceKinds([]) if arch and num_cu else await self._kinds()
        target = kinds.target(arch, num_cu)
        entry = self._entry(problem, target, limits)
        found = await self._stamps(entry.keys)  # read before the rows, in case they change meanwhile
        if (stamps := tuple(found[key] for key in entry.keys)) != entry.stamps:
            body = self._filling.submit(_find_measured, self._store, problem, target, limits)
            entry.body, entry.stamps = await asyncio.wrap_future(body), stamps
        return entry.body or await self._subprocesses.run(Pool.PREDICT, _find, problem, target, limits)

    async def warm_up(self) -> None:
        """Start a subprocess, so that the first prediction does not wait for one."""
        await self._subprocesses.run(Pool.PREDICT, _load_solvers)

    def close(self) -> None:
        for threads in (self._checking, self._filling):
            threads.shutdown(wait=False, cancel_futures=True)
        self._store.close()


def survey(store: Store, problem: str, arch: str | None, num_cu: int | None) -> bytes:
    """Which solvers apply, as a Report in JSON."""
    requests = _requests(problem, DeviceKinds.of(store).target(arch, num_cu))
    return _json(each(Reading(requests), applicability, Report[Survey]()))


def _reconnecting(query: Callable[..., T], *args: Any) -> T:
    """The first query after the database has restarted finds its connection closed."""
    try:
        return query(*args)
    except DBAPIError as error:
        if not error.connection_invalidated:
            raise
    return query(*args)


def _new_entry(problem: str, target: Target, _limits: Limits) -> _Entry:
    """The arguments are the cache's key."""
    problems = [request.problem for request in _requests(problem, target)]
    keys = {key for one in problems for key in (one.key, *operation_of(one).key_spellings(one))}
    return _Entry(tuple((target.arch, key) for key in keys))


def _find_measured(store: Store, problem: str, target: Target, limits: Limits) -> bytes | None:
    requests = _requests(problem, target)
    results = [result for request in requests if (result := find_measured(store, request, limits))]
    return _json(Report[Result](results=results)) if len(results) == len(requests) else None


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
