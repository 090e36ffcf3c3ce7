"""The only module that knows DBOS: it turns tasks into workflows on durable queues, and runs them.

A job is accepted as rows of our own, which is quick however large it is, and `dispatch` then enqueues its
tasks in batches. A workflow carries only a task's id and round. It has no steps to replay, since a task that
is run again resumes from the results that it stored.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions, error
from sqlalchemy import Connection

from finfarm.db import Store
from finfarm.db.farm import Record, Tasks, Workers
from finfarm.service.work import COMPILE_QUEUE, MAX_PRIORITY, TUNE, is_holding

APPLICATION = "finfarm"
PROTOCOL = "1"  # DBOS leaves a workflow of any other "application version" on its queue in silence
POLL_SECONDS = 0.5
BATCH = 50


class Engine:
    """The queues as any process may use them. Only one that calls `listen` runs workflows."""

    def __init__(self, store: Store) -> None:
        DBOS.migrate(store.url.render_as_string(hide_password=False))
        self._store = store
        self._client = DBOSClient(
            system_database_engine=store.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
        )

    def dispatch(self) -> bool:
        """Enqueue a batch of new tasks. True if more may be waiting."""
        tasks = Tasks(self._store.engine)
        if not tasks.any_undispatched():
            return False
        compile_ahead = COMPILE_QUEUE in Workers(self._store.engine).serving()
        return tasks.dispatch(partial(self._enqueue, compile_ahead), BATCH) == BATCH

    def withdraw(self, tasks: Iterable[Record]) -> None:
        """Take cancelled tasks off the queues. One that stays there is skipped, which only costs time."""
        ids = [f"{name}-{task.id}-{task.round}" for task in tasks for name in ("perform", "prepare")]
        for start in range(0, len(ids), 1000):
            # A running one stops by itself, and DBOS would log a traceback if it were cancelled here.
            queued = self._workflows(workflow_ids=ids[start : start + 1000], status="ENQUEUED")
            self._client.cancel_workflows([workflow.workflow_id for workflow in queued])

    def prune(self, older_than: timedelta) -> None:
        """Delete the history of the workflows that have ended."""
        ended = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
        cutoff = (datetime.now(UTC) - older_than).isoformat()
        while old := self._workflows(status=ended, end_time=cutoff, limit=1000):
            self._client.delete_workflows([workflow.workflow_id for workflow in old])

    def listen(
        self,
        worker: str,
        queue: str,
        perform: Callable[[int, int], None],
        prepare: Callable[[int, int], None],
    ) -> None:
        """Run a queue's workflows, one at a time, beginning with any that `worker` left unfinished."""
        busy = threading.Event()

        def register(name: str, handler: Callable[[int, int], None], attempts: int | None) -> None:
            @DBOS.workflow(name=name, max_recovery_attempts=attempts)
            def workflow(task: int, round: int) -> None:
                busy.set()
                handler(task, round)
                busy.clear()
                threading.Thread(target=_poll_soon, args=[queue, busy], daemon=True).start()

        register("perform", perform, None)  # the task counts its own attempts, so that it can end as failed
        register("prepare", prepare, 1)
        DBOS(
            config={
                "name": APPLICATION,
                "system_database_engine": self._store.engine,
                "executor_id": worker,
                "application_version": PROTOCOL,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "use_listen_notify": False,
                "enable_otlp": False,
                "log_level": "WARNING",
            }
        )
        DBOS.listen_queues([queue])
        self._client.register_queue(queue, worker_concurrency=1, polling_interval_sec=POLL_SECONDS)
        DBOS.launch()

    def busy_workers(self) -> set[str]:
        """The workers that have begun a workflow and not finished it."""
        return {workflow.executor_id for workflow in self._workflows(status="PENDING")}

    def recover(self, workers: list[str]) -> None:
        """Put these workers' unfinished workflows back on their queues."""
        DBOS.recover_workflows(workers)

    def stop_listening(self, patience: float) -> None:
        """Take no more workflows, and wait so many seconds at most for the one that is running."""
        DBOS.destroy(workflow_completion_timeout_sec=round(patience))

    def _enqueue(self, compile_ahead: bool, connection: Connection, task: Record) -> None:
        rank = 1 + MAX_PRIORITY - task.priority  # DBOS takes the lowest first
        places = [] if is_holding(task.queue) else [("perform", task.queue, rank)]
        if compile_ahead and task.kind == TUNE:
            places.append(("prepare", COMPILE_QUEUE, rank + 3 * MAX_PRIORITY))  # after every real task
        for name, queue, priority in places:
            options: EnqueueOptions = {
                "workflow_name": name,
                "workflow_id": f"{name}-{task.id}-{task.round}",
                "queue_name": queue,
                "priority": priority,
                "app_version": PROTOCOL,
            }
            self._client.enqueue_in_transaction(connection, options, task.id, task.round)

    def _workflows(self, **filters: Any) -> list[Any]:
        return self._client.list_workflows(load_input=False, load_output=False, **filters)


def _poll_soon(queue: str, busy: threading.Event) -> None:
    """Fetch the next task without waiting for the next poll. DBOS first needs a moment to record the last."""
    for pause in (0.01, 0.02, 0.04, 0.08, 0.16):
        if busy.wait(pause):
            return
        with suppress(error.DBOSException):  # it is shutting down
            DBOS.wake_queue(queue)
