"""What the routes share."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, Request
from sqlalchemy.exc import DBAPIError

from finfarm.db import Store
from finfarm.db.farm import Jobs, Tasks, Workers
from finfarm.service.api.answers import Answers
from finfarm.service.engine import Engine
from finfarm.service.logs import log
from finfarm.service.settings import Settings


class Farm:
    """The farm as the server sees it."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store, self.settings = store, settings
        self.jobs, self.tasks, self.workers = Jobs(store.engine), Tasks(store.engine), Workers(store.engine)
        self.engine = Engine(store)
        self.answers = Answers(store)
        self.new_tasks = threading.Event()

    @contextmanager
    def dispatching(self) -> Iterator[None]:
        """Hand new tasks to the engine in the background: at once if they came here, else within a second."""
        done = threading.Event()

        def dispatch() -> None:
            while not done.is_set():
                self.new_tasks.clear()
                try:
                    while self.engine.dispatch() and not done.is_set():
                        time.sleep(0.05)  # lets other writers at an SQLite file
                except DBAPIError as error:
                    log.warning("cannot dispatch tasks", extra={"error": error.orig})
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
            thread.join()


async def _farm(request: Request) -> Farm:
    farm: Farm = request.app.state.farm
    return farm


TheFarm = Annotated[Farm, Depends(_farm)]
"""As the type of a route's parameter, this gives it the farm."""
