"""A worker's process, from its start by the supervisor to its exit status."""

import fcntl
import multiprocessing
import os
import signal
import tempfile
import threading
from contextlib import closing
from hashlib import sha256
from multiprocessing.connection import Connection
from pathlib import Path

from finfarm.core import RefusedError
from finfarm.db import Store
from finfarm.service.logs import log, start_logging
from finfarm.service.settings import Settings
from finfarm.service.worker.heartbeat import WorkerRefusedError

DRAINED, REFUSED = 0, 2  # a worker that exits with any other status is started again


def main(database: str | None, settings: Settings, host: str, device: str | None, answer: Connection) -> None:
    """`answer` is sent None once the worker has joined, or else the refusal."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    threading.Thread(target=_die_with_parent, daemon=True).start()

    from finfarm.service.worker.loop import Worker
    from finfarm.service.worker.runner import JobRunner

    def ready() -> None:
        with answer:
            answer.send(None)

    try:
        with Store(database) as store, closing(JobRunner(store, device)) as runner:
            name = f"{host}-{runner.id_suffix}"
            if not _lock(f"{store}\0{name}"):
                raise WorkerRefusedError(
                    f"the worker {name} is running already: use worker --name, or serve --no-worker"
                )
            start_logging(settings, store.url, worker=name)
            worker = Worker(name, store, runner, settings)
            signal.signal(signal.SIGTERM, lambda *_: worker.stopping.set())
            signal.signal(signal.SIGUSR1, lambda *_: worker.aborting.set())
            worker.serve(ready)
    except RefusedError as error:
        if answer.closed:
            log.error(str(error))
        else:
            answer.send(str(error))
        os._exit(REFUSED if isinstance(error, WorkerRefusedError) else 1)
    os._exit(DRAINED)  # a plain exit would wait for the engine's threads, which may wait for the database


def _lock(identity: str) -> bool:
    """Lock a worker's id until this process ends: a second process with it would run its task again."""
    name = f"finfarm-worker-{os.getuid()}-{sha256(identity.encode()).hexdigest()[:16]}.lock"
    descriptor = os.open(Path(tempfile.gettempdir(), name), os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
