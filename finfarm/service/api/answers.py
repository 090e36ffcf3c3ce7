"""`find` at the rate that many applications ask for it.

A measured answer is kept, and given again for as long as one indexed read shows that the rows behind it are
the same. It is never out of date, even for a moment, since no row can go stale while this process runs.
"""

import asyncio
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from sqlalchemy.exc import DBAPIError

from finfarm.core import RefusedError, Target
from finfarm.db import Store
from finfarm.db.farm import Workers
from finfarm.formats import Reading, Request, parse_problem
from finfarm.jobs.batch import each
from finfarm.jobs.find.lookup import Limits, find, recall
from finfarm.jobs.results import Report, Result
from finfarm.service.api.device_kinds import DeviceKinds
from finfarm.service.api.errors import as_field_error

KEPT = 30_000  # answers, of about 2 KB each


@dataclass(frozen=True)
class _Answer:
    stamps: dict[str, tuple[object, ...]]  # by each problem's key
    body: bytes


class Answers:
    """For the event loop, where a measured answer costs less than handing it to another thread would.

    Predictions take longer, so they get a thread: only one, as more would crowd the loop out of the GIL.
    """

    def __init__(self, store: Store) -> None:
        self._store = Store(store.url, reader=True)
        self._kept = OrderedDict[tuple[str, Target, Limits], _Answer]()
        self._predictor = ThreadPoolExecutor(1, "predict")

    async def find(self, problem: str, arch: str | None, num_cu: int | None, limits: Limits) -> bytes:
        """A Report as JSON."""
        try:
            return await self._find(problem, self._target(arch, num_cu), limits)
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
            return await self._find(problem, self._target(arch, num_cu), limits)  # the database has restarted

    def close(self) -> None:
        self._predictor.shutdown(cancel_futures=True)
        self._store.close()

    async def _find(self, problem: str, target: Target, limits: Limits) -> bytes:
        question = (problem, target, limits)
        answer = self._kept.pop(question, None)
        if answer is None or any(self._store.stamp(key) != stamp for key, stamp in answer.stamps.items()):
            with as_field_error("problem"):
                requests = [replace(request, target=target) for request in parse_problem(problem)]
            keys = [request.problem.key for request in requests]
            stamps = {key: self._store.stamp(key) for key in keys}  # first, in case a row changes meanwhile
            results = [result for one in requests if (result := recall(self._store, one, limits))]
            if len(results) < len(requests):  # not kept: a prediction depends on other problems' rows too
                return await asyncio.wrap_future(self._predictor.submit(self._predict, requests, limits))
            answer = _Answer(stamps, Report[Result](results=results).model_dump_json().encode())
        self._kept[question] = answer
        if len(self._kept) > KEPT:
            self._kept.popitem(last=False)
        return answer.body

    def _predict(self, requests: list[Request], limits: Limits) -> bytes:
        report = each(Reading(requests), lambda one: find(self._store, one, limits), Report[Result]())
        return report.model_dump_json().encode()

    def _target(self, arch: str | None, num_cu: int | None) -> Target:
        """What is left out is taken from the workers, as it is for a job, so that a job's results are found."""
        with as_field_error("arch"):
            named = None if arch is None else Target.parse(arch, num_cu)
            if named and num_cu:
                return named
            kinds = DeviceKinds.of(Workers(self._store.engine)).matching(
                named.arch if named else None, num_cu
            )
            if len(kinds) == 1:
                return Target.parse(arch or kinds[0].arch, kinds[0].num_cu)
            if named is None:
                raise RefusedError(
                    "name the arch: it may be left out only where the workers have one kind of device"
                )
            return named
