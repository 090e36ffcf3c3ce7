"""A worker's place on the farm's roll."""

import os
import socket
import time

from sqlalchemy.exc import DBAPIError

from finfarm import __version__
from finfarm.core import RefusedError
from finfarm.db.farm import Member, Pulse, Status, Workers
from finfarm.jobs.results import Device
from finfarm.service.logs import log
from finfarm.service.work import queue_for


class DismissedError(RefusedError):
    """The farm will not have this worker, and starting it again cannot help."""


class Heartbeat:
    """After `timeout` seconds with no `beat`, the others take this worker for dead."""

    def __init__(self, workers: Workers, name: str, device: Device | None, timeout: float) -> None:
        self._workers, self._timeout = workers, timeout
        card = device.model_dump() if device else None
        self._member = Member(name, socket.gethostname(), os.getpid(), __version__, queue_for(device), card)
        self._unbroken_since = time.monotonic()

    @property
    def steady(self) -> bool:
        """Whether the database has been there for so long that every live worker must have reported."""
        return time.monotonic() > self._unbroken_since + self._timeout

    def join(self) -> None:
        objection = self._objection()
        pulse = Pulse(Status.REFUSED, objection) if objection else Pulse()
        self._workers.join(self._member, pulse, self._timeout)
        if objection:
            raise DismissedError(objection)

    def beat(self, pulse: Pulse) -> str | None:
        """Report. Gives the reason if the farm will no longer have this worker."""
        try:
            if self._workers.beat(self._member, pulse, self._timeout):
                return self._objection()
        except DBAPIError as error:
            log.warning("no heartbeat: the database is away", extra={"error": error.orig})
            self._unbroken_since = time.monotonic()
            return None
        return f"{self._member.id} was pruned, or another process joined under that id: see --name"

    def _objection(self) -> str | None:
        required = self._workers.required_version()
        if required in (None, __version__):
            return None
        return (
            f"this worker is finfarm {__version__}, but the farm's server is {required}: install that version"
        )
