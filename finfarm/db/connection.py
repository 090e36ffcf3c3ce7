"""Opening a database, so that any number of processes may create, migrate and write it at once."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_data_path
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, inspect, make_url, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from finfarm.core import RefusedError

Location = str | os.PathLike[str] | URL | None

REVISION = "0002"
"""The newest migration. A database that has it is opened without importing Alembic."""

_BUSY_SECONDS = 60
_alembic = threading.Lock()  # Alembic keeps the running migration in module globals


def locate(location: Location) -> URL:
    """The URL for a path or a URL; by default FINFARM_DB, else a file in the user's data folder."""
    if isinstance(location, URL):
        return location
    name = os.fspath(location or os.environ.get("FINFARM_DB") or user_data_path("finfarm") / "finfarm.db")
    if "://" in name:
        try:
            url = make_url(name)
        except (ArgumentError, ValueError):
            raise RefusedError("the database URL is malformed; write postgresql://USER@HOST/NAME") from None
        if url.get_backend_name() in ("postgres", "postgresql"):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() != "sqlite":
            raise RefusedError(f"{url.get_backend_name()} is unsupported: use SQLite or PostgreSQL")
        name = url.database or ":memory:"
    if name == ":memory:":
        raise RefusedError("an SQLite database must be a file, which other processes can open too")
    return URL.create("sqlite", database=str(Path(name).expanduser().absolute()))


def describe(url: URL) -> str:
    """The location as it may be shown, with no password."""
    return str(url.database if url.get_backend_name() == "sqlite" else url.set(query={}))


def connect(url: URL) -> Engine:
    """An engine on a database that has the newest schema."""
    if url.get_backend_name() == "sqlite":
        engine = create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, max_overflow=-1)
        event.listen(engine, "connect", _configure_sqlite)
    else:
        engine = create_engine(url, pool_pre_ping=True)
    try:
        if engine.name == "sqlite":
            Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
        _migrate(engine)
    except (DBAPIError, OSError, RefusedError) as error:
        engine.dispose()
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise RefusedError(f"cannot open the database {describe(url)}: {cause}") from None
    return engine


def connect_reader(url: URL) -> Engine:
    """An engine for quick reads of a database that is open already: no transactions, and no ping before each."""
    waiting = {"timeout": _BUSY_SECONDS} if url.get_backend_name() == "sqlite" else {"connect_timeout": 2}
    return create_engine(url, connect_args=waiting, isolation_level="AUTOCOMMIT")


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


def insert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def _configure_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA cache_size = -32768")  # KiB: enough for the problems that a prediction scans


def _use_wal(connection: Connection) -> None:
    """Where two connections switch a file at once, SQLite turns one away instead of making it wait."""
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
        revision = text("SELECT version_num FROM alembic_version")
        if "alembic_version" in tables and connection.scalar(revision) == REVISION:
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
