from dataclasses import replace
from math import inf

import pytest
from sqlalchemy import update

from finfarm.core import RefusedError, Target
from finfarm.db.schema import perf_db
from finfarm.jobs.find import lookup
from finfarm.jobs.find.lookup import Limits, find
from finfarm.jobs.tune.tuner import Options
from tests.simulation import Card, conv


def ask(store, request, arch="gfx942", num_cu=304, **limits):
    return find(store, replace(request, target=Target.parse(arch, num_cu)), Limits(**limits))


def gist(result):
    return result.source, result.best.solver, result.best.params["tile"], result.best.time_ms


@pytest.fixture
def tuned(tuner):
    tuner.tune(conv(), Options(inf))
    return tuner.store


def test_the_measured_winner_and_each_solvers_best(tuned):
    result = ask(tuned, conv())
    assert gist(result) == ("measured", "Atomic", 8, 1.0)
    assert [(c.solver, c.time_ms) for c in result.candidates] == [("Atomic", 1), ("Scratch", 2), ("Plain", 3)]


@pytest.mark.parametrize(
    ("limits", "solver"),
    [
        ({"deterministic": True}, "Scratch"),
        ({"max_workspace": 0}, "Plain"),
        ({"max_workspace": 1024}, "Atomic"),
        ({"max_workspace": 1024, "deterministic": True}, "Plain"),
    ],
)
def test_limits_hold_whether_measured_or_predicted(tuned, limits, solver):
    assert gist(ask(tuned, conv(), **limits))[:3] == ("measured", solver, 8)
    assert gist(ask(tuned, conv(n=4), **limits)) == ("predicted", solver, 8, None)


def test_the_workspace_comes_from_the_solver_and_not_the_row(tuned):
    with tuned.write() as connection:
        connection.execute(update(perf_db).values(workspace=0))
    assert ask(tuned, conv(), max_workspace=0).best.solver == "Plain"


def test_limits_that_no_kernel_meets_are_refused(store, toys):
    del toys["Plain"]
    with pytest.raises(RefusedError, match="within the limits"):
        ask(store, conv(), max_workspace=0)


def test_a_sibling_cards_answer_is_a_prediction(tuned):
    result = ask(tuned, conv(), num_cu=228)
    assert gist(result) == ("predicted", "Atomic", 8, None)
    assert (result.device.num_cu, result.candidates[0].verdict) == (228, None)
    assert "304 compute units" in result.notes[0]


def test_a_prediction_names_the_solvers_close_behind(tuner, toys):
    toys["Scratch"].cost, toys["Plain"].cost = 1.2, 1.3
    tuner.tune(conv(), Options(inf))
    assert ask(tuner.store, conv(n=4)).notes[0].endswith("; close behind: Scratch")
    assert ask(tuner.store, conv(n=4), deterministic=True).notes[0].endswith("; close behind: Plain")


def test_an_arch_with_no_results_learns_from_the_most_similar(tuner):
    tuner.tune(conv(), Options(inf, ("Scratch",)))
    replace(tuner, evaluator=Card("sm_90", 132)).tune(conv(), Options(inf))
    assert gist(ask(tuner.store, conv(), "gfx950")) == ("predicted", "Scratch", 8, None)
    assert gist(ask(tuner.store, conv(), "sm_80")) == ("predicted", "Atomic", 8, None)
    assert ask(tuner.store, conv(), "cpu").notes == ["predicted from the solvers' defaults"]


def test_the_nearest_neighbour_decides(tuner):
    for c in (4, 8, 16, 32, 64, 128, 256):
        tuner.tune(conv(c), Options(inf, ("Atomic",)))
    assert [ask(tuner.store, conv(c)).best.params["tile"] for c in (5, 34, 240)] == [2, 16, 128]


def test_stale_rows_are_never_served_as_measured(tuned, toys):
    toys["Atomic"].version = 2
    assert gist(ask(tuned, conv())) == ("measured", "Scratch", 8, 2.0)
    toys["Renamed"] = type("Renamed", (type(toys.pop("Scratch")),), {})()
    assert gist(ask(tuned, conv())) == ("measured", "Plain", 8, 3.0)
    toys["Plain"].plan = lambda problem, target, params: toys["Atomic"].plan(
        problem, target, {"tile": params["width"]}
    )
    toys["Plain"].space = lambda problem, target: [{"width": 1}]
    result = ask(tuned, conv())
    assert gist(result) == ("predicted", "Atomic", 8, None)
    assert "stale" in result.notes[1]


def test_a_kernel_known_to_be_wrong_is_not_predicted(tuner):
    tuner.tune(conv(n=4), Options(inf))
    tuner.evaluator.wrong = lambda solver, tile: True
    tuner.tune(conv(), Options(inf, ("Atomic",)))
    assert gist(ask(tuner.store, conv())) == ("predicted", "Scratch", 8, None)


def test_a_campaign_is_served_only_while_it_is_marked(tuner, tuned):
    tuner.evaluator.slowdown = 0.5
    tuner.tune(conv(), Options(inf, campaign="june"))
    tuner.tune(conv(c=32), Options(inf))
    assert ask(tuned, conv()).best.time_ms == 1
    tuned.campaigns.serve("june")
    assert ask(tuned, conv()).best.time_ms == 0.5
    assert ask(tuned, conv(c=32)).source == "measured"  # what the campaign lacks shows through
    tuned.campaigns.withdraw("june")
    assert ask(tuned, conv()).best.time_ms == 1


def test_only_a_measured_or_allowed_kernel_gets_a_huge_workspace(tuned, monkeypatch):
    monkeypatch.setattr(lookup, "PREDICTED_WORKSPACE", 1)
    guess = ask(tuned, conv(n=4))
    assert guess.best.workspace == 0 and "--max-workspace" in guess.notes[-1]
    assert (
        ask(tuned, conv(n=4), max_workspace=10**6).best.solver == ask(tuned, conv()).best.solver == "Atomic"
    )
