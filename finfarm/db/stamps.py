"""One quick query that tells a cache whether the rows behind its answers have changed."""

import json
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from sqlalchemy import Engine, Executable, any_, bindparam, func, null, select, union_all

from finfarm.db.connection import configure_postgres
from finfarm.db.schema import campaigns, devices, imported, problems, tunings

StampKey = tuple[str, str]
"""An arch and a problem's key."""

Stamp = frozenset[tuple[Any, ...]]
"""It changes whenever a key's measured or imported rows do."""


def read_stamps(engine: Engine, wanted: Collection[StampKey]) -> dict[StampKey, Stamp]:
    encode = json.dumps if engine.name == "sqlite" else list
    values = {"archs": encode(list({arch for arch, _ in wanted})), "keys": encode([key for _, key in wanted])}
    found = defaultdict(set)
    with engine.connect() as connection:
        for arch, key, *row in connection.execute(_STATEMENTS[engine.name], values).all():
            found[arch, key].add(tuple(row))
    return {pair: frozenset(found[pair]) for pair in wanted}


def prefer_indexes(engine: Engine) -> None:
    """For an engine that only looks keys up: PostgreSQL is to plan each statement once, and always with indexes.

    It keeps a plan that it made while a table was empty, so during a first import every read would otherwise scan
    all that has been imported so far. The cost that it gives a forbidden scan would start its JIT compiler.
    """
    configure_postgres(engine, enable_seqscan="off", jit="off", plan_cache_mode="force_generic_plan")


def _statement(dialect: str) -> Executable:
    """Each list is one parameter, so the same prepared statement serves any number of keys."""

    def among(column: Any, name: str) -> Any:
        if dialect == "sqlite":
            return column.in_(select(func.json_each(bindparam(name)).table_valued("value")))
        return column == any_(bindparam(name))

    measured = select(devices.c.arch, problems.c.key, *tunings.c["id", "revision", "floor_ms"])
    measured = measured.add_columns(campaigns.c.precedence, null())
    lines = select(*imported.c["arch", "key", "num_cu"], null(), null(), null(), imported.c.solvers)
    return union_all(
        measured.select_from(tunings.join(problems).join(devices).join(campaigns)).where(
            among(problems.c.key, "keys")
        ),
        lines.where(among(imported.c.arch, "archs"), among(imported.c.key, "keys")),
    )


_STATEMENTS = {dialect: _statement(dialect) for dialect in ("sqlite", "postgresql")}
