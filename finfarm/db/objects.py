"""Code objects, stored once by the hash of their bytes."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Connection, Engine, delete, exists, select

from finfarm.backends.base import CodeObject, Resources
from finfarm.db.connection import insert, writing
from finfarm.db.schema import builds, code_objects, perf_objects


@dataclass(frozen=True)
class Objects:
    """The stored code objects. Also a compile pool's cache, which is how they travel between machines."""

    engine: Engine

    def get(self, key: str) -> CodeObject | None:
        with self.engine.connect() as connection:
            row = connection.execute(select(code_objects).join(builds).where(builds.c.key == key)).first()
        return _read(row) if row else None

    def put(self, key: str, code: CodeObject) -> None:
        with writing(self.engine) as connection:
            save_objects(connection, [code])
            connection.execute(
                insert(connection, builds).on_conflict_do_nothing(), {"key": key, "digest": code.digest}
            )

    def add(self, objects: Iterable[CodeObject]) -> None:
        with writing(self.engine) as connection:
            save_objects(connection, objects)

    def of_rows(self, perf_ids: Iterable[int]) -> dict[int, tuple[CodeObject, ...]]:
        """For each perf-db row, one object for each of its plan's builds; none if they did not compile."""
        found: dict[int, tuple[CodeObject, ...]] = dict.fromkeys(perf_ids, ())
        query = select(code_objects, perf_objects.c.perf_id).join(perf_objects)
        with self.engine.connect() as connection:
            for row in connection.execute(
                query.where(perf_objects.c.perf_id.in_(found)).order_by(perf_objects.c.position)
            ):
                found[row.perf_id] += (_read(row),)
        return found

    def prune(self, older_than: timedelta) -> int:
        """Delete the objects that no perf-db row uses, and say how many there were."""
        used = exists().where(perf_objects.c.digest == code_objects.c.digest)
        old = code_objects.c.stored_at < datetime.now(UTC) - older_than
        with writing(self.engine) as connection:
            return connection.execute(delete(code_objects).where(old, ~used)).rowcount


def save_objects(connection: Connection, objects: Iterable[CodeObject]) -> None:
    for code in sorted(objects, key=lambda code: code.digest):  # one order of locks, so no deadlock
        usage = {
            name: max((getattr(kernel, name) for kernel in code.kernels), default=0)
            for name in ("registers", "shared_bytes", "spill_bytes")
        }
        row = {
            "digest": code.digest,
            "arch": code.arch,
            "toolchain": code.toolchain,
            "kernels": [asdict(kernel) for kernel in code.kernels],
            "stored_at": datetime.now(UTC),
            "binary": code.binary,
        }
        connection.execute(insert(connection, code_objects).on_conflict_do_nothing(), row | usage)


def _read(row: Any) -> CodeObject:
    return CodeObject(row.binary, row.arch, tuple(Resources(**use) for use in row.kernels), row.toolchain)
