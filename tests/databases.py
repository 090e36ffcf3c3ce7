"""Fixtures that give each test an empty database: SQLite, and among the slow tests PostgreSQL too.

FINFARM_TEST_POSTGRES names a server to make databases on.
"""

import os
import shutil
from contextlib import contextmanager
from uuid import uuid4

import pytest
from sqlalchemy import create_engine

from finfarm.db import Store
from finfarm.db.connection import locate


@contextmanager
def postgres_database(template="template1"):
    server = os.environ.get("FINFARM_TEST_POSTGRES") or pytest.skip("FINFARM_TEST_POSTGRES is not set")
    name = f"finfarm_test_{uuid4().hex}"
    engine = create_engine(locate(server), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name} TEMPLATE {template}")
        yield engine.url.set(database=name).render_as_string(hide_password=False)
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
    engine.dispose()


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    Store(path := tmp_path_factory.mktemp("template") / "finfarm.db").close()
    return path


@pytest.fixture(scope="session")
def postgres_template():
    with postgres_database() as url:
        Store(url).close()
        yield locate(url).database


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request, tmp_path):
    """The location of a database with no tables. For `store` it is a copy of a migrated one, which is quicker."""
    migrated = "store" in request.fixturenames
    if request.param == "sqlite":
        if migrated:
            shutil.copy(request.getfixturevalue("sqlite_template"), tmp_path / "finfarm.db")
        yield str(tmp_path / "finfarm.db")
    else:
        with postgres_database(
            request.getfixturevalue("postgres_template") if migrated else "template1"
        ) as url:
            yield url


@pytest.fixture
def store(database):
    with Store(database) as store:
        yield store
