"""A real worker with a SIMULATED device: it sleeps for each task's budget, and measures nothing."""

import sys
import time
from collections.abc import Callable

from finfarm.core import TARGETS
from finfarm.db import Store
from finfarm.db.farm import Task, TaskResult
from finfarm.jobs.results import Device
from finfarm.service.logs import start_logging
from finfarm.service.settings import Settings
from finfarm.service.work import work_of
from finfarm.service.worker.loop import Worker


class Sleeper:
    def __init__(self, arch: str) -> None:
        self.device: Device | None = Device(arch=arch, num_cu=TARGETS[arch].num_cu, name="simulated")

    def run(self, task: Task, check: Callable[[], None]) -> TaskResult:
        time.sleep(work_of(task).budget or 0)
        return TaskResult()

    def prepare(self, task: Task, check: Callable[[], None]) -> None:
        pass

    def interrupt(self) -> None:
        pass

    def fault(self) -> str | None:
        return None

    def counters(self) -> dict[str, float]:
        return {}


if __name__ == "__main__":
    name, arch = sys.argv[1:]
    with Store() as store:
        start_logging(Settings.read(), store.url, worker=name)
        Worker(name, store, Sleeper(arch), Settings.read()).serve(lambda: None)
