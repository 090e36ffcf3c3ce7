"""Whether the database answers, and whether its disk has room."""

import errno
from pathlib import Path
from tempfile import TemporaryFile

from sqlalchemy import Engine, select
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from finfarm.db.farm.tables import farm

DATABASE_ERRORS = (DBAPIError, PoolTimeoutError)

# The rows do not fit in work_mem, so PostgreSQL writes them to a temporary file of about 256 KiB.
_SPILL = "DO $$ BEGIN SET LOCAL work_mem = '64kB'; PERFORM count(*) FROM generate_series(1, 20000); END $$"


def ping(engine: Engine) -> None:
    with engine.connect() as connection:
        connection.execute(select(farm.c.id))


def check_space(engine: Engine) -> None:
    """Write a temporary file on the database's disk. It takes no lock, so other writers do not delay it."""
    if engine.name == "sqlite":
        with TemporaryFile(dir=Path(str(engine.url.database)).parent) as file:
            file.write(bytes(2**18))
    else:
        with engine.connect() as connection:
            connection.exec_driver_sql(_SPILL)


def cause_of(error: BaseException) -> BaseException:
    """The driver's own error. SQLAlchemy's also quotes the statement and its parameters."""
    return (error.orig or error) if isinstance(error, DBAPIError) else error


def is_outage(error: BaseException) -> bool:
    """Whether a retry may succeed. While the database is frozen, threads time out waiting for a connection."""
    lost_connection = isinstance(error, DBAPIError) and error.connection_invalidated
    return lost_connection or isinstance(error, OperationalError | PoolTimeoutError)


def is_disk_full(error: BaseException) -> bool:
    cause = cause_of(error)
    return (
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or getattr(cause, "sqlite_errorname", None) == "SQLITE_FULL"
        or getattr(cause, "sqlstate", None) == "53100"  # PostgreSQL's disk_full
    )
