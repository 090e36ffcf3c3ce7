from finfarm.core import TARGETS
from finfarm.formats import Request
from finfarm.jobs.find.lookup import Limits, choose, find
from finfarm.solvers import registry
from tests.jobs.miopen import ALGORITHM, FDB, PERFDB, PROBLEM, dump, load
from tests.samples import CONV_KEY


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
    assert find(store, request, Limits(deterministic=True)).source == "predicted"
    assert find(store, Request(PROBLEM, target=TARGETS["gfx90a"])).source == "predicted"
    assert all(each.solver in registry() for each in choose(store, PROBLEM, request.target).candidates)


def test_pages_filter_by_whole_solver_names(store):
    load(store, FDB), load(store, PERFDB)
    counts = [store.imported.page(solver=name, limit=1)[0] for name in ("Fast", "Slow", "fast", "ast", "%")]
    assert counts == [2, 1, 0, 0, 0]
