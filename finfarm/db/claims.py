"""Who is tuning what, so that two processes asked for one problem do the work once.

The holder of a claim keeps rewriting it. A claim that is unchanged for LEASE_SECONDS, on the waiter's own
clock, is a dead or frozen process's and is taken over. No two clocks are compared, and since results are
upserts, a frozen holder that wakes does no harm.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from uuid import uuid4

from sqlalchemy import ColumnElement, Engine, select, update
from sqlalchemy.exc import DBAPIError

from finfarm.db.connection import writing
from finfarm.db.schema import tunings

LEASE_SECONDS = 5.0
POLL_SECONDS = 0.1


@contextmanager
def claim(engine: Engine, tuning_id: int, waiting: Callable[[], None]) -> Iterator[None]:
    """Hold a tuning. While another process has it, `waiting` is called again and again, and may raise."""
    holder = uuid4().hex
    mine = tunings.c.claim.startswith(holder)
    done = threading.Event()

    def replace(expected: ColumnElement[bool], value: str | None) -> bool:
        with writing(engine) as connection:
            change = update(tunings).where(tunings.c.id == tuning_id, expected).values(claim=value)
            return connection.execute(change).rowcount == 1

    def renew() -> None:
        for beat in count():
            if done.wait(LEASE_SECONDS / 5):
                return
            with suppress(DBAPIError):  # the server may be restarting; the next beat tries again
                replace(mine, f"{holder}:{beat}")

    seen, since = None, time.monotonic()
    while True:
        with engine.connect() as connection:
            current = connection.scalar(select(tunings.c.claim).where(tunings.c.id == tuning_id))
        if current != seen:
            seen, since = current, time.monotonic()
        free = current is None or time.monotonic() - since > LEASE_SECONDS
        if free and replace(tunings.c.claim == current, holder):
            break
        waiting()
        time.sleep(POLL_SECONDS)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        with suppress(DBAPIError):  # then it expires
            replace(mine, None)
