"""Fin's JSON jobs, in their old and new spellings."""

import json
from dataclasses import replace
from math import inf, isfinite
from typing import Any

from finfarm.core import RefusedError, Target
from finfarm.core.errors import shown
from finfarm.core.registry import operation_with
from finfarm.core.request import Request
from finfarm.formats.chips import hip_count
from finfarm.formats.records import Fault, FinJob, Json, Reading, TooManyError
from finfarm.operations.fields import Fields

BUFFER_STEPS = ("alloc_buf", "fill_buf", "copy_buf_to_device", "copy_buf_from_device")
PROBLEM_STEPS = (
    *("applicability", "miopen_find_compile", "miopen_find_eval", "miopen_perf_compile", "miopen_perf_eval"),
    "miopen_find",
)
STEPS = ("get_solvers", *PROBLEM_STEPS, *BUFFER_STEPS)
MAX_DEPTH = 32

_TUNA_MODES = ":sram-ecc+:xnack-"  # Tuna appends these even to an arch that has neither
_FOREIGN_STEPS = {"perf_db_test": "perf-db rows", "chk_pre_compiled_kernels": "precompiled kernels"}


def read_fin(text: str, origin: str, at_most: float = inf) -> Reading:
    """A list of jobs, or one job. Fin's output is read as the jobs that it echoes."""
    try:
        entries = _entries(text)
    except json.JSONDecodeError as error:
        where = f"{origin}:{error.lineno}"
        return Reading(errors=[Fault(where, f"not valid JSON at column {error.colno}: {error.msg}")])
    except RefusedError as error:
        return Reading(errors=[Fault(origin, str(error))])
    if len(entries) > at_most:
        raise TooManyError

    reading = Reading()
    for number, entry in enumerate(entries, 1):
        job, request = _read(entry, f"{origin}: job {number}")
        reading.jobs.append(job)
        if job.error:
            reading.errors.append(Fault(job.where, job.error))
        elif request:
            reading.requests.append(replace(request, where=job.where, target=job.target, job=job.raw))
    return reading


def read_job(raw: object, where: str) -> FinJob:
    return _read(raw, where)[0]


def _entries(text: str) -> list[Any]:
    try:
        document = json.loads(text, parse_constant=str, parse_float=_float, parse_int=_int)
        too_deep = _deeper(document, MAX_DEPTH)
    except RecursionError:
        too_deep = True
    if too_deep:
        raise RefusedError(f"the JSON is nested more than {MAX_DEPTH} levels deep")
    if isinstance(document, dict):
        tables = [document[name] for name in ("bn_configs", "conv_configs") if name in document]
        document = (
            [row for rows in tables for row in (rows if isinstance(rows, list) else [rows])]
            if tables
            else [document]
        )
    if not isinstance(document, list) or not document:
        raise RefusedError("there are no jobs: a Fin file is a list of JSON objects")
    if isinstance(document[0], dict) and "process_env" in document[0] and len(document) > 1:
        return [entry.get("input", entry) if isinstance(entry, dict) else entry for entry in document[1:]]
    return document


def _float(text: str) -> float | str:
    """A number that is out of range stays text, so that only a job that uses it is refused."""
    return float(text) if isfinite(float(text)) else text


def _int(text: str) -> int | str:
    return int(text) if len(text) <= 40 else text


def _deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper(child, levels - 1) for child in children)


def _read(raw: object, where: str) -> tuple[FinJob, Request | None]:
    if not isinstance(raw, dict):
        return FinJob(where, {}, error=f"a job must be a JSON object, not {shown(raw)}"), None
    try:
        job = Fields(raw, "")
        steps = _steps(raw)
        config = raw if "cmd" in raw and "config" not in raw else raw.get("config")  # Tuna's rows are bare
        if config is None and not steps:
            output = any(name in raw for name in ("all_solvers", "applicable_solvers", "process_env"))
            raise RefusedError("this is Fin's output, with no job in it" if output else "steps is missing")
        if config is None and any(step in PROBLEM_STEPS for step in steps):
            raise RefusedError("config is missing")
        target = _target(job) if "arch" in job or (steps and config is not None) else None
        request = None if config is None else _request(config, job)
        solvers = _names(raw, "solvers")
        problem, notes = (request.problem, request.notes) if request else (None, ())
        return FinJob(
            where, raw, steps, problem, target, solvers or None, job.switch("dynamic_only"), notes
        ), request
    except RefusedError as error:
        return FinJob(where, raw, error=str(error)), None


def _names(raw: Json, key: str) -> tuple[str, ...]:
    value = raw.get(key)
    names = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise RefusedError(f"{key} must be a list of names, not {shown(value)}")
    return tuple(dict.fromkeys(name.strip() for name in names))


def _steps(raw: Json) -> tuple[str, ...]:
    steps = tuple(dict.fromkeys(step.lower() for step in _names(raw, "steps")))
    for step in steps:
        if step in _FOREIGN_STEPS:
            raise RefusedError(
                f"the step {step} judges the {_FOREIGN_STEPS[step]} of MIOpen's own solvers, which finfarm "
                "does not have; no file was read or changed"
            )
        if step not in STEPS:
            raise RefusedError(f"unknown step {shown(step)}; the steps are {', '.join(STEPS)}")
    return steps


def _target(job: Fields) -> Target:
    name = str(job.get("arch")).strip()
    target = Target.parse(name.removesuffix(_TUNA_MODES))
    if name.endswith(_TUNA_MODES):
        modes = (mode for mode in ("sramecc+", "xnack-") if mode[:-1] in target.switches)
        name = ":".join([target.id, *modes])
    return Target.parse(name, hip_count(target.arch, job.number("num_cu")) if "num_cu" in job else None)


def _request(config: object, job: Fields) -> Request:
    if not isinstance(config, dict):
        raise RefusedError(f"config must be a JSON object, not {shown(config)}")
    command = str(Fields(config, "config.").get("cmd")).strip().lower()
    operation = operation_with(command)
    bits = job.number("direction") if "direction" in job and job.values is not config else None
    return operation.parse_fin(command, config, bits)
