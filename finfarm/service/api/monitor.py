"""Detects a database that has stopped answering, and then refuses the requests that need it.

A frozen database raises no error, and a fixed deadline on requests would also end a long import. So the database
is pinged several times a second, and requests wait for as long as the pings are answered.
"""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import URL, Engine
from sqlalchemy.exc import SQLAlchemyError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finfarm.db.connection import connect_reader
from finfarm.db.farm.health import check_space, is_disk_full, ping
from finfarm.service.api.errors import ApiError, database_unreachable
from finfarm.service.api.handlers import reply_to
from finfarm.service.logs import log

PING_INTERVAL = 0.25  # seconds, as are the next two
PING_TIMEOUT = 4.0
HEALTH_TIMEOUT = 0.8


class DatabaseMonitor:
    """It has its own connections and threads, so it never waits behind requests."""

    def __init__(self, url: URL) -> None:
        self.reachable = True
        self.refusals = set[asyncio.Future[None]]()  # one for each request that has not begun its reply
        self._engine = connect_reader(url)
        self._threads = ThreadPoolExecutor(8, "monitor")

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PING_INTERVAL)
            try:
                await self._call(ping, PING_TIMEOUT)
            except (TimeoutError, SQLAlchemyError) as error:
                if self.reachable:
                    cause = getattr(error, "orig", f"no answer within {PING_TIMEOUT:g} s")
                    log.warning("the database cannot be reached", extra={"error": cause})
                self.reachable = False
                while self.refusals:
                    self.refusals.pop().set_result(None)
            else:
                self.reachable = True

    async def check_health(self) -> None:
        """Raises a 503 unless the database answers at once and its disk has room."""
        try:
            await self._call(_ping_and_write, HEALTH_TIMEOUT)
        except TimeoutError:
            message = f"the database did not answer within {HEALTH_TIMEOUT:g} s"
            raise ApiError(503, "database", message) from None
        except (SQLAlchemyError, OSError) as error:
            if is_disk_full(error):
                raise ApiError(503, "database", "the database's disk is full") from None
            if isinstance(error, OSError):
                raise ApiError(503, "database", f"its folder cannot be written: {error.strerror}") from None
            raise database_unreachable() from None
        self.reachable = True

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._engine.dispose()

    async def _call(self, check: Callable[[Engine], None], seconds: float) -> None:
        # Python 3.11's wait_for loses a cancellation that comes with the result, so `run` would never end.
        async with asyncio.timeout(seconds):
            await asyncio.wrap_future(self._threads.submit(check, self._engine))


class RequireDatabase:
    """Middleware that answers 503 while the database is unreachable, to the requests that were waiting too."""

    def __init__(self, app: ASGIApp, monitor: DatabaseMonitor, exempt: Collection[str]) -> None:
        self._app, self._monitor, self._exempt = app, monitor, frozenset(exempt)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self._exempt:
            return await self._app(scope, receive, send)
        if not (self._monitor.reachable and await self._served(scope, receive, send)):
            await reply_to(database_unreachable())(scope, receive, send)
        return None

    async def _served(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """False if the monitor refused the request before its reply began.

        The request has a task of its own, since a cancelled task still waits for the thread that runs its route.
        """
        refused = asyncio.Future[None]()
        self._monitor.refusals.add(refused)

        async def reply(message: Message) -> None:
            self._monitor.refusals.discard(refused)
            if not refused.done():
                await send(message)

        request = asyncio.ensure_future(self._app(scope, receive, reply))
        try:
            await asyncio.wait([request, refused], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._monitor.refusals.discard(refused)
            request.cancel()
        if refused.done():
            return False
        await request  # raises what the route raised
        return True


def _ping_and_write(engine: Engine) -> None:
    ping(engine)
    check_space(engine)
