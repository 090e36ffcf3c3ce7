"""Rows imported from MIOpen's databases. They have a table of their own, so nothing that runs reads them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Engine, Select, bindparam, func, literal, select

from finfarm.db.connection import insert, writing_alone
from finfarm.db.schema import imported, imported_names
from finfarm.formats.chips import Chip, FileName, Kind, hip_count
from finfarm.formats.dbtext import Line, join_values, split_values

_LINES = select(*imported.c["kind", "arch", "num_cu", "key", "solvers"])
_UNDER = _LINES.filter_by(arch=bindparam("arch"), num_cu=bindparam("num_cu")).where(
    imported.c.key.in_(bindparam("keys", expanding=True))
)


@dataclass(frozen=True)
class Imported:
    engine: Engine

    def merge(self, lines: Sequence[Line]) -> int:
        """Add lines; a solver's new value replaces its old one. Gives the number of keys that changed."""
        groups: dict[tuple[Kind, Chip], dict[str, dict[str, str]]] = defaultdict(dict)
        for line in lines:
            groups[line.kind, line.chip].setdefault(line.key, {}).update(line.values)
        with writing_alone(self.engine, b"imports") as connection:  # two must not merge from one old row
            return sum(_merge(connection, kind, chip, values) for (kind, chip), values in groups.items())

    def add_file_name(self, chip: Chip, name: FileName) -> None:
        with self.engine.begin() as connection:
            row = chip._asdict() | name._asdict()
            connection.execute(insert(connection, imported_names).on_conflict_do_nothing(), row)

    def file_names(self, chip: Chip) -> list[FileName]:
        """What MIOpen called the files that were imported for this chip."""
        query = select(*imported_names.c["base", "version"]).filter_by(**chip._asdict())
        with self.engine.connect() as connection:
            return sorted(FileName(*row) for row in connection.execute(query))

    def chips(self, kind: Kind | None = None) -> list[Chip]:
        query = _filtered(kind, None, None).with_only_columns(*imported.c["arch", "num_cu"]).order_by(None)
        with self.engine.connect() as connection:
            return sorted(Chip(*row) for row in connection.execute(query.distinct()))

    def under(self, keys: Sequence[str], chip: Chip) -> list[Line]:
        """The lines with any of these keys."""
        with self.engine.connect() as connection:
            return [_read(row) for row in connection.execute(_UNDER, {"keys": keys, **chip._asdict()})]

    def lines(self, chip: Chip, kind: Kind | None = None) -> Iterator[Line]:
        """All of a chip's lines as a stream, in the order of their keys."""
        with self.engine.connect() as connection:
            rows = connection.execution_options(yield_per=1000).execute(_filtered(kind, *chip))
            yield from map(_read, rows)

    def page(
        self,
        kind: Kind | None = None,
        arch: str | None = None,
        num_cu: int | None = None,
        *,
        keys: Collection[str] | None = None,
        solver: str | None = None,
        limit: int,
        offset: int = 0,
    ) -> tuple[int, list[Line]]:
        """How many lines pass the filters, and some of them."""
        query = _filtered(kind, arch, num_cu and hip_count(arch or "", num_cu))
        if keys is not None:
            query = query.where(imported.c.key.in_(keys))
        if solver is not None:
            items = literal(";") + imported.c.solvers  # not LIKE, which ignores case on SQLite
            query = query.where(func.replace(items, f";{solver}:", "") != items)
        with self.engine.connect() as connection:
            total = connection.scalar(select(func.count()).select_from(query.order_by(None).subquery())) or 0
            return total, [_read(row) for row in connection.execute(query.limit(limit).offset(offset))]


def _filtered(kind: Kind | None, arch: str | None, num_cu: int | None) -> Select[Any]:
    given = {name: value for name, value in {"kind": kind, "arch": arch, "num_cu": num_cu}.items() if value}
    return _LINES.filter_by(**given).order_by(*imported.c["arch", "key", "num_cu", "kind"])


def _merge(connection: Connection, kind: Kind, chip: Chip, values: dict[str, dict[str, str]]) -> int:
    place = {"kind": kind, **chip._asdict()}
    query = select(*imported.c["key", "solvers"]).filter_by(**place).where(imported.c.key.in_(values))
    before = {key: split_values(solvers) for key, solvers in connection.execute(query)}
    changed = [
        {**place, "key": key, "solvers": join_values(old | new)}
        for key, new in values.items()
        if not new.items() <= (old := before.get(key, {})).items()
    ]
    if changed:
        upsert = insert(connection, imported)
        replacing = {"solvers": upsert.excluded.solvers}
        connection.execute(
            upsert.on_conflict_do_update(index_elements=imported.primary_key, set_=replacing), changed
        )
    return len(changed)


def _read(row: Sequence[Any]) -> Line:
    kind, arch, num_cu, key, solvers = row
    return Line(kind, Chip(arch, num_cu), key, split_values(solvers))
