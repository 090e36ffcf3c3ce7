"""One quick query that tells a cache whether `find`'s measured answers for some problems have changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import Engine, Executable, bindparam, event, null, select, union_all

from finfarm.core import Problem
from finfarm.core.registry import operation_of
from finfarm.db.schema import campaigns, imported, problems, tunings


@dataclass(frozen=True)
class StampQuery:
    arch: str
    keys: dict[str, str]  # each problem's key and its other spellings, by the name of their parameter

    @staticmethod
    def of(wanted: Sequence[Problem], arch: str) -> "StampQuery":
        keys = (key for each in wanted for key in (each.key, *operation_of(each).key_spellings(each)))
        return StampQuery(arch, {f"key{number}": key for number, key in enumerate(dict.fromkeys(keys))})

    def read(self, engine: Engine) -> frozenset[tuple[Any, ...]]:
        """It covers the imported rows too, since a measured answer shows the fastest of them."""
        with engine.connect() as connection:
            rows = connection.execute(_statement(tuple(self.keys)), {"arch": self.arch, **self.keys})
            return frozenset(map(tuple, rows.all()))


def prefer_indexes(engine: Engine) -> None:
    """For an engine that only looks keys up.

    PostgreSQL keeps the plan that it made while a table was empty, so during a first import every read would
    scan all that has been imported so far.
    """
    if engine.name == "postgresql":

        @event.listens_for(engine, "connect")
        def configure(connection: Any, _: Any) -> None:
            connection.execute(
                "SET enable_seqscan = off; SET jit = off"
            )  # a scan's high cost would start the JIT
            connection.commit()


@cache
def _statement(names: tuple[str, ...]) -> Executable:
    """One for each number of keys: with an expanding parameter, a read takes nearly twice as long."""
    keys: list[Any] = [bindparam(name) for name in names]
    measured = select(
        tunings.c.id, tunings.c.revision, tunings.c.floor_ms, campaigns.c.precedence, null(), null()
    )
    lines = select(imported.c.num_cu, null(), null(), null(), imported.c.key, imported.c.solvers)
    return union_all(
        measured.select_from(tunings.join(problems).join(campaigns)).where(problems.c.key.in_(keys)),
        lines.where(imported.c.arch == bindparam("arch"), imported.c.key.in_(keys)),
    )
