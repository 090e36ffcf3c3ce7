import shutil
import time
from dataclasses import replace

import pytest
from sqlalchemy import update

from finfarm.backends.base import DeviceInfo
from finfarm.db.schema import perf_db
from finfarm.jobs import staleness
from finfarm.jobs.find import find
from finfarm.jobs.tune import Options, take_stock
from finfarm.problems import TARGETS
from finfarm.solvers import registry
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict
from tests.simulation import conv

TARGET = TARGETS["gfx942"]
REQUEST = replace(conv(), target=TARGET)


@pytest.fixture(autouse=True)
def start(tmp_path, monkeypatch):
    """Acts as if a new process had imported a copy of finfarm's files, and gives their folder."""
    root = tmp_path / "finfarm"
    for package in ("solvers", "kernels"):
        shutil.copytree(staleness._ROOT / package, root / package)
    monkeypatch.setattr(staleness, "_ROOT", root)

    def start():
        monkeypatch.setattr(staleness, "IMPORTED_AT", time.time())
        staleness._edition.cache_clear()
        return root

    start()
    yield start
    staleness._edition.cache_clear()


@pytest.fixture
def tuning(store):
    solver, problem = registry()["ConvDirect"], REQUEST.problem
    params = solver.space(problem, TARGET)[0]
    candidate = Candidate(solver.name, params, solver.plan(problem, TARGET, params))
    tuning = store.tuning(problem, DeviceInfo(TARGET, "made up", "", 1, 1, 1))
    store.record(tuning, Outcome(candidate, Measurement(Verdict.OK, 1)))
    return tuning


@pytest.fixture
def plans(store, monkeypatch):
    """Asks for the measured answer, and gives the number of rows that were planned for it."""

    def plans():
        revived, revive = [], staleness.revive
        with monkeypatch.context() as patch:
            patch.setattr(staleness, "revive", lambda *arguments: revived.append(1) or revive(*arguments))
            assert find(store, REQUEST).source == "measured"
        return len(revived)

    return plans


def test_a_sealed_row_is_not_planned_again(store, tuning, plans, start):
    assert plans() == 1
    take_stock(store, tuning)
    start()
    assert plans() == 0


@pytest.mark.parametrize("file", ["kernels/prelude/common.h", "solvers/base.py", "solvers/conv/new.py"])
def test_any_edit_breaks_the_seal_until_the_next_tuning(store, tuning, plans, start, file):
    take_stock(store, tuning)
    (start() / file).write_text("edited")
    start()
    assert plans() == 1
    take_stock(store, tuning)
    assert plans() == 0


def test_a_process_whose_files_were_touched_seals_nothing(store, tuning, plans, start, monkeypatch):
    file = start() / "solvers/base.py"
    file.write_bytes(file.read_bytes())
    monkeypatch.setattr(staleness, "IMPORTED_AT", file.stat().st_ctime)
    take_stock(store, tuning)
    assert plans() == 1


@pytest.mark.parametrize(
    "change", [{"fingerprint": "older"}, {"workspace": 8}, {"deterministic": False}, {"params": "{}"}]
)
def test_a_seal_holds_only_for_the_row_as_it_was(store, tuning, change):
    take_stock(store, tuning)
    with store.write() as connection:
        connection.execute(update(perf_db).values(change))
    assert find(store, REQUEST).source == "predicted"


def test_a_plugins_rows_are_always_planned(tuner, plans):
    tuner.tune(conv(), Options())
    assert plans() == 3
