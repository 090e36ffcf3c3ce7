"""Opening a database, so that any number of processes may create, migrate and write it at once."""

import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from platformdirs import user_data_path
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, inspect, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, OperationalError

from finfarm.core import RefusedError
from finfarm.db import postgres_url
from finfarm.db.schema import metadata

Location = str | os.PathLike[str] | URL | None

REVISION = "0002"
"""The newest migration. A database that has it is opened without importing Alembic."""

_REVISION = text("SELECT version_num FROM alembic_version")
_BUSY_SECONDS = 60
_alembic = threading.Lock()  # Alembic keeps the running migration in module globals


def locate(location: Location) -> URL:
    """The URL for a path, a URL or a libpq string; by default FINFARM_DB, else a file in the user's data folder."""
    if isinstance(location, URL):
        return location
    name = os.fspath(location or os.environ.get("FINFARM_DB") or user_data_path("finfarm") / "finfarm.db")
    if postgres_url.is_server(name):
        url = postgres_url.parse(name)
        if url.get_backend_name() in ("postgres", "postgresql"):
            return url.set(drivername=postgres_url.DRIVER)
        if url.get_backend_name() != "sqlite":
            raise RefusedError(f"{url.get_backend_name()} is unsupported: use SQLite or PostgreSQL")
        name = url.database or ":memory:"
    if name == ":memory:":
        raise RefusedError("an SQLite database must be a file, which other processes can open too")
    return URL.create("sqlite", database=str(Path(name).expanduser().absolute()))


def for_reading(location: Location) -> URL:
    """As `locate`, but an empty temporary database stands in for a file that does not exist."""
    url = locate(location)
    return _empty_database() if (path := _path(url)) and not path.exists() else url


def describe(url: URL) -> str:
    """The location as it may be shown, with no password."""
    return str(url.database if url.get_backend_name() == "sqlite" else url.set(query={}))


def connect(url: URL) -> Engine:
    """An engine on a database that has the newest schema. Writing fails if the file or its folder is read-only."""
    try:
        return _connect_read_only(path) if (path := _path(url)) and _is_read_only(path) else _connect(url)
    except (DBAPIError, OSError, RefusedError) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise RefusedError(f"cannot open the database {describe(url)}: {cause}") from None


def connect_reader(url: URL) -> Engine:
    """An engine for quick reads of a database that is open already: no transactions, and no ping before each."""
    if (path := _path(url)) and _is_read_only(path):
        return connect(url)
    timeouts = {"timeout": _BUSY_SECONDS} if path else {"connect_timeout": 2, "tcp_user_timeout": 10_000}
    return create_engine(url, connect_args=timeouts, isolation_level="AUTOCOMMIT")


@contextmanager
def writing(engine: Engine) -> Iterator[Connection]:
    """A transaction that may read before it writes. On SQLite it first waits for the write lock."""
    with engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield connection


@contextmanager
def writing_alone(engine: Engine, name: bytes) -> Iterator[Connection]:
    """A transaction that no other of the same name, of at most 7 bytes, overlaps."""
    with writing(engine) as connection:
        if engine.name == "postgresql":
            connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": int.from_bytes(name)})
        yield connection


def configure_postgres(engine: Engine, **settings: object) -> None:
    """Give every connection these settings, if the database is PostgreSQL."""
    if engine.name == "postgresql":

        @event.listens_for(engine, "connect")
        def configure(connection: Any, _: Any) -> None:
            for name, value in settings.items():
                connection.execute("SELECT set_config(%s, %s, false)", (name, str(value)))
            connection.commit()

        engine.dispose()  # the connections that are open lack them


def insert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def _path(url: URL) -> Path | None:
    return Path(str(url.database)) if url.get_backend_name() == "sqlite" else None


def _connect(url: URL) -> Engine:
    if path := _path(url):
        path.parent.mkdir(parents=True, exist_ok=True)
        engine = create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, max_overflow=-1)
        event.listen(engine, "connect", _configure_sqlite)
    else:
        engine = create_engine(url, pool_pre_ping=True)
    try:
        _migrate(engine)
    except BaseException:
        engine.dispose()
        raise
    return engine


def _is_read_only(path: Path) -> bool:
    """SQLite also writes files beside the database."""
    return path.is_file() and not (os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK))


def _connect_read_only(path: Path) -> Engine:
    """A database that must first be migrated, or recovered from its write-ahead log, is read from a copy."""
    engine = _read_only_engine(path := path.resolve())
    with suppress(OperationalError), engine.connect() as connection:
        if connection.scalar(_REVISION) == REVISION:
            return engine
    engine.dispose()
    copy = Path(_temporary_folder().name, uuid4().hex)
    shutil.copyfile(path, copy)
    with suppress(FileNotFoundError):
        shutil.copyfile(f"{path}-wal", f"{copy}-wal")
    _connect(locate(copy)).dispose()
    return _read_only_engine(copy)


def _read_only_engine(path: Path) -> Engine:
    """Where there is no write-ahead log, SQLite would create one even to read, unless the file is immutable."""
    uri = f"{path.as_uri()}?{'mode=ro' if Path(f'{path}-wal').exists() else 'mode=ro&immutable=1'}"
    return create_engine(
        locate(path),
        creator=lambda: sqlite3.connect(uri, timeout=_BUSY_SECONDS, uri=True, check_same_thread=False),
        max_overflow=-1,
    )


@cache
def _temporary_folder() -> TemporaryDirectory[str]:
    """It is deleted when the process ends."""
    return TemporaryDirectory(prefix="finfarm-")


@cache
def _empty_database() -> URL:
    """Built without Alembic, which takes longer to import than a `find` to answer."""
    url = locate(Path(_temporary_folder().name, "empty.db"))
    engine = create_engine(url)
    event.listen(engine, "connect", _configure_sqlite)
    with writing(engine) as connection:
        metadata.create_all(connection)
        connection.execute(text(f"CREATE TABLE alembic_version AS SELECT '{REVISION}' AS version_num"))
    engine.dispose()
    return url


def _configure_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA cache_size = -32768")  # KiB: enough for the problems that a prediction scans


def _use_wal(connection: Connection) -> None:
    """Where two connections switch a file at once, SQLite fails one instead of making it wait."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            return
        except OperationalError as error:
            if "locked" not in str(error.orig) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _migrate(engine: Engine) -> None:
    with engine.connect() as connection:
        tables = inspect(connection).get_table_names()
        if "alembic_version" not in tables and "perf_db" in tables:
            raise RefusedError("another program made it; `finfarm import` reads MIOpen's")
        if engine.name == "sqlite":
            _use_wal(connection)
        if "alembic_version" in tables and connection.scalar(_REVISION) == REVISION:
            return

    from alembic.command import upgrade
    from alembic.config import Config
    from alembic.util import CommandError

    with _alembic, writing_alone(engine, b"finfarm") as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "finfarm.db:migrations")
        try:
            upgrade(config, "head")
        except CommandError as error:
            raise RefusedError(f"a newer finfarm or another program made it ({error})") from None
