"""What the routes share."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Annotated

from fastapi import Depends, Request

from finfarm.db import Store
from finfarm.db.farm import Jobs, Workers
from finfarm.db.farm.health import DATABASE_ERRORS, cause_of
from finfarm.service.api.answers import Answers
from finfarm.service.api.monitor import DatabaseMonitor
from finfarm.service.api.subprocesses import Subprocesses
from finfarm.service.engine import Engine
from finfarm.service.logs import log
from finfarm.service.settings import Settings


class Farm:
    """The farm as the server sees it."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store, self.settings = store, settings
        self.jobs, self.workers = Jobs(store.engine), Workers(store.engine)
        self.engine = Engine(store)
        self.monitor = DatabaseMonitor(store.url)
        self.subprocesses = Subprocesses(store.url)
        self.answers = Answers(store, self.subprocesses)
        self.new_tasks = threading.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the background work, and close everything at the end."""
        with self._dispatching(), closing(self.monitor), closing(self.subprocesses), closing(self.answers):
            tasks = [asyncio.create_task(work) for work in (self.monitor.run(), self.answers.warm_up())]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    @contextmanager
    def _dispatching(self) -> Iterator[None]:
        """Hand new tasks to the engine in the background: at once if they came here, else within a second."""
        done = threading.Event()

        def dispatch() -> None:
            while not done.is_set():
                self.new_tasks.clear()
                try:
                    while self.engine.dispatch() and not done.is_set():
                        time.sleep(0.05)  # so that others can write to an SQLite file
                except DATABASE_ERRORS as error:
                    log.warning("cannot dispatch tasks", extra={"error": cause_of(error)})
                except Exception:
                    log.exception("cannot dispatch tasks")
                self.new_tasks.wait(1)

        thread = threading.Thread(target=dispatch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            self.new_tasks.set()
            thread.join(5)  # it may be waiting for a database that does not answer


async def _farm(request: Request) -> Farm:
    farm: Farm = request.app.state.farm
    return farm


TheFarm = Annotated[Farm, Depends(_farm)]
"""As the type of a route's parameter, this gives it the farm."""
