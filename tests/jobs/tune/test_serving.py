"""Only a kernel that has passed every trial is served."""

from dataclasses import replace
from math import inf

import pytest
from sqlalchemy import update

from finfarm.db.schema import perf_db
from finfarm.formats import Reading
from finfarm.jobs.exchange.bundling import pack
from finfarm.jobs.find.lookup import Limits, find
from finfarm.jobs.tune.tuner import Options
from finfarm.jobs.tune.workload import Workload
from tests.simulation import GLANCE, conv


def found(tuner, **limits):
    return find(tuner.store, replace(conv(), target=tuner.evaluator.info.target), Limits(**limits))


def named(kernel):
    return kernel.solver, kernel.params["tile"], kernel.verified


def test_the_next_in_line_stands_in_for_each_leader_that_fails(tuner):
    tuner.evaluator.subtly_wrong = lambda solver, tile: tile == 8
    result = tuner.tune(conv(), Options(inf))
    assert named(result.best) == ("Atomic", 4, "full")
    assert [each.verdict for each in result.candidates if each.params["tile"] == 8] == ["wrong_result"] * 3
    assert [named(each)[1:] for each in found(tuner).candidates] == [(4, "full")] * 3
    assert named(found(tuner, deterministic=True).best) == ("Scratch", 4, "full")
    assert named(found(tuner, max_workspace=0).best) == ("Plain", 4, "full")


def test_a_slower_kernel_with_less_workspace_has_every_trial(tuner, toys):
    plan = toys["Atomic"].plan
    toys["Atomic"].plan = lambda *args: replace(plan(*args), workspace=100 * args[-1]["tile"])
    tuner.tune(conv(), Options(inf))
    assert named(found(tuner, max_workspace=250).best) == ("Atomic", 2, "full")


def test_the_search_goes_on_when_all_that_it_had_found_fails(tuner):
    tuner.evaluator.subtly_wrong = lambda solver, tile: (solver, tile) != ("Plain", 16)
    assert named(tuner.tune(conv(), Options(GLANCE)).best) == ("Plain", 16, "full")


def test_an_interrupted_search_serves_nothing_until_it_is_finished(tuner):
    def watch(outcome):
        if len(tuner.evaluator.tried) == 15:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tuner.tune(conv(), Options(inf), watch)
    for limits in ({}, {"max_workspace": 0}):
        assert found(tuner, **limits).source == "predicted"
    assert pack(tuner.store, tuner.store.tunings()) is None
    assert (
        named(tuner.tune(conv(), Options(GLANCE)).best) == named(found(tuner).best) == ("Atomic", 8, "full")
    )
    assert len(tuner.evaluator.tried) == 15


def test_rows_of_the_old_verifier_say_so_until_they_are_renewed(tuner):
    tuner.tune(conv(), Options(inf))
    with tuner.store.write() as connection:
        connection.execute(update(perf_db).values(verified="old"))
    for result in (found(tuner), tuner.tune(conv(), Options(inf))):
        assert named(result.best) == ("Atomic", 8, "old")
        assert "tune --stale" in result.notes[0]

    tuner.evaluator.subtly_wrong = lambda solver, tile: (solver, tile) == ("Atomic", 8)
    for renewed in (1, 0):
        work = Workload(tuner, Options())
        work.renew(Reading([conv()]), None)
        assert len(work.report.results) == renewed
    assert (named(found(tuner).best), found(tuner).notes) == (("Atomic", 4, "full"), [])
    assert len(tuner.evaluator.tried) == 15


def test_the_result_says_that_nan_spreads(tuner, toys):
    plan = toys["Atomic"].plan
    toys["Atomic"].plan = lambda *args: replace(plan(*args), spreads_nan=True)
    for result in (tuner.tune(conv(), Options(GLANCE)), found(tuner)):
        assert result.best.spreads_nan and "NaN" in result.notes[0]
    assert found(tuner, deterministic=True).best.spreads_nan is False
