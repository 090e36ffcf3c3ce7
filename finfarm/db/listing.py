"""The perf-db and the find-db as flat rows, filtered and a page at a time."""

from dataclasses import dataclass

from sqlalchemy import Engine

from finfarm.db.rows import PERF_ROWS, TUNINGS, PerfRow, Tuning
from finfarm.db.schema import devices, find_db, perf_db, problems, tunings


@dataclass(frozen=True)
class Filter:
    keys: tuple[str, ...] = ()
    arch: str | None = None
    num_cu: int | None = None
    solver: str | None = None
    verdict: str | None = None
    ranked: bool = False  # only the rows of the find-db


def page(engine: Engine, only: Filter, after: int, limit: int) -> list[tuple[Tuning, PerfRow, int | None]]:
    """The rows with an id above `after`, in order, each with its tuning and its rank in the find-db."""
    source = (
        perf_db.join(tunings)
        .join(problems)
        .join(devices)
        .join(find_db, find_db.c.perf_id == perf_db.c.id, isouter=not only.ranked)
    )
    query = PERF_ROWS.add_columns(perf_db.c.tuning_id, find_db.c.rank).select_from(source)
    equal = {
        devices.c.arch: only.arch,
        devices.c.num_cu: only.num_cu,
        perf_db.c.solver: only.solver,
        perf_db.c.verdict: only.verdict,
    }
    query = query.where(perf_db.c.id > after, *(column == value for column, value in equal.items() if value))
    if only.keys:
        query = query.where(problems.c.key.in_(only.keys))
    with engine.connect() as connection:
        rows = connection.execute(query.order_by(perf_db.c.id).limit(limit)).all()
        owners = connection.execute(TUNINGS.where(tunings.c.id.in_({row.tuning_id for row in rows})))
        by_id = {tuning.id: tuning for tuning in map(Tuning.read, owners)}
    return [(by_id[row.tuning_id], PerfRow.read(row), row.rank) for row in rows]
