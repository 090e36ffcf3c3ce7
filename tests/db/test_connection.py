import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, text

from finfarm.core import RefusedError
from finfarm.db import Store, migrations
from finfarm.db.connection import REVISION, locate
from finfarm.db.schema import metadata
from tests.db.helpers import structure


def test_the_migration_builds_the_tables(store):
    migrated = structure(store.engine)
    metadata.drop_all(store.engine)
    assert inspect(store.engine).get_table_names() == ["alembic_version"]
    metadata.create_all(store.engine)
    assert migrated == structure(store.engine)
    assert ScriptDirectory(migrations.__path__[0]).get_current_head() == REVISION


def test_sqlite_needs_no_set_up(tmp_path):
    with Store(tmp_path / "new" / "what?#%20.db") as store, store.engine.connect() as connection:
        assert connection.scalar(text("PRAGMA journal_mode")) == "wal"
    assert (tmp_path / "new" / "what?#%20.db").exists()


def test_locations(tmp_path, monkeypatch):
    monkeypatch.setenv("FINFARM_DB", str(tmp_path / "a.db"))
    assert locate(None) == locate(tmp_path / "a.db") == locate(f"sqlite:///{tmp_path}/a.db")
    assert locate("postgres://me@127.0.0.1/farm").drivername == "postgresql+psycopg"


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        (":memory:", "must be a file"),
        ("sqlite://", "must be a file"),
        ("mysql://a/b", "mysql"),
        ("://", "URL"),
    ],
)
def test_unusable_locations_are_refused(location, cause):
    with pytest.raises(RefusedError, match=cause):
        Store(location)


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("conv -n 1\n" * 100)
    with pytest.raises(RefusedError, match="notes: file is not a database"):
        Store(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "conv -n 1\n" * 100


def test_another_programs_database_is_refused_and_left_alone(tmp_path):
    other = sqlite3.connect(tmp_path / "gfx906_60.db")
    other.execute("CREATE TABLE perf_db (solver TEXT)")
    other.close()
    before = (tmp_path / "gfx906_60.db").read_bytes()
    with pytest.raises(RefusedError, match="another program"):
        Store(tmp_path / "gfx906_60.db")
    assert (tmp_path / "gfx906_60.db").read_bytes() == before


def test_a_newer_schema_is_refused(store, database):
    with store.write() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(RefusedError, match="newer finfarm"):
        Store(database)


def test_no_password_is_shown(tmp_path):
    with pytest.raises(RefusedError, match="cannot open") as refusal:
        Store(f"postgresql://me:hunter2@/farm?host={tmp_path}&password=hunter2")
    assert "hunter2" not in str(refusal.value)


def test_threads_may_create_it_at_once(database):
    with ThreadPoolExecutor(16) as pool:
        stores = list(pool.map(Store, [database] * 16))
    for store in stores:
        assert store.tunings() == []
        store.close()


WRITER = """
import sys
from finfarm.backends.base import CodeObject
from finfarm.db import Store
print(flush=True)
sys.stdin.read()
store = Store(sys.argv[1])
for n in range(30):
    store.objects.put(f"{sys.argv[2]}-{n}", CodeObject(bytes([n]), "cpu", (), "cc"))
"""


@pytest.mark.slow
def test_processes_may_create_and_write_it_at_once(database):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, database, str(n)], **pipes) for n in range(6)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 6
    with Store(database) as store, store.engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM builds")) == 180
        assert connection.scalar(text("SELECT count(*) FROM code_objects")) == 30


@pytest.mark.parametrize(
    "name",
    [
        "host=db port=5433 user=me password='p@ss/w:rd' dbname=farm sslmode=require",
        "postgresql://me:p@ss/w:rd@db:5433/farm?sslmode=require",
        "postgresql://me@db:5433/farm?sslmode=require&password=p@ss/w:rd",
        "postgres://me:p%40ss%2Fw%3Ard@db:5433/farm?sslmode=require",
    ],
)
def test_a_server_as_people_name_it(name):
    url = locate(name)
    assert url[1:6] == ("me", "p@ss/w:rd", "db", 5433, "farm") and url.query == {"sslmode": "require"}


def test_a_file_may_have_an_equals_sign_in_its_name(tmp_path):
    for name in ("lr=0.1.db", "runs/user=me/a.db", "./host=a.db", "me@host.db"):
        assert locate(name).get_backend_name() == "sqlite"
