"""Registers a worker and sends its heartbeats."""

import os
import socket
import time

from finfarm import __version__
from finfarm.core import RefusedError
from finfarm.db.farm import Status, WorkerInfo, WorkerReport, Workers
from finfarm.db.farm.health import DATABASE_ERRORS, cause_of
from finfarm.jobs.results import Device
from finfarm.service.logs import log
from finfarm.service.work import queue_for


class WorkerRefusedError(RefusedError):
    """The farm refuses this worker, and a restart cannot help."""


class Heartbeat:
    """After `timeout` seconds with no `beat`, other workers treat this one as dead."""

    def __init__(self, workers: Workers, name: str, device: Device | None, timeout: float) -> None:
        self._workers, self._timeout = workers, timeout
        card = device.model_dump() if device else None
        self._info = WorkerInfo(name, socket.gethostname(), os.getpid(), __version__, queue_for(device), card)
        self._connected_since = self._last_beat = time.monotonic()

    @property
    def long_connected(self) -> bool:
        """Whether the database has answered for a full timeout, so that every live worker has reported."""
        return not self._overdue() and time.monotonic() > self._connected_since + self._timeout

    def join(self) -> None:
        refusal = self._refusal()
        report = WorkerReport(Status.REFUSED, refusal) if refusal else WorkerReport()
        self._workers.join(self._info, report, self._timeout)
        if refusal:
            raise WorkerRefusedError(refusal)

    def beat(self, report: WorkerReport) -> str | None:
        """Send a heartbeat. Returns the reason if the farm now refuses this worker."""
        try:
            registered = self._workers.beat(self._info, report, self._timeout)
            if self._overdue():
                self._connected_since = time.monotonic()
            self._last_beat = time.monotonic()
            if registered:
                return self._refusal()
        except DATABASE_ERRORS as error:
            log.warning("no heartbeat: the database cannot be reached", extra={"error": cause_of(error)})
            return None
        return f"{self._info.id} was pruned, or another process joined under that id: see --name"

    def _overdue(self) -> bool:
        """A frozen database raises no error, so an outage is known by the time since the last heartbeat."""
        return time.monotonic() > self._last_beat + self._timeout / 2

    def _refusal(self) -> str | None:
        required = self._workers.required_version()
        if required in (None, __version__):
            return None
        return (
            f"this worker is finfarm {__version__}, but the farm's server is {required}: install that version"
        )
