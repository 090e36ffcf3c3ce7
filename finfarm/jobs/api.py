"""The functions that the package exports: `finfarm.tune`, `find`, `prepare` and `run`."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import URL

from finfarm.backends import default_device, open_device
from finfarm.core import Problem
from finfarm.db import UNLABELLED, Location, Store
from finfarm.db.connection import for_reading, locate
from finfarm.formats import Input, read_arguments
from finfarm.jobs.batch import aim, each
from finfarm.jobs.bundle import one_request
from finfarm.jobs.find import lookup as finding
from finfarm.jobs.find.lookup import Limits
from finfarm.jobs.find.run import kernel
from finfarm.jobs.results import Report, Result
from finfarm.jobs.solvers import solver_names
from finfarm.jobs.tune.machine import other_gpus
from finfarm.jobs.tune.progress import TuningProgress
from finfarm.jobs.tune.tuner import Options, Tuner, problem_budget
from finfarm.jobs.tune.workload import Workload
from finfarm.runtime.kernel import Kernel, run_once
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator


def tune(
    *inputs: Input,
    budget: float | None = None,
    total_budget: float | None = None,
    solvers: Sequence[str] = (),
    campaign: str | None = None,
    baseline: bool = False,
    retry: bool = False,
    dynamic: bool = False,
    device: str | None = None,
    db: Location = None,
) -> Report[Result]:
    """Tune the problems given as files, commands or objects on this machine, and store the results.

    Unless `device` names one, every GPU of the first one's model is used. A terminal shows the progress.
    `budget` is in seconds a problem, and `math.inf` tries everything. `total_budget` is for all together.
    `baseline` also verifies and times the vendor's library, through PyTorch. `retry` tries the candidates that
    failed again. `dynamic` tunes the kernels that take the batch and the image's sizes at run time.
    A problem that is refused or fails raises nothing: it is listed in the report's `errors`.
    """
    seconds = problem_budget(budget, total_budget)
    options = Options(
        seconds, solver_names(solvers, dynamic), campaign or UNLABELLED, baseline=baseline, retry=retry
    )
    reading = read_arguments(inputs)
    count = len(reading.requests)
    with CompilePool() as pool, Evaluator(device) as evaluator:
        tuner = Tuner(opened(db), pool, evaluator)
        tuner.require()  # an unusable device fails the request, not each problem
        with other_gpus(tuner, 1 if device else count) as others, TuningProgress(count) as progress:
            workload = Workload(tuner, options, progress, others=others, finished=progress.advance)
            workload.tune(reading, total_budget)
    return workload.report


def find(
    *inputs: Input,
    arch: str | None = None,
    num_cu: int | None = None,
    max_workspace: int | None = None,
    deterministic: bool = False,
    runnable: bool = False,
    dynamic: bool = False,
    db: Location = None,
) -> Report[Result]:
    """The best known kernel for each problem, measured or predicted. Compiles and launches nothing.

    `runnable` passes over imported rows, which finfarm cannot run. `dynamic` gives only kernels that take the
    batch and the image's sizes at run time.
    """
    store, limits = opened(for_reading(db)), Limits(max_workspace, deterministic, runnable, dynamic)
    reading = read_arguments(inputs)
    reading.requests = aim(reading.requests, arch, num_cu)
    return each(reading, lambda request: finding.find(store, request, limits))


def prepare(
    command: str | Problem,
    *,
    device: str | None = None,
    max_workspace: int | None = None,
    deterministic: bool = False,
    db: Location = None,
) -> Kernel:
    """The best known kernel for one problem, loaded on a device such as "nvidia:1". Call it with arrays."""
    request, device = one_request(command), device or default_device()
    limits = Limits(max_workspace, deterministic)
    plan, binaries = kernel(opened(for_reading(db)), request.problem, open_device(device).info, limits)
    return Kernel(device, request.problem, plan, binaries, request.names)


def run(
    command: str | Problem,
    *,
    max_workspace: int | None = None,
    deterministic: bool = False,
    db: Location = None,
    **inputs: Any,
) -> dict[str, Any]:
    """Run the best known kernel for one problem on the given arrays, and return its outputs by name."""
    options: dict[str, Any] = {"max_workspace": max_workspace, "deterministic": deterministic, "db": db}
    return run_once(lambda device: prepare(command, device=device, **options), inputs)


def opened(db: Location) -> Store:
    """A store that stays open between calls."""
    return _store(locate(db), os.getpid())


@lru_cache(maxsize=8)
def _store(url: URL, _process: int) -> Store:
    """A forked process must not use its parent's connections."""
    return Store(url)
