"""What the store's queries give back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import Text, cast, select

from finfarm.core import Problem, Target
from finfarm.core.signature import Signature
from finfarm.db.schema import campaigns, devices, perf_db, problems, tunings
from finfarm.solvers import Params
from finfarm.tuning.records import Baseline, Measurement, Verdict, Verified

BASELINE = TypeAdapter(Baseline)


class Card(NamedTuple):
    """A model of device. Times from two cards of one model are interchangeable."""

    arch: str
    num_cu: int
    name: str

    @property
    def target(self) -> Target:
        return Target.parse(self.arch, self.num_cu)


@dataclass(frozen=True)
class Tuning:
    """One problem on one card in one campaign: the unit that perf-db and find-db rows belong to."""

    id: int
    key: str
    card: Card
    campaign: str
    budgets: dict[str, float]
    seconds: float
    floor_ms: float | None
    definition: str = field(repr=False)
    baseline: Baseline | None = None

    @cached_property
    def problem(self) -> Problem:
        return Signature.read(json.loads(self.definition)).problem()

    @staticmethod
    def read(row: Sequence[Any]) -> "Tuning":
        """From a row that starts with the columns of TUNINGS."""
        number, key, arch, num_cu, name, label, seconds, floor_ms, budgets, definition, baseline = row[:11]
        budgets = {solver: inf if spent is None else spent for solver, spent in json.loads(budgets).items()}
        facts = (budgets, seconds, floor_ms, definition, baseline and BASELINE.validate_json(baseline))
        return Tuning(number, key, Card(arch, num_cu, name), label, *facts)


# The JSON comes as text, since a join repeats it for each perf-db row and only the first is read.
TUNINGS = select(
    *(tunings.c.id, problems.c.key, devices.c.arch, devices.c.num_cu, devices.c.name, campaigns.c.label),
    *(tunings.c.seconds, tunings.c.floor_ms),
    *(cast(column, Text) for column in (tunings.c.budgets, problems.c.definition, tunings.c.baseline)),
).select_from(tunings.join(problems).join(devices).join(campaigns))


@dataclass(frozen=True)
class PerfRow:
    """One candidate's verdict. It may be stale: only its solver can tell."""

    id: int
    solver: str
    params: Params
    measurement: Measurement
    workspace: int
    deterministic: bool
    fingerprint: str
    toolchain: str | None
    spreads_nan: bool = False

    @staticmethod
    def read(row: Sequence[Any]) -> "PerfRow":
        """From a row that starts with the columns of PERF_ROWS."""
        number, solver, params, verdict, time_ms, spread_ms, evidence, verified = row[:8]
        measurement = Measurement(Verdict(verdict), time_ms, spread_ms, evidence, Verified(verified))
        return PerfRow(number, solver, json.loads(params), measurement, *row[8:13])


PERF_ROWS = select(
    *perf_db.c["id", "solver", "params", "verdict", "time_ms", "spread_ms", "evidence", "verified"],
    *perf_db.c["workspace", "deterministic", "fingerprint", "toolchain", "spreads_nan"],
)
