"""`find`, with a cache of measured answers.

A cached answer is used only after a query has shown that its problem's rows are unchanged, and concurrent requests
share that query. A row also goes stale when its kernel changes, but that takes a restart.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sqlalchemy.exc import DBAPIError

from finfarm.core import Target
from finfarm.core.registry import operation_of
from finfarm.db import Store
from finfarm.db.stamps import Stamp, StampKey, prefer_indexes, read_stamps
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


class _Answer(NamedTuple):
    stamps: dict[StampKey, Stamp]  # for each spelling of each direction's key
    body: bytes | None  # None if there is no measured answer


class Answers:
    """A cached answer waits for neither a first answer, which has its own thread, nor a prediction."""

    def __init__(self, store: Store, subprocesses: Subprocesses) -> None:
        self._store = store = Store(store.url, reader=True)
        prefer_indexes(store.engine)
        self._subprocesses = subprocesses
        self._checking = checking = ThreadPoolExecutor(1, "check")
        self._filling = ThreadPoolExecutor(1, "fill")
        self._stamps = BatchedQuery[StampKey, dict[StampKey, Stamp]](
            lambda keys: _reconnecting(read_stamps, store.engine, keys), checking
        )
        self._kinds = BatchedQuery[None, DeviceKinds](
            lambda _: _reconnecting(DeviceKinds.of, store), checking
        )
        self._cache = OrderedDict[tuple[str, Target, Limits], _Answer]()  # the least recently used first

    async def find(self, problem: str, arch: str | None, num_cu: int | None, limits: Limits) -> bytes:
        """A Report as JSON. A prediction is not cached, since it depends on other problems' rows too."""
        kinds = DeviceKinds([]) if arch and num_cu else await self._kinds()
        query = problem, kinds.target(arch, num_cu), limits
        answer = self._cache.get(query)
        if answer is None or not answer.stamps.items() <= (await self._stamps(answer.stamps)).items():
            read = partial(_read_answer, self._store, *query)
            answer = await asyncio.wrap_future(self._filling.submit(_reconnecting, read))
        self._cache[query] = answer
        self._cache.move_to_end(query)
        if len(self._cache) > CACHE_SIZE:
            self._cache.popitem(last=False)
        return answer.body or await self._subprocesses.run(Pool.PREDICT, _find, *query)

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


def _read_answer(store: Store, problem: str, target: Target, limits: Limits) -> _Answer:
    """The stamps are read first, so that a change in between makes the answer look out of date."""
    requests = _requests(problem, target)
    problems = [request.problem for request in requests]
    keys = {key for one in problems for key in (one.key, *operation_of(one).key_spellings(one))}
    stamps = read_stamps(store.engine, [(target.arch, key) for key in keys])
    results = [result for request in requests if (result := find_measured(store, request, limits))]
    return _Answer(stamps, _json(Report[Result](results=results)) if len(results) == len(requests) else None)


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
