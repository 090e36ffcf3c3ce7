"""The kinds of task, and the queues that they wait on."""

from collections.abc import Sequence
from dataclasses import dataclass

from finfarm.db.farm import Task
from finfarm.formats.records import Json
from finfarm.jobs.results import Device

TUNE, FIN = "tune", "fin"
COMPILE_QUEUE = "compile"
MAX_PRIORITY = 100


@dataclass(frozen=True)
class TuneWork:
    command: str
    arch: str
    num_cu: int
    budget: float
    solvers: Sequence[str] = ()
    baseline: bool = False


@dataclass(frozen=True)
class FinWork:
    job: Json
    budget: float | None


def work_of(task: Task) -> TuneWork | FinWork:
    return TuneWork(**task.payload) if task.kind == TUNE else FinWork(**task.payload)


def queue_for(device: Device | None) -> str:
    """Work that needs no device goes to the compile workers."""
    return f"evaluate-{device.arch}-{device.num_cu}" if device else COMPILE_QUEUE
