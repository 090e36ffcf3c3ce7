"""Code objects, stored once by the hash of their bytes and checked against it whenever they are read."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Connection, Engine, Text, cast, delete, exists, select

from finfarm.backends.base import CodeObject, Resources
from finfarm.core import RefusedError
from finfarm.core.plan import Plan
from finfarm.db.connection import insert, writing
from finfarm.db.schema import builds, code_objects, perf_db, perf_objects, problems, tunings

# The JSON comes as text, so that damage to it is found in `_read` and does not fail the whole query.
_KERNELS = cast(code_objects.c.kernels, Text).label("kernels")
_OBJECTS = select(*code_objects.c["digest", "arch", "toolchain", "binary"], _KERNELS)
_OWNERS = select(*perf_db.c["id", "time_ms", "solver"], problems.c.key).select_from(
    perf_db.join(tunings).join(problems)
)


@dataclass(frozen=True)
class Objects:
    """The stored code objects. Also a compile pool's cache, which is how they travel between machines."""

    engine: Engine

    def get(self, key: str) -> CodeObject | None:
        """A damaged object is a miss, so it is built again, and `put` repairs it."""
        with self.engine.connect() as connection:
            row = connection.execute(_OBJECTS.join(builds).where(builds.c.key == key)).first()
        return _read(row) if row else None

    def with_digest(self, digest: str) -> CodeObject | None:
        """None if it is missing or damaged."""
        with self.engine.connect() as connection:
            row = connection.execute(_OBJECTS.where(code_objects.c.digest == digest)).first()
        return _read(row) if row else None

    def put(self, key: str, code: CodeObject) -> None:
        link = {"digest": code.digest}
        with writing(self.engine) as connection:
            save_objects(connection, [code])
            upsert = insert(connection, builds).on_conflict_do_update(index_elements=["key"], set_=link)
            connection.execute(upsert, {"key": key} | link)

    def add(self, objects: Iterable[CodeObject]) -> None:
        with writing(self.engine) as connection:
            save_objects(connection, objects)

    def of_rows(self, perf_ids: Iterable[int]) -> dict[int, tuple[CodeObject, ...]]:
        """For each perf-db row, one object for each of its plan's builds; none if they did not compile.

        A damaged one is refused.
        """
        found, damaged = self._load(perf_ids)
        if suspects := [perf_id for perf_id, objects in found.items() if perf_id in damaged or not objects]:
            with self.engine.connect() as connection:
                owners = connection.execute(_OWNERS.where(perf_db.c.id.in_(suspects))).all()
            for owner in owners:
                name = f"of {owner.solver} for {owner.key}"
                if owner.id in damaged:
                    raise RefusedError(
                        f"the stored code object {damaged[owner.id][:16]} {name} is damaged: it does "
                        "not match its hash. Tune the problem again to rebuild it"
                    )
                if owner.time_ms:
                    raise RefusedError(
                        f"the code object {name} is missing. Tune the problem again to rebuild it"
                    )
        return found

    def intact(self, plans: Mapping[int, Plan]) -> dict[int, tuple[CodeObject, ...]]:
        """`of_rows`, given each row's plan, but without the rows that have a damaged or a missing object."""
        found, damaged = self._load(plans)
        return {
            perf_id: objects
            for perf_id, objects in found.items()
            if perf_id not in damaged and len(objects) == len(plans[perf_id].builds)
        }

    def _load(self, perf_ids: Iterable[int]) -> tuple[dict[int, tuple[CodeObject, ...]], dict[int, str]]:
        """Each row's intact objects, and for each row that has a damaged one, its digest."""
        found: dict[int, tuple[CodeObject, ...]] = dict.fromkeys(perf_ids, ())
        damaged: dict[int, str] = {}
        links = (*perf_objects.c["perf_id", "position"], perf_objects.c.digest.label("wanted"))
        query = _OBJECTS.add_columns(*links).select_from(perf_objects.outerjoin(code_objects))
        query = query.where(perf_objects.c.perf_id.in_(found)).order_by(perf_objects.c.position)
        with self.engine.connect() as connection:
            for row in connection.execute(query):
                if (code := _read(row)) and row.position == len(found[row.perf_id]):
                    found[row.perf_id] += (code,)
                else:
                    damaged.setdefault(row.perf_id, row.wanted)
        return found, damaged

    def prune(self, older_than: timedelta) -> int:
        """Delete the objects that no perf-db row uses, and say how many there were."""
        used = exists().where(perf_objects.c.digest == code_objects.c.digest)
        old = code_objects.c.stored_at < datetime.now(UTC) - older_than
        with writing(self.engine) as connection:
            return connection.execute(delete(code_objects).where(old, ~used)).rowcount


def save_objects(connection: Connection, objects: Iterable[CodeObject]) -> None:
    """Add the objects that are new, and repair the stored copies of the others if they are damaged."""
    adding = insert(connection, code_objects)
    new, old = adding.excluded, code_objects.c
    upsert = adding.on_conflict_do_update(
        index_elements=["digest"],
        set_={name: new[name] for name in ("binary", "kernels", "arch")},
        where=(old.binary != new.binary)
        | (cast(old.kernels, Text) != cast(new.kernels, Text))
        | (old.arch != new.arch),
    )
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
        connection.execute(upsert, row | usage)


def _read(row: Any) -> CodeObject | None:
    """None if the row is damaged."""
    try:
        kernels = tuple(Resources(**use) for use in json.loads(row.kernels))
        code = CodeObject(row.binary, row.arch, kernels, row.toolchain)
        return code if code.digest == row.digest else None
    except (TypeError, ValueError):
        return None
