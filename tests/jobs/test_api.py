"""The package's exports, with the real solvers on the real device."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import finfarm
from finfarm.jobs.find import run

POINTWISE = "conv -n 2 -c 3 -H 4 -W 5 -k 2 -y 1 -x 1 -F 1"


@pytest.fixture
def db(tmp_path):
    return tmp_path / "finfarm.db"


def integers(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)


def test_tune_then_find_then_run_the_verified_bytes(db, monkeypatch):
    assert finfarm.find(POINTWISE, db=db).results[0].source == "predicted"
    [tuned] = finfarm.tune(POINTWISE, budget=0.01, solvers="convdirect", db=db).results
    [found] = finfarm.find(POINTWISE, db=db).results
    assert (found.source, found.best) == ("measured", tuned.best)

    monkeypatch.delattr(run, "CompilePool")
    x, w = integers(2, 3, 4, 5), integers(2, 3, 1, 1)
    outputs = finfarm.run(POINTWISE, x=x, w=w, db=db)
    np.testing.assert_array_equal(outputs.pop("y"), np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0]))
    assert outputs == {}


def test_an_untuned_transposed_convolution_runs_under_the_callers_names(db):
    command = POINTWISE + " -m trans -I NHWC -O NHWC -f NHWC"
    x, w = integers(2, 3, 4, 5), integers(3, 2, 1, 1)
    y = finfarm.run(command, x=x, w=w, db=db)["y"]
    np.testing.assert_array_equal(y, np.einsum("nchw,ck->nkhw", x, w[:, :, 0, 0]))
    with pytest.raises(finfarm.RefusedError, match=r"^x must have the shape \(2, 3, 4, 5\)"):
        finfarm.run(command, x=w, w=w, db=db)


@pytest.mark.slow
def test_the_manuals_query_gives_the_winner(db):
    page = (Path(__file__).parents[2] / "docs/database.md").read_text()
    [tuned] = finfarm.tune(POINTWISE, budget=0.01, solvers=["ConvDirect", "ConvFewChannels"], db=db).results
    with closing(sqlite3.connect(db)) as connection:
        [winner] = connection.execute(page.split("```sql")[1].split("```")[0])
    assert winner[-1] == tuned.best.time_ms


def test_an_unusable_device_fails_the_whole_request(db):
    with pytest.raises(finfarm.RefusedError, match="unknown device 'gpu'"):
        finfarm.tune(POINTWISE, device="gpu", db=db)


def test_a_list_of_inputs_is_refused_with_the_remedy(db):
    with pytest.raises(finfarm.RefusedError, match=r"not list; pass several as \*inputs"):
        finfarm.tune([POINTWISE], db=db)


def test_a_chosen_solver_of_another_operation_is_named_as_the_cause(db):
    [error] = finfarm.tune(POINTWISE, solvers="BatchNormBlock", db=db).errors
    assert error.message == "no solver applies; none of those chosen is for this operation"


def test_run_takes_one_direction(db):
    with pytest.raises(finfarm.RefusedError, match="-F 1"):
        finfarm.run("conv -n 1", db=db)


def test_find_reports_a_bad_input_beside_the_good(db):
    report = finfarm.find(POINTWISE, "conv -c 2 -k 4 -g 4", arch="gfx942", num_cu=228, db=db)
    assert isinstance(report, finfarm.Report) and isinstance(report.results[0], finfarm.Result)
    assert [(result.device.arch, result.device.num_cu) for result in report.results] == [("gfx942", 228)]
    assert "groups" in report.errors[0].message


def test_other_operations_are_reported_and_reading_creates_no_database(db, caplog):
    pool = "MIOpenDriver pool -n 1 -c 2"
    assert "1 pool" in finfarm.find(pool, db=db).errors[0].message
    assert not finfarm.find(pool, POINTWISE, db=db).errors and "1 pool" in caplog.text
    finfarm.prepare(POINTWISE, db=db)
    assert not db.exists()


def test_the_package_and_the_help_import_nothing_heavy():
    code = "import sys, finfarm.cli; finfarm.cli.app(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "Usage" in loaded
    assert not {"numpy", "sqlalchemy", "pydantic", "rich", "fastapi", "httpx"} & set(loaded.split())
