"""Runs the requests that need much CPU or memory in child processes.

In a thread they would compete with the event loop for the GIL, and delay every other request.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from functools import cache, partial
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL

from finfarm.backends.child import Child
from finfarm.core import RefusedError
from finfarm.db import Store
from finfarm.service.api.errors import database_unreachable

P = ParamSpec("P")
R = TypeVar("R")

NICENESS = 5


class Pool(Enum):
    """A request waits only for others in its own pool."""

    PREDICT = auto()
    READ = auto()
    SUBMIT = auto()
    IMPORT = auto()
    EXPORT = auto()


_SIZES = {Pool.PREDICT: 2, Pool.READ: 2, Pool.SUBMIT: 2, Pool.IMPORT: 1, Pool.EXPORT: 1}


class Subprocesses:
    """The pools share their processes, and one is started only when all the others are busy."""

    def __init__(self, url: URL) -> None:
        self._url = url
        self._threads = {pool: ThreadPoolExecutor(size, pool.name) for pool, size in _SIZES.items()}
        self._children = [Child(NICENESS) for _ in range(sum(_SIZES.values()))]
        self._idle = list(self._children)  # a stack, with the last one used on top

    async def run(
        self, pool: Pool, function: Callable[Concatenate[Store, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call a module-level function with the child's own Store as its first argument."""
        call = partial(_with_store, self._url, function, *args, **kwargs)
        return await asyncio.wrap_future(self._threads[pool].submit(self._call, call))

    def close(self) -> None:
        for child in self._children:
            child.interrupt()
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.close()

    def _call(self, function: Callable[[], R]) -> R:
        child = self._idle.pop()
        try:
            return child.call(function)
        finally:
            self._idle.append(child)


def _with_store(
    url: URL, function: Callable[Concatenate[Store, P], R], /, *args: P.args, **kwargs: P.kwargs
) -> R:
    return function(_store(url), *args, **kwargs)


@cache
def _store(url: URL) -> Store:
    try:
        return Store(url)
    except RefusedError:  # the server has opened it before, so the URL is right
        raise database_unreachable() from None
