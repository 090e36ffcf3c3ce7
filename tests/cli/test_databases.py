"""Slips in naming a database."""

import os
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import update

from finfarm.db import Store
from finfarm.db.schema import problems
from tests.cli.commands import CONV
from tests.compatibility.samples import FOLDER
from tests.jobs.miopen import FDB
from tests.samples import CONV_KEY

FIND = ("find", CONV_KEY, "--arch", "gfx906")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (FIND, 0),
        (("campaigns",), 0),
        (("campaigns", "--serve", "may"), 2),
        (("export", "--format", "csv", "--out", "-"), 2),
        (("diff", "may", "june"), 2),
        (("diff", "sqlite:///a.db", "sqlite:///b.db"), 2),
    ],
)
def test_reading_creates_no_database(finfarm, tmp_path, arguments, status):
    got, _, err = finfarm(*arguments, "--db", "typo/my.db")
    assert (got, list(tmp_path.iterdir())) == (status, []) and "does not exist" in err


@pytest.mark.parametrize("released", [False, True])
def test_a_read_only_database_opens_and_stays_as_it_is(finfarm, tmp_path, monkeypatch, released):
    (mount := tmp_path / "mount").mkdir()
    (tmp_path / "gfx906_60.txt").write_text(FDB)
    if released:
        with closing(sqlite3.connect(mount / "a.db")) as connection:
            connection.executescript((FOLDER / "0.1.0.sql").read_text(encoding="utf-8"))
    else:
        finfarm("import", "gfx906_60.txt", "--db", mount / "a.db")
    before = (mount / "a.db").read_bytes()
    access = os.access  # root may write whatever the permissions say
    monkeypatch.setattr(os, "access", lambda path, mode: "mount" not in str(path) and access(path, mode))
    assert finfarm(*FIND, "--db", mount / "a.db", "--json")[1]["results"][0]["source"] == "imported"
    status, _, err = finfarm("import", "gfx906_60.txt", "--arch", "gfx942", "--db", mount / "a.db")
    assert status == 2 and "readonly" in err
    assert [(path.name, path.read_bytes()) for path in mount.iterdir()] == [("a.db", before)]


@pytest.mark.parametrize(
    "name",
    [
        "host={socket} user=me password=hun@ter2 dbname=farm",
        "password='hun ter2' host={socket}",
        "host={socket} password=hun ter2",
        "Host=db;Password=hunter2",
        "host=db;password=hunter2",
        "postgresql://me:hun@ter2@/farm?host={socket}",
        "postgresql://me:hun/?#@:ter2@/farm?host={socket}&password=hun@ter2",
        "postgresql:/me:hunter2@db/farm",
        "me:hunter2@db/farm",
    ],
)
def test_a_connection_string_is_no_files_name_and_its_password_is_not_shown(finfarm, tmp_path, name):
    name = name.format(socket=tmp_path)
    for arguments in (
        ("import", "-", "--db", name),
        ("diff", name, name),
        ("diff", "--db", "host=a", "password=ter2"),
    ):
        status, out, err = finfarm(*arguments)
        assert status == 2 and "hun" not in out + err and "ter2" not in out + err
    assert not list(tmp_path.iterdir())


def test_rows_of_an_operation_that_is_not_installed_are_listed_or_reported(finfarm, card, tmp_path):
    for campaign in ("may", "june"):
        key = finfarm("tune", CONV, "--campaign", campaign, "--json")[1]["results"][0]["key"]
    with Store() as store, store.write() as connection:
        definition = connection.scalar(problems.select().with_only_columns(problems.c.definition))
        connection.execute(update(problems).values(definition=definition | {"operation": "gone"}))
    assert [each["tunings"] for each in finfarm("campaigns", "--json")[1]["campaigns"]] == [1, 1]
    assert [each["key"] for each in finfarm("diff", "may", "june", "--json")[1]["results"]] == [key]
    for form in ("fdb", "perfdb", "csv", "bundle"):
        _, report, _ = finfarm("export", "--format", form, "--out", "a", "--campaign", "may", "--json")
        assert (
            report["errors"][0]["where"] == key and "gone is not installed" in report["errors"][0]["message"]
        )
    (tmp_path / "gfx942130.txt").write_text(FDB)
    finfarm("import", "gfx942130.txt")
    finfarm("campaigns", "--serve", "may")
    assert finfarm("find", CONV.replace("-n 2", "-n 4"), "--arch", "gfx942")[0] == 0
    status, out, err = finfarm("export", "--format", "fdb", "--out", "-")
    assert (status, out) == (1, FDB) and "not installed" in err
