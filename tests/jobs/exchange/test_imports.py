import sqlite3
from contextlib import closing
from dataclasses import replace

from finfarm.core import TARGETS
from finfarm.db import Store
from finfarm.formats import Request, parse_problem
from finfarm.jobs.find.lookup import Limits, choose, find
from finfarm.jobs.tune.tuner import Options
from finfarm.solvers import registry
from tests.compatibility.samples import FOLDER
from tests.jobs.miopen import ALGORITHM, FDB, PERFDB, PROBLEM, dump, load
from tests.samples import CONV_KEY
from tests.simulation import conv


def test_a_second_import_changes_nothing_and_another_file_merges(store):
    assert [(done.rows, done.changed) for _ in "12" for done in load(store, FDB).results] == [(2, 1), (2, 0)]
    assert dump(store, "fdb") == FDB
    load(store, f"{CONV_KEY}=Fast:1.0,0,{ALGORITHM}")
    assert dump(store, "fdb") == FDB.replace("1.5,64", "1.0,0")


def test_imported_rows_answer_find_but_never_run(store):
    load(store, FDB), load(store, PERFDB)
    request = Request(PROBLEM, target=TARGETS["gfx942"])
    answer = find(store, request)
    assert (answer.source, answer.best.solver, answer.best.params) == ("imported", "Fast", "-1,2")
    assert [(c.time_ms, c.verdict) for c in answer.candidates] == [(1.5, None), (2.5, None), (None, None)]
    assert "cannot run" in answer.notes[0]
    assert find(store, request, Limits(max_workspace=0)).best.solver == "Slow"
    assert find(store, request, Limits(runnable=True)).source == "predicted"
    assert find(store, request, Limits(deterministic=True)).source == "predicted"
    assert find(store, Request(PROBLEM, target=TARGETS["gfx90a"])).source == "predicted"
    assert all(each.solver in registry() for each in choose(store, PROBLEM, request.target).candidates)


def test_pages_filter_by_whole_solver_names(store):
    load(store, FDB), load(store, PERFDB)
    counts = [store.imported.page(solver=name, limit=1)[0] for name in ("Fast", "Slow", "fast", "ast", "%")]
    assert counts == [2, 1, 0, 0, 0]


def test_a_measured_answer_shows_the_imported_time_too(tuner):
    store, request = tuner.store, replace(conv(), target=TARGETS["gfx942"])
    tuner.tune(request, Options(1))
    assert find(store, request).imported is None
    load(store, FDB.replace(CONV_KEY, request.problem.key))
    answer = find(store, request)
    assert (answer.source, answer.imported.solver, answer.imported.time_ms) == ("measured", "Fast", 1.5)


def test_tf32_rows_stay_apart_from_fp32_ones(store):
    load(store, f"{FDB}{CONV_KEY}_cxTF32=Xdlops:0.5,0,{ALGORITHM}")
    load(store, PERFDB + PERFDB.replace("=Fast:-1,2", "xTF32=Xdlops:K<64, 64>"))
    answers = [
        find(store, replace(parse_problem(CONV_KEY + suffix)[0], target=TARGETS["gfx942"])).best
        for suffix in ("", "_cxTF32")
    ]
    assert [(each.solver, each.params) for each in answers] == [("Fast", "-1,2"), ("Xdlops", "K<64, 64>")]


def test_each_kind_of_bad_row_is_one_error_with_a_count(store):
    lines = [f"{CONV_KEY}=Solver{at}:0.0,0,{ALGORITHM}" for at in range(90)] + [
        "4-8=A:1",
        "4-9=A:1",
        "junk",
        FDB,
    ]
    zero, key, junk = load(store, "\n".join(lines), "gfx906_60").errors
    assert (zero.where, key.where, junk.where) == ("gfx906_60:1", "gfx906_60:91", "gfx906_60:93")
    assert "90 lines" in zero.message and key.message.endswith("(2 lines like this; also 92)")


def test_rdna_rows_that_0_1_0_stored_by_physical_units_are_found(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as old, old:
        old.executescript((FOLDER / "0.1.0.sql").read_text(encoding="utf-8"))
        for arch, num_cu, solver in (
            ("gfx1151", 40, "New"),
            ("gfx1151", 20, "Old"),
            ("gfx1100", 48, "Pairs"),
        ):
            row = (arch, CONV_KEY, num_cu, f"{solver}:1,0,{ALGORITHM}")
            old.execute("INSERT INTO imported VALUES (?, ?, ?, 'fdb', ?)", row)
    with Store(tmp_path / "old.db") as store:
        found = [find(store, Request(PROBLEM, target=TARGETS[arch])) for arch in ("gfx1151", "gfx1100")]
    assert [{each.solver for each in result.candidates} for result in found] == [{"Old", "New"}, {"Pairs"}]
