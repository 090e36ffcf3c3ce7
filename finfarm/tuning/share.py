"""How searches that run at the same time divide one machine."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic


class Share:
    """Each search gets an equal part of the compilers, and its clock runs slower by as much.

    So a budget buys the same work however many problems are being tuned.
    """

    def __init__(self) -> None:
        self.searches = 0
        self.stopped = Future[BaseException]()  # done once all searches are to end, with the first cause
        self._lock = threading.RLock()
        self._seconds, self._read_at = 0.0, monotonic()

    def seconds(self) -> float:
        with self._lock:
            now = monotonic()
            self._seconds += (now - self._read_at) / max(self.searches, 1)
            self._read_at = now
            return self._seconds

    def stop(self, cause: BaseException) -> None:
        with self._lock:
            if not self.stopped.done():
                self.stopped.set_result(cause)

    @contextmanager
    def joined(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self.seconds()
            self.searches += change
