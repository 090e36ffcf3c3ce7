"""Runs Fin jobs, and answers as Fin does."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from math import inf
from typing import Any

from finfarm.backends.base import CodeObject, CompileError
from finfarm.core import DType, Problem, RefusedError, Target
from finfarm.core.errors import shown
from finfarm.core.operation import FinTerms
from finfarm.core.plan import Build
from finfarm.core.registry import operation_for, operation_of
from finfarm.db import Store
from finfarm.formats import FinJob
from finfarm.formats.kernel_objects import KernelObject, Label, pack
from finfarm.formats.records import Json
from finfarm.jobs.fin.evaluate import CandidateRunner, Offer, offers_from
from finfarm.jobs.fin.naming import algorithm, params_text, solver_id, solver_ids
from finfarm.jobs.find.neighbours import examples
from finfarm.solvers import Solver, configurations, is_dynamic, registry, survey, why_not
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.predict import predict
from finfarm.tuning.records import Candidate, Outcome

MAX_REASON = 1000
HEADER: Json = {"process_env": []}  # Fin begins its output with its environment, secrets included

_DATA_TYPES = {DType.FP16: 0, DType.FP32: 1, DType.INT8: 3, DType.BF16: 5}


def document(outputs: Iterable[Json]) -> list[Json]:
    """A whole output file."""
    return [HEADER, *outputs]


def failed_output(raw: Json, error: str) -> Json:
    """The element for a job that never ran."""
    return _echo(raw) | {"error": error, "input": raw}


def _echo(raw: Json) -> Json:
    return {name: raw.get(name) for name in ("config_tuna_id", "arch", "direction")}


@dataclass(frozen=True)
class Fin:
    """`trusted` lets a job's own code objects run. Otherwise they run only if the pool builds the same bytes.

    `budget` is the seconds that an evaluate step may take, beyond one verified kernel for each solver.
    `watch` is told each outcome, and None after each compile; it may raise, to stop the job.
    """

    store: Store
    pool: CompilePool
    evaluator: Evaluator | None = None
    trusted: bool = False
    budget: float = inf
    watch: Callable[[Outcome | None], None] = lambda _: None

    def run(self, job: FinJob) -> Json:
        """The job's element of the output. It has `error` if the job failed, and `notes` if there are any."""
        output = _echo(job.raw)
        notes = list(job.notes)
        try:
            if job.error or not job.steps:
                raise RefusedError(job.error or "steps is missing")
            if "get_solvers" in job.steps:
                output["all_solvers"] = all_solvers(notes)
            if job.problem and job.target:
                _Steps(self, job, job.problem, job.target, output, notes).run()
        except RefusedError as error:
            output["error"] = str(error)
        return output | ({"notes": list(dict.fromkeys(notes))} if notes else {}) | {"input": job.raw}


def all_solvers(notes: list[str]) -> list[dict[str, str]]:
    operations = {name: operation_for(solver.kind) for name, solver in registry().items()}
    ids = solver_ids(name for name, operation in operations.items() if operation.in_fin)
    notes += [
        f"another plug-in has the id of {name}, so its own, {number}, may change with the plug-ins: rename it"
        for name, number in ids.items()
        if number != solver_id(name)
    ]
    return [
        {
            "id": str(ids[name]),
            "name": name,
            "tunable": "1",
            "dynamic": str(int(is_dynamic(name))),
            "type": operations[name].name,
        }
        for name in sorted(ids, key=ids.__getitem__)
    ]


@dataclass(frozen=True)
class _Steps:
    """The steps of a job that has a problem. Buffer steps do nothing: the evaluator makes its own data."""

    fin: Fin
    job: FinJob
    problem: Problem
    target: Target
    output: Json
    notes: list[str]
    failures: list[str] = field(default_factory=list)

    def run(self) -> None:
        runner = self._runner() if self.job.needs_device else None
        self.output["db_key"] = self._terms.db_key
        self.output["network_config"] = self._terms.network_config
        self.output["is_winograd_only"] = False
        for step in self.job.steps:
            if step == "applicability":
                self.output["applicable_solvers"] = self._applicable()
            elif step.endswith("_compile"):
                self._compile(step)
            elif runner and step.startswith("miopen_"):
                self._evaluate(step, runner)
        if self.failures:
            raise RefusedError("; ".join(self.failures))

    @property
    def _terms(self) -> FinTerms:
        return operation_of(self.problem).fin_terms(self.problem)

    def _applicable(self) -> list[str]:
        return [name for name, reason in survey(self.problem, self.target).items() if reason is None]

    def _runner(self) -> CandidateRunner:
        """Refuses a job for another device before anything is compiled."""
        fin = self.fin
        if fin.evaluator is None:
            raise RefusedError(f"cannot time for {self.target.arch}: there is no device here")
        fin.evaluator.admit(self.problem, self.target)
        if (here := fin.evaluator.info.target.num_cu) != self.target.num_cu:
            self.notes.append(f"timed on a device with {here} compute units, not {self.target.num_cu}")
        return CandidateRunner(fin.store, fin.pool, fin.evaluator, self.problem, fin.watch)

    def _names(self) -> Iterable[str]:
        return self.job.solvers or [name for name, s in registry().items() if type(self.problem) is s.kind]

    def _item(self, name: str, flag: str, target: Target) -> tuple[Json, Solver[Any] | None]:
        """The start of a solver's result, and the solver unless it is ruled out."""
        solver = registry().get(name)
        item: Json = {"solver_name": name, "algorithm": "", flag: False, "kernel_objects": []}
        if solver is None:
            instead = ", ".join(self._applicable()) or "none"
            note = f"{shown(name)} is not one of finfarm's solvers; those that apply here are: {instead}"
            self.notes.append(note)
            return item | {"reason": "Empty Solver", "note": note}, None
        if type(self.problem) is not solver.kind:
            return item | {"reason": "Not Applicable", "note": "it is for another operation"}, None
        item["algorithm"] = algorithm(solver, self.problem)
        if reason := why_not(solver, self.problem, target):
            return item | {"reason": "Not Applicable", "note": reason}, None
        if self.job.dynamic_only and self._terms.obeys_dynamic_only and not solver.dynamic:
            instead = ", ".join(filter(is_dynamic, self._applicable())) or "none"
            note = f"it compiles for one size; the dynamic solvers that apply here are: {instead}"
            return item | {"reason": "Not Dynamic", "note": note}, None
        return item, solver

    def _finish(self, step: str, items: list[Json]) -> None:
        self.output[f"{step}_result"] = items
        if not any(item["reason"] == "Success" for item in items):
            relevant = [item for item in items if item["reason"] != "Not Applicable"] or items
            reasons = ", ".join(f"{shown(i['solver_name'])} ({i['reason'][:200]})" for i in relevant[:20])
            self.failures.append(f"{step}: no solver succeeded: {reasons}")

    def _candidates(self, solver: Solver[Any], target: Target, every: bool) -> list[Candidate]:
        """Every configuration, or the best known one."""
        if every:
            space = configurations(solver, self.problem, target)
            return [
                Candidate(solver.name, params, solver.plan(self.problem, target, params)) for params in space
            ]
        near = examples(self.fin.store, self.problem, target)
        return list(predict(self.problem, target, near, solvers=[solver]))

    def _compile(self, step: str) -> None:
        every = step == "miopen_perf_compile"
        flag = "perf_compiled" if every else "find_compiled"
        items = [self._item(name, flag, self.target) for name in self._names()]
        chosen = [(item, self._candidates(solver, self.target, every)) for item, solver in items if solver]
        builds = (build for _, candidates in chosen for each in candidates for build in each.plan.builds)
        futures = {build: self.fin.pool.submit(build, self.target) for build in dict.fromkeys(builds)}
        try:
            for item, candidates in chosen:
                item |= self._compiled(candidates, futures, every)
                item[flag] = item["reason"] == "Success"
        finally:  # a job that is stopped leaves no builds waiting
            for future in futures.values():
                future.cancel()
        self._finish(step, [item for item, _ in items])

    def _compiled(
        self, candidates: list[Candidate], futures: dict[Build, Future[CodeObject]], every: bool
    ) -> Json:
        objects: dict[Build, CodeObject] = {}
        logs = []
        for candidate in candidates:
            try:
                objects |= {build: futures[build].result() for build in candidate.plan.builds}
            except CompileError as error:
                logs.append(str(error))
            self.fin.watch(None)
        if len(logs) == len(candidates):
            return {"reason": f"No solutions: {logs[0]}"[:MAX_REASON]}
        self.fin.store.objects.add(objects.values())
        params = None if every else params_text(candidates[0].params)
        item = {
            "reason": "Success",
            "tunable": True,
            "kernel_objects": _packed(objects.items(), self.target, params),
        }
        if logs:
            item["note"] = f"{len(logs)} of {len(candidates)} configurations did not compile"
        return item if every else item | {"params": params, "workspace": candidates[0].plan.workspace}

    def _evaluate(self, step: str, runner: CandidateRunner) -> None:
        target, every = runner.evaluator.info.target, step == "miopen_perf_eval"
        compiled = self._compile_results(f"miopen_{'perf' if every else 'find'}_compile_result")
        items = [self._item(name, "evaluated", target) for name in compiled]
        seconds = self.fin.budget / max(sum(solver is not None for _, solver in items), 1)
        for item, solver in items:
            if solver is None:
                continue
            try:
                offers = self._offers(solver, target, every, KernelObject.of(compiled[solver.name]))
            except RefusedError as error:
                item["reason"] = f"Invoker exception: {error}"[:MAX_REASON]
                self.failures.append(f"{solver.name}: {error}")
                continue
            item |= self._verdict(runner.best(offers, seconds), target)
        results = [item for item, _ in items]
        if step == "miopen_find":
            results.sort(key=lambda item: item.get("time", inf))
            results = [item | {"solver_id": item["solver_name"], "kernel_objects": []} for item in results]
        self._finish(step, results)

    def _compile_results(self, key: str) -> dict[str, Json]:
        """The compile step's items by solver: this job's own, else its input's, else none for each solver."""
        items = self.output.get(key) or self.job.raw.get(key) or [{"solver_name": n} for n in self._names()]
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise RefusedError(f"{key} must be a list of JSON objects")
        names = [item.get("solver_name", item.get("solver_id")) for item in items]
        if None in names:
            raise RefusedError(f"{key}: an item has no solver_name")
        return dict(zip(map(str, names), items, strict=True))

    def _offers(
        self, solver: Solver[Any], target: Target, every: bool, objects: list[KernelObject]
    ) -> list[Offer]:
        """What to try. A solver that comes with no objects is compiled here, as in Fin."""
        if not objects:
            return [Offer(candidate) for candidate in self._candidates(solver, target, every)]
        rebuild = (
            None if self.fin.trusted else lambda build: self.fin.pool.submit(build, self.target).result()
        )
        return offers_from(objects, self._candidates(solver, target, every=True), target, rebuild)

    def _verdict(self, outcome: Outcome, target: Target) -> Json:
        problem, candidate, measurement = self.problem, outcome.candidate, outcome.measurement
        if measurement.time_ms is None:
            reason = f"Invoker exception: {measurement.verdict}: {measurement.evidence}"
            return {"reason": reason[:MAX_REASON], "verdict": measurement.verdict.value}
        params = params_text(candidate.params)
        return {
            "evaluated": True,
            "reason": "Success",
            "verdict": measurement.verdict.value,
            "time": measurement.time_ms,
            "params": params,
            "workspace": candidate.plan.workspace,
            "tunable": True,
            "layout": self._terms.layout,
            "bias": 0,
            "data_type": _DATA_TYPES[problem.tensors[0].dtype],
            "direction": self._terms.direction,
            "kernel_objects": _packed(
                zip(candidate.plan.builds, outcome.objects, strict=True), target, params
            ),
        }


def _packed(objects: Iterable[tuple[Build, CodeObject]], target: Target, params: str | None) -> list[Json]:
    return [pack(build, Label.of(build, target, params), code.binary) for build, code in objects]
