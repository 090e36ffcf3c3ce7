"""What Tuna needs of a job that failed, beyond Fin's format."""

import re

from finfarm.formats.records import Json
from finfarm.jobs.fin.steps import MAX_REASON

_FLAGS = {
    "miopen_find_compile": "find_compiled",
    "miopen_perf_compile": "perf_compiled",
    "miopen_find_eval": "evaluated",
    "miopen_perf_eval": "evaluated",
}


def for_tuna(output: Json) -> Json:
    """Tuna never looks at `error`. It needs each step's result, and stores the items' reasons with the job."""
    output, error = dict(output), output.get("error")
    steps = output["input"].get("steps")
    steps = steps if isinstance(steps, list) else []
    if error and "applicability" in steps:
        output.setdefault("applicable_solvers", [])
    for step, flag in _FLAGS.items():
        key = f"{step}_result"
        if error and step in steps and key not in output:
            item = {"solver_name": "all", "algorithm": "", flag: False, "kernel_objects": []}
            output[key] = [item | {"reason": f"No solutions: {error}"}]
        if key in output:
            output[key] = [item | {"reason": _reason(item)} for item in output[key]]
    return output


def _reason(item: Json) -> str:
    """Tuna pastes it into SQL unescaped, where a quote, a backslash or a colon before a word breaks the statement."""
    reason = item["reason"]
    if reason in ("Not Dynamic", "Empty Solver"):  # the user can fix these, and Tuna drops notes
        reason = f"{reason}: {item['note']}"
    return re.sub(r":(?=\w)", ": ", reason[:MAX_REASON]).replace("'", '"').replace("\\", "/")
