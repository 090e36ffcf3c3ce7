from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import inf, nan

import pytest

from finfarm.core import RefusedError, Target
from finfarm.db import Store
from finfarm.jobs.tune.tuner import Options
from finfarm.tuning.records import Measurement, Verdict
from tests.simulation import GLANCE, Card, Toy, conv

EVERYTHING = Options(inf)


def test_every_candidate_is_stored_with_its_verdict(tuner):
    tuner.evaluator.wrong = lambda solver, tile: (solver, tile) == ("Atomic", 8)
    result = tuner.tune(conv(), EVERYTHING)
    assert (result.source, result.device.arch, result.device.num_cu) == ("measured", "gfx942", 304)
    assert (result.best.solver, result.best.time_ms, result.failure()) == ("Atomic", 1.1, None)
    assert result.floor_ms == tuner.evaluator.floor_ms(conv().problem)
    *passed, failed = result.candidates
    assert [each.time_ms for each in passed] == sorted(each.time_ms for each in passed)
    assert len(passed) == 14
    assert (failed.verdict, failed.time_ms, failed.evidence) == ("wrong_result", None, "y[0] is 1, not 2")


def test_a_problem_with_no_verified_kernel_fails(tuner):
    tuner.evaluator.wrong = lambda solver, tile: True
    result = tuner.tune(conv(), Options(GLANCE))
    assert result.best is None
    assert "15 wrong_result" in result.failure()


def test_a_repeated_request_compiles_and_launches_nothing(tuner):
    first = tuner.tune(conv(), Options(GLANCE))
    tuner.pool.compiled.clear()
    tuner.evaluator.tried.clear()
    assert tuner.tune(conv(), Options(GLANCE)) == first
    assert tuner.pool.compiled == tuner.evaluator.tried == []


def test_a_larger_budget_goes_on_from_the_stored_rows(tuner):
    assert len(tuner.tune(conv(), Options(GLANCE)).candidates) == 3
    assert tuner.tune(conv(), EVERYTHING).best.params == {"tile": 8}
    assert len(tuner.evaluator.tried) == len(set(tuner.evaluator.tried)) == 15


@pytest.mark.parametrize("budget", [GLANCE, 100, inf])
def test_a_failure_with_an_outside_cause_is_tried_again(tuner, monkeypatch, budget):
    card, honest = tuner.evaluator, tuner.evaluator.evaluate
    card.wrong = lambda solver, tile: (solver, tile) == ("Plain", 2)

    def crowded(problem, plan, *rest):
        if plan.deterministic or dict(plan.builds[0].defines)["TILE"] != 8:
            return honest(problem, plan, *rest)
        return Measurement(Verdict.PRUNED, evidence="the device ran out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(card, "evaluate", crowded)
        first = tuner.tune(conv(), EVERYTHING)
    assert first.best.time_ms == 1.1 and "outside cause" in first.notes[0]

    card.tried.clear()
    second = tuner.tune(conv(), Options(budget))
    assert (second.best.time_ms, second.notes) == (1, [])
    assert set(tuner.stored(conv(), EVERYTHING).tuning.budgets.values()) == {inf}
    assert tuner.tune(conv(), EVERYTHING) == second
    assert card.tried == [(16, "Atomic", 8)]


def test_any_other_failure_is_tried_again_only_on_request(tuner):
    tuner.evaluator.wrong = lambda solver, tile: (solver, tile) == ("Atomic", 8)
    tuner.tune(conv(), EVERYTHING)
    tuner.evaluator.wrong = lambda solver, tile: False
    assert tuner.tune(conv(), EVERYTHING).best.time_ms == 1.1
    assert tuner.tune(conv(), Options(GLANCE, retry=True)).best.time_ms == 1
    assert tuner.evaluator.tried[15:] == [(16, "Atomic", 8)]


def test_a_refusal_says_why_each_solver_asked_for_declines(tuner, toys):
    toys["Plain"].why_not = lambda problem, target: "too wide"
    with pytest.raises(RefusedError, match=r"^no solver applies; Plain: too wide$"):
        tuner.tune(conv(), Options(1, ("Plain",)))


def test_an_exhaustive_search_follows_a_space_that_grew(tuner, toys):
    tuner.tune(conv(), EVERYTHING)
    toys["Plain"].space = lambda problem, target: [{"tile": 8}, {"tile": 12}]
    for _ in range(2):
        tuner.tune(conv(), EVERYTHING)
    assert tuner.evaluator.tried[15:] == [(16, "Plain", 12)]


def test_each_solver_has_its_own_account(tuner, toys):
    assert tuner.tune(conv(), Options(inf, ("Plain",))).best.solver == "Plain"
    assert tuner.tune(conv(), EVERYTHING).best.solver == "Atomic"
    assert tuner.tune(conv(), Options(inf, ("Plain",))).best.solver == "Plain"
    toys["Toy"] = Toy()
    tuner.tune(conv(), EVERYTHING)
    assert len(tuner.evaluator.tried) == len(set(tuner.evaluator.tried)) == 20


def test_a_search_starts_from_a_neighbours_winner(tuner):
    tuner.tune(conv(c=64), EVERYTHING)
    assert tuner.tune(conv(c=64, n=4), Options(GLANCE)).best.params == {"tile": 32}
    tuner.evaluator.tried.clear()
    tuner.tune(conv(c=16), Options(GLANCE))
    assert tuner.evaluator.tried[0] == (16, "Atomic", 16)  # 32 is not valid here


def test_an_interrupt_keeps_what_was_measured(tuner):
    def interrupt(outcome):
        if len(tuner.evaluator.tried) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tuner.tune(conv(), EVERYTHING, interrupt)
    assert len(tuner.stored(conv(), EVERYTHING).fresh) == 4
    tuner.tune(conv(), EVERYTHING, lambda outcome: outcome or pytest.fail("the claim was not released"))
    assert len(tuner.evaluator.tried) == 15


def test_many_clients_asking_at_once_tune_once(tuner, database):
    def client(_):
        with Store(database) as store:
            return replace(tuner, store=store).tune(conv(), EVERYTHING)

    with ThreadPoolExecutor(32) as clients:
        first, *others = clients.map(client, range(32))
    assert others == [first] * 31
    assert len(tuner.evaluator.tried) == len(first.candidates) == 15


def test_a_changed_kernel_is_redone_alone_and_its_old_winner_first(tuner, toys):
    tuner.tune(conv(), EVERYTHING)
    toys["Scratch"].version = 2
    tuner.evaluator.tried.clear()
    result = tuner.tune(conv(), Options(GLANCE))
    assert tuner.evaluator.tried[0] == (16, "Scratch", 8)
    assert {solver for _, solver, _ in tuner.evaluator.tried} == {"Scratch"}
    assert len(result.candidates) == 10 + len(tuner.evaluator.tried)
    assert tuner.stored(conv(), EVERYTHING).stale == []


def test_a_newer_toolchain_is_only_a_note(tuner):
    tuner.tune(conv(), EVERYTHING)
    tuner.pool.compiler.toolchain = "cc 2"
    [note] = tuner.tune(conv(), EVERYTHING).notes
    assert "cc 1" in note and "cc 2" in note
    assert len(tuner.evaluator.tried) == 15


def test_cards_are_kept_apart(tuner):
    tuner.tune(conv(), EVERYTHING)
    for card in (Card(num_cu=228), Card(name="Another model")):
        replace(tuner, evaluator=card).tune(conv(), EVERYTHING)
        assert len(card.tried) == 15


def test_another_arch_is_refused_before_any_compile(tuner):
    with pytest.raises(RefusedError, match=r"gfx908.*gfx942"):
        tuner.tune(replace(conv(), target=Target.parse("gfx908")), EVERYTHING)
    with pytest.raises(RefusedError, match=r"228.*304"):
        tuner.require(None, 228)
    tuner.require("gfx942:xnack-", 304)
    assert tuner.pool.compiled == tuner.store.tunings() == []


@pytest.mark.parametrize("budget", [0, -1, nan])
def test_a_budget_must_be_positive(budget):
    with pytest.raises(RefusedError, match="budget"):
        Options(budget)
