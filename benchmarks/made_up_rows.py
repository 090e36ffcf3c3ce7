"""A large database of made-up times, written in bulk and quick to renew after a kernel changes.

Each solver's best row has a real plan and fingerprint, since `find` checks those. The other rows only fill the
perf-db, and are written once.
"""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Text, cast, delete, func, literal, select, true

from finfarm.backends.base import DeviceInfo
from finfarm.core import Target
from finfarm.db import Store, Tuning
from finfarm.db.schema import find_db, perf_db, tunings
from finfarm.formats import parse_problem
from finfarm.kernels import fingerprint
from finfarm.solvers import applicable, configurations

ROWS_A_PROBLEM = 200
FILLER = "Filler"


def commands() -> Iterator[str]:
    """Distinct problems, convolutions and batch norms by turns, in few families so that each is crowded."""
    generator, seen = random.Random(0), set()
    pick = generator.choice
    while True:
        n, c, k, side = (
            pick(range(1, 257)),
            32 * pick(range(1, 33)),
            32 * pick(range(1, 33)),
            pick((7, 14, 28, 56)),
        )
        taps, image = pick((1, 3)), f"-n {n} -c {c} -H {side} -W {side}"
        if len(seen) % 2:
            command = f"bnormfp16 {image} -m 1 -s 1 " + pick(("--forw 1", "--forw 0 -b 1"))
        else:
            command = (
                f"convfp16 {image} -k {k} -y {taps} -x {taps} -p {taps // 2} -q {taps // 2} -F {pick('124')}"
            )
        if command not in seen:
            seen.add(command)
            yield command


def fill(store: Store, commands: Sequence[str], target: Target) -> int:
    """Add these problems' rows, or renew those that are there. Returns the number of rows in the perf-db."""
    stored = {tuning.key: tuning for tuning in store.tunings()}
    problems = [parse_problem(command)[0].problem for command in commands]
    device = DeviceInfo(target, "made-up times", "none", 2**37, 2**28, 2e9)
    new = [store.tuning(problem, device) for problem in problems if problem.key not in stored]
    _add_filler(store, new)
    _renew_best(store, new + [stored[problem.key] for problem in problems if problem.key in stored], target)
    with store.write() as connection:
        connection.exec_driver_sql("ANALYZE")
        return connection.execute(select(func.count()).select_from(perf_db)).scalar_one()


def _common() -> dict[str, Any]:
    return {"verdict": "ok", "spread_ms": 0.01, "measured_at": datetime.now(UTC), "evidence": "", "plan": {}}


def _add_filler(store: Store, new: Sequence[Tuning]) -> None:
    copy = select(literal(1).label("number")).cte(recursive=True)
    copy = copy.union_all(select(copy.c.number + 1).where(copy.c.number < ROWS_A_PROBLEM))
    same = _common() | {"solver": FILLER, "workspace": 0, "deterministic": True, "fingerprint": "0" * 32}
    row = {name: literal(value, perf_db.c[name].type) for name, value in same.items()} | {
        "tuning_id": tunings.c.id,
        "params": '{"copy": ' + cast(copy.c.number, Text) + "}",
        "time_ms": 2 + copy.c.number,
    }
    rows = select(*row.values()).join_from(tunings, copy, true()).order_by(tunings.c.id)
    rows = rows.where(tunings.c.id.in_([tuning.id for tuning in new]))
    with store.write() as connection:
        connection.execute(perf_db.insert().from_select(list(row), rows))


def _renew_best(store: Store, stored: Sequence[Tuning], target: Target) -> None:
    """Replace every solver's best row, and rank them again."""
    rows = [
        row
        for tuning, leaders in zip(stored, store.leaders(stored), strict=True)
        for row in _best_rows(tuning, {each.solver: each.params for each in leaders}, target)
    ]
    rank = func.row_number().over(partition_by=perf_db.c.tuning_id, order_by=perf_db.c.time_ms)
    best = perf_db.c.tuning_id.in_([tuning.id for tuning in stored]) & (perf_db.c.solver != FILLER)
    ranked = select(perf_db.c.tuning_id, rank, perf_db.c.id).where(best)
    with store.write() as connection:
        connection.execute(delete(perf_db).where(best))
        connection.execute(perf_db.insert(), rows)
        connection.execute(find_db.insert().from_select(["tuning_id", "rank", "perf_id"], ranked))


def _best_rows(tuning: Tuning, earlier: dict[str, Any], target: Target) -> Iterator[dict[str, Any]]:
    problem, generator = tuning.problem, random.Random(tuning.key)
    for solver in applicable(problem, target):
        plan = None
        with suppress(Exception):  # listing a space is slow, so the earlier parameters are tried first
            plan = solver.plan(problem, target, params := earlier[solver.name])
        if plan is None:
            params = generator.choice(configurations(solver, problem, target))
            plan = solver.plan(problem, target, params)
        yield _common() | {
            "tuning_id": tuning.id,
            "solver": solver.name,
            "params": json.dumps(params, sort_keys=True),
            "time_ms": generator.uniform(1, 2),
            "fingerprint": fingerprint(plan, target),
            "verified": "full",
            **{name: getattr(plan, name) for name in ("workspace", "deterministic", "spreads_nan")},
        }
