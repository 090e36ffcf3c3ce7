"""Importing the winners of a device report, as hints."""

from typing import BinaryIO

from pydantic import ValidationError

from finfarm.backends.base import DeviceInfo
from finfarm.core import RefusedError, Target
from finfarm.core.plan import Plan
from finfarm.core.registry import parse_key
from finfarm.db import Store
from finfarm.jobs.device_report import DeviceReport
from finfarm.jobs.results import Device, Result
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict

MAX_BYTES = 2**25


def is_report(start: bytes) -> bool:
    """Going by a file's first bytes."""
    return start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and b'"finfarm_report"' in start


def import_hints(store: Store, stream: BinaryIO) -> tuple[Device, int, int]:
    """Gives the report's device, its number of winners, and the number of problems that had no rows before.

    The winners become rows that are stale from the start, since they have no plan. So searches and predictions
    learn from them, and they are never served.
    """
    if len(text := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise RefusedError(f"a report may hold at most {MAX_BYTES >> 20} MiB")
    try:
        report = DeviceReport.model_validate_json(text.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its text"
        raise RefusedError(
            f"this report is damaged, or from a later finfarm: {place}: {first['msg']}"
        ) from None
    device = report.device
    info = DeviceInfo(Target.parse(device.arch, device.num_cu), device.name or device.arch, "", 0, 0, 0)
    winners = {parse_key(result.key): _winners(result) for result in report.tuned}
    if not any(winners.values()):
        raise RefusedError("this report holds no tuned problem")
    new = 0
    for problem, outcomes in winners.items():
        if outcomes and not store.rows(tuning := store.tuning(problem, info)):
            new += 1
            for outcome in outcomes:
                store.record(tuning, outcome)
    return device, sum(map(len, winners.values())), new


def _winners(result: Result) -> list[Outcome]:
    return [
        Outcome(Candidate(each.solver, each.params, Plan(())), Measurement(Verdict.OK, each.time_ms))
        for each in result.candidates
        if isinstance(each.params, dict) and each.time_ms and 0 < each.time_ms < float("inf")
    ]
