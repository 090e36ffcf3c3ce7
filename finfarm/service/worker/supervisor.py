"""A host's workers: a process each, restarted if it dies, and ended when this process ends."""

import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

from finfarm.backends import device_names
from finfarm.backends.child import Child, ChildDiedError, DeadlineError, within
from finfarm.core import RefusedError
from finfarm.db import Store
from finfarm.db.connection import locate
from finfarm.db.farm import Status, Workers
from finfarm.service.logs import log, start_logging
from finfarm.service.settings import Settings
from finfarm.service.worker.process import DRAINED, REFUSED, main

RESTART_SECONDS = 1.0
DRIVER_SECONDS = 60.0

_SPAWN = multiprocessing.get_context("spawn")


def worker_devices(role: str, devices: Sequence[str] = ()) -> list[str | None]:
    """One entry for each worker of a role: None for the compile worker, and the names of devices."""
    if role == "compile" and devices:
        raise RefusedError("a compile worker uses no device")
    evaluators = [] if role == "compile" else list(dict.fromkeys(devices)) or _local_devices()
    return [*evaluators] if role == "evaluate" else [None, *evaluators]


def _local_devices() -> list[str]:
    """Counting GPUs starts their driver, which may hang. So a child process does it, under a deadline."""
    with closing(Child()) as child:
        try:
            return child.call(within, DRIVER_SECONDS, device_names)
        except DeadlineError:
            raise RefusedError(
                f"cannot list the GPUs: no answer from the driver in {DRIVER_SECONDS:g} s"
            ) from None
        except ChildDiedError as error:
            raise RefusedError(f"cannot list the GPUs: {error}") from None


def work(database: str | None, name: str | None, devices: Sequence[str | None]) -> bool:
    """`finfarm worker`: run this host's workers until they have drained. False if the farm refused one."""
    settings = Settings.read()
    start_logging(settings, locate(database))
    with WorkerSupervisor(database, settings, name or socket.gethostname(), devices) as supervisor:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: supervisor.stop())
        supervisor.wait()
    return not supervisor.refused


def health_fault(database: str | None) -> str | None:
    """None if this host has a running worker, and none that is lost or broken."""
    with Store(database) as store:
        rows = [row for row in Workers(store.engine).all() if row.host == socket.gethostname()]
    if failed := [f"{row.id} is {row.state}" for row in rows if row.state in (Status.LOST, Status.BROKEN)]:
        return "; ".join(failed)
    return None if any(row.state == Status.RUNNING for row in rows) else "this host has no running worker"


class WorkerSupervisor:
    """On entry every worker has joined the farm, or RefusedError says why not. On exit all have drained."""

    def __init__(
        self, database: str | None, settings: Settings, host: str, devices: Sequence[str | None]
    ) -> None:
        self.refused = False
        self._arguments = (database, settings, host)
        self._devices = devices
        self._processes: dict[str | None, BaseProcess] = {}
        self._monitors: list[threading.Thread] = []
        self._stopping = threading.Event()

    def __enter__(self) -> Self:
        try:
            for answer in [self._start(device) for device in self._devices]:
                if refusal := _read(answer):
                    raise RefusedError(refusal)
        except BaseException:
            self.__exit__()
            raise
        self._monitors = [threading.Thread(target=self._monitor, args=[device]) for device in self._devices]
        for monitor in self._monitors:
            monitor.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._stopping.is_set():
            self.stop()
        self.wait()
        for process in self._processes.values():
            process.join()

    def stop(self) -> None:
        """Let the workers drain. Called again, it makes them requeue their tasks at once."""
        number = signal.SIGUSR1 if self._stopping.is_set() else signal.SIGTERM
        self._stopping.set()
        for process in list(self._processes.values()):
            if process.pid and process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def wait(self) -> None:
        """Until every worker has drained or been refused."""
        for monitor in self._monitors:
            monitor.join()

    def _start(self, device: str | None) -> Connection:
        answer, theirs = _SPAWN.Pipe(duplex=False)
        process = _SPAWN.Process(target=main, args=(*self._arguments, device, theirs))
        with theirs:
            process.start()
        self._processes[device] = process
        if self._stopping.is_set():  # `stop` came too early to see it
            process.terminate()
        return answer

    def _monitor(self, device: str | None) -> None:
        while True:
            self._processes[device].join()
            status = self._processes[device].exitcode
            self.refused |= status == REFUSED
            if status in (DRAINED, REFUSED) or self._stopping.wait(RESTART_SECONDS):
                return
            log.warning("a worker died, and starts again", extra={"device": device, "status": status})
            if refusal := _read(self._start(device)):
                log.error(refusal)


def _read(answer: Connection) -> str | None:
    """A new worker's refusal, or None once it has joined."""
    with answer:
        try:
            refusal: str | None = answer.recv()
        except EOFError:
            return "a worker died while starting"
        return refusal
