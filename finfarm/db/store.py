"""The store: tunings, their perf-db rows, and the find-db that ranks them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from math import inf
from typing import Any, Self

from pydantic import TypeAdapter
from sqlalchemy import Connection, Table, delete, select, update

from finfarm.backends.base import DeviceInfo
from finfarm.core import Problem, Target
from finfarm.core.operation import WEIGHTS
from finfarm.core.plan import Plan
from finfarm.core.registry import operation_of
from finfarm.core.signature import Signature
from finfarm.db import queries
from finfarm.db.campaigns import UNLABELLED, Campaigns
from finfarm.db.claims import claim
from finfarm.db.connection import Location, connect, connect_reader, describe, insert, locate, writing
from finfarm.db.imported import Imported
from finfarm.db.objects import Objects, save_objects
from finfarm.db.rows import BASELINE, TUNINGS, PerfRow, Tuning
from finfarm.db.schema import campaigns, devices, perf_db, perf_objects, problems, tunings
from finfarm.formats import command
from finfarm.kernels import fingerprint
from finfarm.tuning.records import Baseline, Outcome

_MAX_EVIDENCE = 16_000
_MAX_INTEGER = 2**63 - 1
_PLAN = TypeAdapter(Plan)
_TUNING_COLUMNS = len(TUNINGS.selected_columns)
_RADII = (0.75, 3, inf)  # a small radius is tried first, since it joins few problems


class Store:
    """The results database at a path or a URL, created or migrated if need be. Threads may share one."""

    def __init__(self, location: Location = None, *, reader: bool = False) -> None:
        self.url = locate(location)
        self.engine = connect_reader(self.url) if reader else connect(self.url)
        self.objects = Objects(self.engine)
        self.imported = Imported(self.engine)
        self.campaigns = Campaigns(self.engine)

    def __str__(self) -> str:
        return describe(self.url)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.dispose()

    def write(self) -> AbstractContextManager[Connection]:
        return writing(self.engine)

    def tuning(self, problem: Problem, device: DeviceInfo, campaign: str = UNLABELLED) -> Tuning:
        """The tuning of this problem on this model of device, added if there is none."""
        facts = {
            "command": command(problem),
            "family": operation_of(problem).family(problem),
            "definition": Signature.of(problem).json(),
            **{
                f"log_{axis}": value for axis, value in operation_of(problem).shape(problem)._asdict().items()
            },
        }
        card = {"arch": device.target.arch, "num_cu": device.target.num_cu, "name": device.name}
        precedence = 0 if campaign == UNLABELLED else None
        with self.write() as connection:
            problem_id = _ensure(connection, problems, {"key": problem.key}, **facts)
            # Release 0.1.0 stored no description, and a user's operation may have been edited since.
            connection.execute(update(problems).where(problems.c.id == problem_id), facts)
            parents = {
                "problem_id": problem_id,
                "device_id": _ensure(connection, devices, card),
                "campaign_id": _ensure(connection, campaigns, {"label": campaign}, precedence=precedence),
            }
            number = _ensure(connection, tunings, parents, budgets={}, seconds=0)
            return Tuning.read(connection.execute(TUNINGS.where(tunings.c.id == number)).one())

    def claim(self, tuning: Tuning, waiting: Callable[[], None]) -> AbstractContextManager[None]:
        return claim(self.engine, tuning.id, waiting)

    def record(self, tuning: Tuning, outcome: Outcome) -> None:
        """Store a verdict, in place of any earlier one on the same candidate, and rank the solvers again."""
        candidate, measurement = outcome.candidate, outcome.measurement
        identity = {
            "tuning_id": tuning.id,
            "solver": candidate.solver,
            "params": json.dumps(candidate.params, sort_keys=True),
        }
        facts = {
            "verdict": measurement.verdict.value,
            "time_ms": measurement.time_ms,
            "spread_ms": measurement.spread_ms,
            "evidence": measurement.evidence[:_MAX_EVIDENCE].replace("\0", ""),  # PostgreSQL text has no NUL
            "verified": measurement.verified.value,
            "spreads_nan": candidate.plan.spreads_nan,
            "workspace": candidate.plan.workspace,
            "deterministic": candidate.plan.deterministic,
            "fingerprint": fingerprint(candidate.plan, tuning.card.target),
            "toolchain": outcome.objects[0].toolchain if outcome.objects else None,
            "measured_at": datetime.now(UTC),
            "plan": _PLAN.dump_python(candidate.plan, mode="json"),
        }
        with self.write() as connection:
            _lock(connection, tuning)
            save_objects(connection, outcome.objects)
            upsert = insert(connection, perf_db).values(identity | facts)
            upsert = upsert.on_conflict_do_update(index_elements=list(identity), set_=facts)
            perf_id = connection.scalar(upsert.returning(perf_db.c.id))
            connection.execute(delete(perf_objects).where(perf_objects.c.perf_id == perf_id))
            for position, code in enumerate(outcome.objects):
                link = {"perf_id": perf_id, "position": position, "digest": code.digest}
                connection.execute(perf_objects.insert(), link)
            _rank(connection, tuning)

    def forget(self, tuning: Tuning, rows: Iterable[PerfRow]) -> None:
        """Delete rows, except those that have been measured again since they were read."""
        with self.write() as connection:
            _lock(connection, tuning)
            now = {
                row.id: PerfRow.read(row) for row in connection.execute(queries.ROWS, {"tuning": tuning.id})
            }
            unchanged = [row.id for row in rows if now.get(row.id) == row]
            connection.execute(delete(perf_db).where(perf_db.c.id.in_(unchanged)))
            _rank(connection, tuning)

    def set_budgets(self, tuning: Tuning, budgets: Mapping[str, float], seconds: float) -> None:
        """Store the budgets that these solvers have had, and the time that all searches of the tuning took."""
        with self.write() as connection:
            changed = {solver: None if seconds == inf else seconds for solver, seconds in budgets.items()}
            values = {"budgets": _lock(connection, tuning) | changed, "seconds": seconds}
            connection.execute(update(tunings).where(tunings.c.id == tuning.id).values(values))

    def set_floor(self, tuning: Tuning, floor_ms: float, rates: Mapping[str, float]) -> None:
        """Store the problem's floor, and the device's measured rates that it comes from."""
        device = select(tunings.c.device_id).where(tunings.c.id == tuning.id).scalar_subquery()
        with self.write() as connection:
            connection.execute(update(tunings).where(tunings.c.id == tuning.id).values(floor_ms=floor_ms))
            connection.execute(update(devices).where(devices.c.id == device).values(rates=dict(rates)))

    def set_baseline(self, tuning: Tuning, baseline: Baseline) -> None:
        values = {"baseline": BASELINE.dump_python(baseline, mode="json"), "revision": tunings.c.revision + 1}
        with self.write() as connection:
            connection.execute(update(tunings).where(tunings.c.id == tuning.id).values(values))

    def rows(self, tuning: Tuning) -> list[PerfRow]:
        """The perf-db: every candidate, the fastest first and the failed ones last."""
        with self.engine.connect() as connection:
            return [PerfRow.read(row) for row in connection.execute(queries.ROWS, {"tuning": tuning.id})]

    def ranking(self, tuning: Tuning) -> list[PerfRow]:
        """The find-db: each solver's best that may be served, the fastest first."""
        return self.leaders([tuning])[0]

    def leaders(
        self, among: Sequence[Tuning], max_workspace: int | None = None, deterministic: bool = False
    ) -> list[list[PerfRow]]:
        """The `ranking` that each tuning would have if it held only the rows within these limits."""
        found: dict[int, list[PerfRow]] = {tuning.id: [] for tuning in among}
        query = queries.LEADERS if max_workspace is None and not deterministic else queries.LEADERS_WITHIN
        room = _MAX_INTEGER if max_workspace is None else min(max_workspace, _MAX_INTEGER)
        values = {"tunings": list(found), "max_workspace": room, "deterministic": deterministic}
        with self.engine.connect() as connection:
            for row in connection.execute(query, values).all():
                found[row[-1]].append(PerfRow.read(row))
        return [found[tuning.id] for tuning in among]

    def served(self, problem: Problem) -> list[Tuning]:
        """A problem's tunings on every card, in the order of their campaigns' precedence."""
        with self.engine.connect() as connection:
            return [Tuning.read(row) for row in connection.execute(queries.ANSWERS, {"key": problem.key})]

    def rankings(self, problem: Problem, target: Target) -> list[tuple[Tuning, list[PerfRow]]]:
        """`served` for the cards of one target, each with its `ranking`, in a single query."""
        values = {"key": problem.key, "arch": target.arch, "num_cu": target.num_cu}
        with self.engine.connect() as connection:
            rows = connection.execute(queries.RANKED_ANSWERS, values).all()
        found: dict[int, tuple[Tuning, list[PerfRow]]] = {}
        for row in rows:
            if row[0] not in found:
                found[row[0]] = Tuning.read(row), []
            if (leader := row[_TUNING_COLUMNS:])[0] is not None:
                found[row[0]][1].append(PerfRow.read(leader))
        return list(found.values())

    def archs(self) -> set[str]:
        with self.engine.connect() as connection:
            return set(connection.scalars(queries.ARCHS))

    def neighbours(self, problem: Problem, arch: str, num_cu: int, limit: int) -> list[Tuning]:
        """The served tunings of the most similar problems on an arch, the nearest first."""
        here = operation_of(problem).shape(problem)
        values = {
            "family": operation_of(problem).family(problem),
            "arch": arch,
            "num_cu": num_cu,
            "limit": limit,
            **here._asdict(),
        }
        with self.engine.connect() as connection:
            for radius in _RADII:
                reach = radius / WEIGHTS.channels
                bounds = {"radius": radius, "fewest": here.channels - reach, "most": here.channels + reach}
                if len(rows := connection.execute(queries.NEIGHBOURS, values | bounds).all()) == limit:
                    break
        return [Tuning.read(row) for row in rows]

    def same_layer(self, problem: Problem, target: Target, solvers: Sequence[str]) -> list[Tuning]:
        """The served tunings with the problem's channels and taps that rank one of `solvers`, the nearest first."""
        operation = operation_of(problem)
        values = {"family": operation.family(problem), "arch": target.arch, "num_cu": target.num_cu}
        values |= {"solvers": list(solvers), **operation.shape(problem)._asdict()}
        with self.engine.connect() as connection:
            return [Tuning.read(row) for row in connection.execute(queries.SAME_LAYER, values)]

    def layer_stamp(self, problem: Problem) -> frozenset[tuple[Any, ...]]:
        """A tuple for each tuning with the problem's channels and taps: its key, then what changes with its results."""
        operation = operation_of(problem)
        values = {"family": operation.family(problem), **operation.shape(problem)._asdict()}
        with self.engine.connect() as connection:
            return frozenset(map(tuple, connection.execute(queries.LAYER_STAMP, values).all()))

    def tunings(self, campaign: str | None = None) -> list[Tuning]:
        """A campaign's tunings; by default, for each problem and card, the one that is served."""
        query = queries.SERVED if campaign is None else TUNINGS.where(campaigns.c.label == campaign)
        with self.engine.connect() as connection:
            rows = connection.execute(query.order_by(campaigns.c.precedence, tunings.c.id))
            found = map(Tuning.read, rows)
            return list({(tuning.key, tuning.card): tuning for tuning in found}.values())


def _ensure(connection: Connection, table: Table, identity: dict[str, Any], **facts: Any) -> int:
    """The id of the row with this identity, which is added if it is missing."""
    query = select(table.c.id).filter_by(**identity)
    if connection.scalar(query) is None:
        connection.execute(insert(connection, table).on_conflict_do_nothing(), identity | facts)
    return int(connection.execute(query).scalar_one())


def _lock(connection: Connection, tuning: Tuning) -> dict[str, float | None]:
    """Make other writers of this tuning wait for the end of the transaction. Gives its budgets."""
    query = select(tunings.c.budgets).where(tunings.c.id == tuning.id).with_for_update()
    return dict(connection.execute(query).scalar_one())


def _rank(connection: Connection, tuning: Tuning) -> None:
    for statement in queries.RANK_AGAIN:
        connection.execute(statement, {"tuning": tuning.id})
