"""The perf-db and the find-db as flat rows, filtered and a page at a time."""

import re
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Engine, or_, select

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
    words: tuple[str, ...] = ()  # each must be part of the key, the description or the solver's name


def page(
    engine: Engine, only: Filter, after: int, limit: int, before: int | None = None
) -> list[tuple[Tuning, PerfRow, int | None]]:
    """The first rows with an id above `after`, or the last below `before`.

    They come in the order of their ids, each with its tuning and its rank in the find-db.
    """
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
    query = query.where(
        *(column == value for column, value in equal.items() if value), *map(_has, only.words)
    )
    if only.keys:
        query = query.where(problems.c.key.in_(only.keys))
    number = find_db.c.perf_id if only.ranked else perf_db.c.id  # the same, in the smaller table's index
    if before is None:
        query = query.where(number > after).order_by(number)
    else:
        query = query.where(number < before).order_by(number.desc())
    with engine.connect() as connection:
        rows = sorted(connection.execute(query.limit(limit)), key=lambda row: row.id)
        owners = connection.execute(TUNINGS.where(tunings.c.id.in_({row.tuning_id for row in rows})))
        by_id = {tuning.id: tuning for tuning in map(Tuning.read, owners)}
    return [(by_id[row.tuning_id], PerfRow.read(row), row.rank) for row in rows]


def stored_keys(engine: Engine, text: str) -> tuple[str, ...]:
    """The key of the stored problem with exactly this key or command. Its operation need not be installed."""
    query = select(problems.c.key).where((problems.c.key == text) | (problems.c.command == text))
    with engine.connect() as connection:
        return tuple(connection.scalars(query))


def spellings(word: str) -> set[str]:
    """Sizes such as 14x14 are 14×14 in a description, and may be 14-14 in a key."""
    if re.fullmatch(r"\d+([x×]\d+)+", word, re.IGNORECASE):
        sizes = re.findall(r"\d+", word)
        return {"x".join(sizes), "×".join(sizes), f"-{'-'.join(sizes)}-"}
    return {word.replace("->", "→")}


def _has(word: str) -> ColumnElement[bool]:
    other = problems.alias()  # as a subquery, each problem is tested once and not once for each row
    texts = (other.c.key, other.c.definition["description"].as_string())
    found = or_(
        *(text.icontains(each, autoescape=True) for text in texts for each in sorted(spellings(word)))
    )
    in_problem = tunings.c.problem_id.in_(select(other.c.id).where(found))
    return in_problem | perf_db.c.solver.icontains(word, autoescape=True)
