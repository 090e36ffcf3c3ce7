"""Lets concurrent requests share one database query."""

import asyncio
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")


class BatchedQuery(Generic[K, R]):
    """Runs one query at a time. The callers that arrive meanwhile share the next, so it costs less as load grows.

    A caller never joins a query that has begun, so it sees everything that was committed before its call.
    """

    def __init__(self, query: Callable[[set[K]], R], threads: Executor) -> None:
        self._query, self._threads = query, threads
        self._keys = set[K]()
        self._next: asyncio.Task[R] | None = None
        self._running = asyncio.Lock()

    async def __call__(self, keys: Iterable[K] = ()) -> R:
        """The query's result for these keys, and for the other callers' keys too."""
        self._keys.update(keys)
        self._next = self._next or asyncio.create_task(self._run())
        return await asyncio.shield(self._next)

    async def _run(self) -> R:
        async with self._running:
            keys, self._keys, self._next = self._keys, set(), None
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._query, keys)
