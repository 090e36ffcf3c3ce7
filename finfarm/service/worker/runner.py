"""What a worker does with a task: the same calls that the command line makes."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from math import inf

from finfarm.core import RefusedError, Target
from finfarm.db import Store
from finfarm.db.farm import Task, TaskResult
from finfarm.formats import Request, read_job
from finfarm.jobs.compile import Builder
from finfarm.jobs.fin.steps import Fin
from finfarm.jobs.find.lookup import find
from finfarm.jobs.results import Device
from finfarm.jobs.tune.tuner import Options, Tuner, Watch
from finfarm.service.work import CompileWork, FinWork, TuneWork, problem_of, work_of
from finfarm.service.worker.compile_ahead import compile_ahead
from finfarm.service.worker.device import WorkerDevice
from finfarm.service.worker.fin_objects import compilation_of
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.records import Outcome


class JobRunner:
    """With a device's name it tunes there. With None it only compiles. Code objects go through the store."""

    def __init__(self, store: Store, device_name: str | None) -> None:
        self._store = store
        self._pool = CompilePool(store.objects)
        self._device = WorkerDevice(device_name) if device_name else None
        self._verdicts = Counter[str]()
        self.device: Device | None = None
        self.id_suffix = "compile"  # unique among a host's workers, and the same after a restart
        if self._device:
            info = self._device.info
            self.device = Device(arch=info.target.arch, num_cu=info.target.num_cu, name=info.name)
            self.id_suffix = re.sub(r"[^\w.-]", "-", info.uuid)

    def run(self, task: Task, check: Callable[[], None]) -> TaskResult:
        if self._device is None:
            return self._run(work_of(task), None, self._counting(check))
        with self._device.use() as evaluator:
            before = evaluator.busy_seconds
            outcome = self._run(work_of(task), evaluator, self._counting(check))
            if outcome.error and evaluator.busy_seconds > before:
                evaluator.require_working()
            return outcome

    def prepare(self, task: Task, check: Callable[[], None]) -> None:
        compile_ahead(self._store, self._pool, TuneWork(**task.payload), check)

    def interrupt(self) -> None:
        if self._device:
            self._device.interrupt()

    def fault(self) -> str | None:
        if self._device is None:
            return None
        with self._device.use() as evaluator:
            return evaluator.fault()

    def counters(self) -> dict[str, float]:
        return {**self._verdicts, "device_seconds": self._device.busy_seconds if self._device else 0}

    def close(self) -> None:
        self._pool.close()
        if self._device:
            self._device.close()

    def _counting(self, check: Callable[[], None]) -> Watch:
        counted = set()  # a finalist is reported again after its last trials

        def watch(outcome: Outcome | None) -> None:
            if outcome and (verdict := _verdict(outcome)) not in counted:
                counted.add(verdict)
                self._verdicts[outcome.measurement.verdict.value] += 1
            check()

        return watch

    def _run(
        self, work: TuneWork | CompileWork | FinWork, evaluator: Evaluator | None, watch: Watch
    ) -> TaskResult:
        try:
            if isinstance(work, FinWork):
                return self._run_fin(work, evaluator, watch)
            if isinstance(work, CompileWork):
                return self._compile(work)
            assert evaluator, "only a worker with a device listens where these are queued"
            return self._tune(work, evaluator, watch)
        except RefusedError as error:
            return TaskResult(error=str(error))

    def _tune(self, work: TuneWork, evaluator: Evaluator, watch: Watch) -> TaskResult:
        options = Options(work.budget, tuple(work.solvers), baseline=work.baseline)
        result = Tuner(self._store, self._pool, evaluator).tune(Request(problem_of(work)), options, watch)
        return TaskResult(result.model_dump(mode="json"), error=result.failure())

    def _compile(self, work: CompileWork) -> TaskResult:
        request = Request(problem_of(work), target=Target.parse(work.arch, work.num_cu))
        built = Builder(self._store, self._pool, tuple(work.solvers)).compile(request)
        return TaskResult(compilation=built.model_dump(mode="json"), error=built.failure())

    def _run_fin(self, work: FinWork, evaluator: Evaluator | None, watch: Watch) -> TaskResult:
        """A job that has a problem also gets a result: what `find` says once its steps have run."""
        job, result, compilation = read_job(work.job, "the job"), None, None
        output = Fin(self._store, self._pool, evaluator, budget=work.budget or inf, watch=watch).run(job)
        if job.problem and job.target and (built := compilation_of(output, Request(job.problem), job.target)):
            compilation = built.model_dump(mode="json")
        if "error" in output:  # Fin's messages are terse, and the notes say what to do
            error = "; ".join([output["error"], *output.get("notes", ())])
            return TaskResult(fin_output=output, error=error, compilation=compilation)
        if job.problem and job.target:
            target = evaluator.info.target if evaluator else job.target
            with suppress(RefusedError):  # no solver applies, which is a fine answer to `applicability`
                result = find(self._store, Request(job.problem, target=target)).model_dump(mode="json")
        return TaskResult(result, output, compilation=compilation)


def _verdict(outcome: Outcome) -> tuple[str, str, str]:
    return outcome.candidate.solver, str(outcome.candidate.params), outcome.measurement.verdict
