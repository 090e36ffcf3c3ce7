"""What each release stored must still open, whole."""

import platform
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

import finfarm
from finfarm.db import Store
from finfarm.db.connection import REVISION
from finfarm.db.schema import metadata
from finfarm.formats import parse_problem
from finfarm.runtime.bundle import VERSION
from tests.compatibility.samples import BASELINE, BATCH_NORM, CONV, FOLDER, GROUP_NORM, IMPORTED
from tests.db.helpers import structure
from tests.service.conftest import Api

CURRENT = Version(finfarm.__version__)
RELEASES = sorted(
    {*[str(CURRENT)] * (not CURRENT.is_devrelease), *(file.stem for file in FOLDER.glob("*.bundle"))}
)
SINCE_0_2 = [release for release in RELEASES if Version(release) >= Version("0.2")]
DROPPED = {"seal"}  # a cache, which no result depended on


def query(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(sql).fetchall()


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_database_opens_whole(release, tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    for path in (before, after):
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript((FOLDER / f"{release}.sql").read_text(encoding="utf-8"))

    with Store(after) as store, Store(tmp_path / "new") as new:
        assert structure(store.engine) == structure(new.engine)
        api = Api(store)
        rows = api.get("/v1/perf-db").json()["rows"]
        assert {(row["solver"], row["campaign"]) for row in rows if row["time_ms"]} == {
            ("ConvDirect", "first"),
            ("ConvDirect", ""),
            ("BatchNormSplit", ""),
            *[("GroupNormSplitDynamic", "")] * (release in SINCE_0_2),
        }
        assert [row["key"] for row in api.get("/v1/imported").json()["rows"]] == [IMPORTED]
        queued, ended = api.get("/v1/jobs").json()["jobs"]
        ended = api.get(f"/v1/jobs/{ended['id']}").json()
        assert (queued["state"], ended["state"], len(ended["errors"])) == ("queued", "succeeded", 1)
        assert ended["results"][0]["best"]["solver"] == "ConvDirect"
        assert [worker["device"]["arch"] for worker in api.get("/v1/workers").json()["workers"]] == ["cpu"]
        [served] = [tuning for tuning in store.tunings() if tuning.campaign == "first"]
        assert (served.problem, served.baseline) == (parse_problem(CONV)[0].problem, BASELINE)
        [objects] = store.objects.of_rows([store.ranking(served)[0].id]).values()
        assert objects[0].binary.startswith(b"\x7fELF")

    for table in metadata.tables:
        names = {row[1] for row in query(before, f"PRAGMA table_info({table})")} - DROPPED
        if columns := ", ".join(f'"{name}"' for name in names):
            select = f"SELECT {columns} FROM {table}"
            assert set(query(after, select)) >= set(query(before, select)), table


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundles have x86-64 code")
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_bundle_runs(release):
    bundle = finfarm.Bundle(FOLDER / f"{release}.bundle")
    x, w = np.ones((2, 4, 6, 6), np.float16), np.ones((4, 4, 3, 3), np.float16)
    assert (bundle.prepare(CONV, device="cpu")(x=x, w=w)["y"] == 36).all()

    x, ones = np.resize(np.float32([1, 3]), (2, 2, 4, 4)), np.ones(2, np.float32)
    y = bundle.prepare(BATCH_NORM, device="cpu")(x=x, scale=ones, bias=2 * ones)["y"]
    np.testing.assert_allclose(y, x, rtol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundles have x86-64 code")
@pytest.mark.parametrize("release", SINCE_0_2)
def test_a_released_bundle_runs_a_new_size_with_no_solver(release, monkeypatch):
    monkeypatch.setattr("finfarm.jobs.resizing.registry", dict)
    bundle, x = finfarm.Bundle(FOLDER / f"{release}.bundle"), np.resize(np.float32([1, 3]), (3, 4, 5, 6))
    y = bundle.prepare(GROUP_NORM.replace("-n 2 -c 4 -H 4 -W 4", "-n 3 -c 4 -H 5 -W 6"), device="cpu")(x=x)[
        "y"
    ]
    np.testing.assert_allclose(y, x == 3, rtol=1e-4)


def test_the_docs_give_this_versions_formats():
    page = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    assert f"| {CURRENT.base_version} | {REVISION} | {VERSION} |" in page
