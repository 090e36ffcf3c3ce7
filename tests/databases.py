"""Fixtures that give each test an empty database: SQLite, and among the slow tests PostgreSQL too."""

import os
from uuid import uuid4

import pytest
from sqlalchemy import create_engine

from finfarm.db import Store
from finfarm.db.connection import locate


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request, tmp_path):
    """The location of a database with no tables. FINFARM_TEST_POSTGRES names a server to make one on."""
    if request.param == "sqlite":
        yield str(tmp_path / "finfarm.db")
        return
    server = os.environ.get("FINFARM_TEST_POSTGRES") or pytest.skip("FINFARM_TEST_POSTGRES is not set")
    name = f"finfarm_test_{uuid4().hex}"
    engine = create_engine(locate(server), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    yield engine.url.set(database=name).render_as_string(hide_password=False)
    with engine.connect() as connection:
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
    engine.dispose()


@pytest.fixture
def store(database):
    with Store(database) as store:
        yield store
