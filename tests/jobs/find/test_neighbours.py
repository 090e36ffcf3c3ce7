from dataclasses import replace
from math import inf

from finfarm.core import TARGETS
from finfarm.jobs.find import neighbours
from finfarm.jobs.find.lookup import find
from finfarm.jobs.tune.tuner import Options
from tests.simulation import conv

TARGET = TARGETS["gfx942"]


def test_a_solver_with_no_row_within_the_limits_counts_as_beaten(tuner):
    tuner.tune(conv(), Options(inf))
    [example] = neighbours.examples(tuner.store, conv(n=4).problem, TARGET, 1024, deterministic=True)
    assert (example.ranking, example.beaten) == ([("Plain", {"tile": 8}, 3)], {"Atomic", "Scratch"})


def test_another_make_lends_its_solvers_ranking_but_not_its_tiles(tuner):
    tuner.tune(conv(), Options(inf))
    for arch, params in (("gfx90a", {"tile": 8}), ("sm_90", {})):
        [example] = neighbours.examples(tuner.store, conv().problem, TARGETS[arch])
        assert example.ranking[0][:2] == ("Atomic", params)


def test_shipped_winners_are_hints_and_never_measurements(tuner, store, tmp_path, monkeypatch):
    request = replace(conv(), target=TARGET)
    tuner.tune(request, Options(inf))
    assert neighbours.ship(store, tmp_path / "winners.jsonl") == 1
    [tuning] = store.tunings()
    store.forget(tuning, store.rows(tuning))
    assert find(store, request).best.params == {"tile": 1}
    monkeypatch.setattr(neighbours, "SHIPPED", tmp_path / "winners.jsonl")
    result = find(store, request)
    assert (result.source, result.best.solver, result.best.params) == ("predicted", "Atomic", {"tile": 8})
    assert result.best.time_ms is None and "shipped" in result.notes[0]
