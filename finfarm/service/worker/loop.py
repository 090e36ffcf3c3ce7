"""A worker: one process that serves one queue, a task at a time."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol, TypeVar

from finfarm.backends.child import InterruptedCallError
from finfarm.core import RefusedError
from finfarm.db import Store
from finfarm.db.connection import configure_postgres
from finfarm.db.farm import Status, Task, TaskResult, Tasks, WorkerReport, Workers
from finfarm.db.farm.health import DATABASE_ERRORS, cause_of, is_disk_full, is_outage
from finfarm.jobs.results import Device
from finfarm.service.engine import Engine
from finfarm.service.logs import log
from finfarm.service.settings import Settings
from finfarm.service.work import holding_queue, queue_for
from finfarm.service.worker.device import BrokenDeviceError
from finfarm.service.worker.heartbeat import Heartbeat, WorkerRefusedError

MAX_ATTEMPTS = 3
WATCH_SECONDS = 0.5

T = TypeVar("T")


class Runner(Protocol):
    """Runs a worker's tasks. It calls `check` often, which raises once the task is to stop."""

    device: Device | None

    def run(self, task: Task, check: Callable[[], None]) -> TaskResult:
        """Raises BrokenDeviceError if the device is at fault, and not the task."""

    def prepare(self, task: Task, check: Callable[[], None]) -> None:
        """Compile what a task that is waiting for a device will need first."""

    def interrupt(self) -> None:
        """From another thread, stop the kernel that is running."""

    def fault(self) -> str | None:
        """Check the device. Returns what is wrong with it, or None."""

    def counters(self) -> dict[str, float]: ...


class Worker:
    def __init__(self, name: str, store: Store, runner: Runner, settings: Settings) -> None:
        self.name = name
        self.stopping = threading.Event()  # take no more tasks
        self.aborting = threading.Event()  # and requeue the one that is running
        self._runner = runner
        self._timeout, self._drain_seconds = settings.worker_timeout_seconds, settings.drain_seconds
        self._tasks, self._workers = Tasks(store.engine), Workers(store.engine)
        self._heartbeat = Heartbeat(self._workers, name, runner.device, self._timeout)
        self._refusal: str | None = None
        self._fault: str | None = None
        self._stopwatch: tuple[float, float | None] = (0, None)  # seconds on tasks, and when this one began
        # If this process freezes inside a transaction, its locks must not block the other workers.
        configure_postgres(store.engine, idle_in_transaction_session_timeout=round(1000 * self._timeout))
        self._engine = Engine(store)

    def serve(self, ready: Callable[[], None]) -> None:
        """Work until `stopping` is set, then drain. Raises WorkerRefusedError if the farm refuses it."""
        queue, done = queue_for(self._runner.device), threading.Event()
        self._heartbeat.join()
        heartbeats = _every(self._timeout / 6, self._beat, done)
        self._engine.listen(self.name, queue, self._perform, self._prepare)
        self._maintain()
        _every(self._timeout / 6, self._maintain, self.stopping)
        log.info("worker started", extra={"queue": queue})
        ready()
        self.stopping.wait()

        log.info("worker draining")
        self._beat()
        grace = threading.Timer(self._drain_seconds, self.aborting.set)
        grace.start()
        self._engine.stop_listening(patience=self._drain_seconds + 15)
        grace.cancel()
        done.set()
        heartbeats.join()
        last = Status.REFUSED if self._refusal else Status.STOPPED
        self._heartbeat.beat(WorkerReport(last, self._refusal, self._counters()))
        if self._refusal:
            raise WorkerRefusedError(self._refusal)
        log.info("worker stopped")

    def _beat(self) -> None:
        fault, working = self._fault, Status.DRAINING if self.stopping.is_set() else Status.RUNNING
        if refusal := self._heartbeat.beat(
            WorkerReport(Status.BROKEN if fault else working, fault, self._counters())
        ):
            self._refusal = refusal
            self.aborting.set()
            self.stopping.set()

    def _counters(self) -> dict[str, float]:
        seconds, since = self._stopwatch
        return self._runner.counters() | {
            "task_seconds": seconds + (time.monotonic() - since if since else 0)
        }

    def _maintain(self) -> None:
        """Recover lost workers' tasks and dispatch new ones, so that work continues while the server is down."""
        with suppress(*DATABASE_ERRORS):  # the heartbeat reports it
            # In this order, so that a worker that has just joined is seen, and so is an outage meanwhile.
            gone = sorted(self._engine.busy_workers().difference(self._workers.live()))
            if gone and self._heartbeat.long_connected:
                self._engine.recover(gone)
                log.warning("took tasks back from lost workers", extra={"lost": ", ".join(gone)})
            if (device := self._runner.device) and not self._fault:
                self._tasks.move(holding_queue(device.arch), queue_for(device))
            self._engine.dispatch()

    def _perform(self, number: int, round: int) -> None:
        task = _retrying(lambda: self._tasks.claim(number, round, self.name))
        if task is None:
            return
        try:
            self._finish(task, self._attempt(task))
        except InterruptedCallError:
            _retrying(lambda: self._tasks.requeue(task))  # no effect if it was cancelled or taken over
            log.info("task given up", extra={"task": task.id})
        except BrokenDeviceError as error:
            self._wait_for_device(task, str(error))
        except RefusedError as error:
            self._finish(task, TaskResult(error=str(error)))
        except Exception as error:
            log.exception("task raised", extra={"task": task.id})
            cause = "a full disk" if is_disk_full(error) else type(error).__name__
            self._finish(task, TaskResult(error=f"{cause} in {self.name}, whose log has the rest"))

    def _attempt(self, task: Task) -> TaskResult:
        if task.attempts > MAX_ATTEMPTS:
            raise RefusedError(
                f"given up: a worker died, hung or broke its device on each of {MAX_ATTEMPTS} attempts at it"
            )
        log.info("task begun", extra={"task": task.id, "kind": task.kind, "attempt": task.attempts})
        with self._watched(lambda: self._tasks.holds(task)) as check:
            return _retrying(lambda: self._runner.run(task, check), check)

    def _finish(self, task: Task, outcome: TaskResult) -> None:
        if _retrying(lambda: self._tasks.finish(task, outcome)):
            log.info("task ended", extra={"task": task.id, "error": outcome.error})

    def _wait_for_device(self, task: Task, fault: str) -> None:
        """Requeue the task, and return once the device works again. Until then the engine starts no other."""
        self._fault = fault
        log.error("device broken", extra={"task": task.id, "error": fault})
        self._beat()
        _retrying(lambda: self._tasks.requeue(task, counted=True))  # it may be what breaks devices
        while self._fault and not self.stopping.wait(self._timeout):
            self._fault = self._runner.fault()
        if not self._fault:
            log.info("device works again")

    def _prepare(self, number: int, _round: int) -> None:
        """Compile ahead, which is optional: the worker with the device compiles whatever it finds missing."""

        def wanted() -> bool:
            return not self.stopping.is_set() and self._tasks.waiting(number) is not None

        try:
            if task := self._tasks.waiting(number):
                with self._watched(wanted) as check:
                    self._runner.prepare(task, check)
        except (*DATABASE_ERRORS, InterruptedCallError, RefusedError):
            pass
        except Exception:
            log.exception("compiling ahead raised", extra={"task": number})

    @contextmanager
    def _watched(self, wanted: Callable[[], bool]) -> Iterator[Callable[[], None]]:
        """Stop the runner once its work is no longer wanted. Gives the `check` that it is to call."""
        unwanted, done = threading.Event(), threading.Event()

        def watch() -> None:
            with suppress(*DATABASE_ERRORS):
                if self.aborting.is_set() or not wanted():
                    unwanted.set()
                    self._runner.interrupt()

        def check() -> None:
            if unwanted.is_set():
                raise InterruptedCallError

        watcher = _every(WATCH_SECONDS, watch, done)
        self._stopwatch = seconds, began = self._stopwatch[0], time.monotonic()
        try:
            yield check
        finally:
            self._stopwatch = seconds + time.monotonic() - began, None
            done.set()
            watcher.join()  # or a late interrupt could hit the next task


def _every(seconds: float, action: Callable[[], None], until: threading.Event) -> threading.Thread:
    def repeat() -> None:
        while not until.wait(seconds):
            try:
                action()
            except Exception:
                log.exception("a periodic action failed")

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    return thread


def _retrying(action: Callable[[], T], check: Callable[[], None] = lambda: None) -> T:
    """Retry an action for as long as the database cannot be reached."""
    while True:
        try:
            return action()
        except DATABASE_ERRORS as error:
            if not is_outage(error):
                raise
            cause = "the database's disk is full" if is_disk_full(error) else "waiting for the database"
            log.warning(cause, extra={"error": cause_of(error)})
        time.sleep(1)
        check()
