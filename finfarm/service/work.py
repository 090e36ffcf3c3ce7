"""The kinds of task, and the queues that they wait on."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

from finfarm.core import Problem, RefusedError
from finfarm.db.farm import Task
from finfarm.formats import parse_problem
from finfarm.formats.records import Json
from finfarm.jobs.results import Device

TUNE, COMPILE, FIN = "tune", "compile", "fin"
COMPILE_QUEUE = "compile"
MAX_PRIORITY = 100

_ANY = "-any"


@dataclass(frozen=True)
class TuneWork:
    command: str
    arch: str
    num_cu: int | None  # None takes the first worker with the arch
    budget: float
    solvers: Sequence[str] = ()
    baseline: bool = False


@dataclass(frozen=True)
class CompileWork:
    command: str
    arch: str
    num_cu: int
    solvers: Sequence[str] = ()


@dataclass(frozen=True)
class FinWork:
    job: Json
    budget: float | None


def work_of(task: Task) -> TuneWork | CompileWork | FinWork:
    if task.kind == FIN:
        return FinWork(**task.payload)
    return TuneWork(**task.payload) if task.kind == TUNE else CompileWork(**task.payload)


def problem_of(work: TuneWork | CompileWork) -> Problem:
    """The server has read this command, so a worker that cannot has other operations installed."""
    try:
        return parse_problem(work.command)[0].problem
    except RefusedError as error:
        raise RefusedError(
            f"the worker on {socket.gethostname()} lacks this operation, or has another version of it: install "
            f"the server's plug-ins there, or set the same FINFARM_OPERATIONS ({error})"
        ) from None


def queue_for(device: Device | None) -> str:
    """Work that needs no device goes to the compile workers."""
    return f"evaluate-{device.arch}-{device.num_cu}" if device else COMPILE_QUEUE


def holding_queue(arch: str) -> str:
    """No worker listens here. The first with this arch moves the tasks to its own queue."""
    return f"evaluate-{arch}{_ANY}"


def is_holding(queue: str) -> bool:
    return queue.endswith(_ANY)
