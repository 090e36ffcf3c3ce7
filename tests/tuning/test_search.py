"""The search loop on a simulated card, with a clock that only the card's work advances."""

from concurrent.futures import Future
from dataclasses import replace
from math import inf
from types import SimpleNamespace

import pytest

from finfarm.backends.base import CompileError, Resources
from finfarm.tuning import share
from finfarm.tuning.records import Measurement, Verdict
from finfarm.tuning.search import PATIENCE, SPILL_LIMIT, search
from tests.simulation import GLANCE, Card, Pool, conv

PROBLEM = conv(c=128).problem  # 8 tiles for each of 3 solvers; Atomic with a tile of 64 is the fastest
DEFAULTS = {("Plain", 1), ("Scratch", 1), ("Atomic", 1)}


def name(outcome):
    return outcome.candidate.solver, outcome.candidate.params["tile"]


def macros(build):
    return dict(build.defines)["SOLVER"], dict(build.defines)["TILE"]


def final(outcomes):
    return {name(outcome): outcome.measurement for outcome in outcomes}


def winner(outcomes):
    times = final(outcomes)
    return min(times, key=lambda each: times[each].time_ms or inf)


class TimedCard(Card):
    """Each evaluation takes a second."""

    def seconds(self):
        return len(self.tried)


class OddPool(Pool):
    """Builds in `broken` do not compile, and those in `spills` spill that many bytes."""

    def __init__(self):
        super().__init__(SimpleNamespace(toolchain="cc 1"))
        self.broken, self.spills = set(), {}

    def submit(self, build, target):
        code, future = super().submit(build, target).result(), Future()
        if macros(build) in self.broken:
            future.set_exception(CompileError("expected a ;"))
        else:
            used = Resources("toy", 24, 512, self.spills.get(macros(build), 0))
            future.set_result(replace(code, kernels=(used,)))
        return future


@pytest.fixture
def pool():
    return OddPool()


@pytest.fixture
def card(toys, monkeypatch):
    card = TimedCard()
    monkeypatch.setattr(share, "monotonic", card.seconds)
    return card


def test_an_exhaustive_search_tries_each_candidate_once(pool, card):
    outcomes = list(search(PROBLEM, pool, card, budget=inf))
    assert len(card.tried) == len(set(card.tried)) == 24
    assert winner(outcomes) == ("Atomic", 64)


def test_hints_and_defaults_are_tried_whatever_the_budget(pool, card):
    hints = [("Scratch", {"tile": 32}), ("Scratch", {"tile": 3}), ("Gone", {"tile": 1})]
    outcomes = list(search(PROBLEM, pool, card, budget=GLANCE, hints=hints))
    assert name(outcomes[0]) == ("Scratch", 32)
    assert final(outcomes).keys() == {("Scratch", 32), *DEFAULTS}


def test_a_fallback_is_timed_last(pool, card, toys):
    toys["Plain"].precedence, toys["Atomic"].precedence = -1, 1
    list(search(PROBLEM, pool, card, budget=GLANCE))
    assert [solver for _, solver, _ in card.tried] == ["Atomic", "Scratch", "Plain"]


def test_a_budget_is_kept_and_goes_to_the_leading_solver(pool, card):
    outcomes = list(search(PROBLEM, pool, card, budget=12))
    assert 10 <= card.seconds() <= 14
    assert len(pool.compiled) == len(card.tried)
    assert winner(outcomes) == ("Atomic", 64)


def test_the_search_outlasts_its_budget_until_something_verifies(pool, card):
    card.wrong = lambda solver, tile: (solver, tile) != ("Plain", 16)
    assert winner(search(PROBLEM, pool, card, budget=GLANCE)) == ("Plain", 16)


def test_a_later_search_continues_from_what_is_known(pool, card):
    known = list(search(PROBLEM, pool, card, budget=6))
    known += search(PROBLEM, pool, card, budget=inf, known=known)
    assert len(card.tried) == len(set(card.tried)) == 24
    assert list(search(PROBLEM, pool, card, budget=inf, known=known)) == []


def test_a_build_that_fails_or_spills_never_reaches_the_device(pool, card):
    pool.broken = {("Plain", 4)}
    pool.spills = {("Plain", 8): SPILL_LIMIT + 1, ("Plain", 16): SPILL_LIMIT, ("Atomic", 1): 4096}
    found = final(search(PROBLEM, pool, card, budget=inf))
    assert {each: m.verdict for each, m in found.items() if not m.time_ms} == {
        ("Plain", 4): Verdict.COMPILE_ERROR,
        ("Plain", 8): Verdict.PRUNED,
    }
    assert len(card.tried) == 22


def test_a_plan_that_leaves_the_device_idle_is_not_compiled(pool, card, toys):
    narrow = toys["Atomic"].plan

    def wide(*args):
        plan = narrow(*args)
        return replace(plan, steps=(replace(plan.steps[0], grid=(19, 16, 1)),))

    toys["Atomic"].plan, card.floor_ms = wide, lambda problem: 0.5
    found = final(search(PROBLEM, pool, card, budget=inf))
    timed = {each for each, measurement in found.items() if measurement.time_ms}
    assert timed == {macros(build) for build in pool.compiled}
    assert timed == DEFAULTS | {("Atomic", 2**power) for power in range(8)}
    assert found["Plain", 64] == Measurement(Verdict.PRUNED, evidence="it occupies 1 of 304 compute units")


def test_a_lucky_first_time_does_not_win(pool, card):
    honest = card.evaluate

    def evaluate(problem, plan, *rest):
        measurement = honest(problem, plan, *rest)
        return replace(measurement, time_ms=0.1) if macros(plan.builds[0]) == ("Plain", 2) else measurement

    card.evaluate = evaluate
    assert winner(search(PROBLEM, pool, card, budget=inf)) == ("Atomic", 64)


def test_a_finalist_that_fails_its_second_check_does_not_win(pool, card):
    card.wrong = lambda solver, tile: (solver, tile) == ("Atomic", 64) and bool(raced)
    race, raced = card.race, []
    card.race = lambda *args: raced.append(True) or race(*args)
    outcomes = list(search(PROBLEM, pool, card, budget=inf))
    assert final(outcomes)["Atomic", 64].verdict is Verdict.WRONG_RESULT
    assert winner(outcomes) in {("Atomic", 32), ("Atomic", 128)}


def test_the_best_for_each_kind_of_request_is_raced(pool, card):
    raced = list(search(PROBLEM, pool, card, budget=inf))[24:]
    assert {("Atomic", 64), ("Scratch", 64), ("Plain", 64)} <= set(map(name, raced))


def test_a_fallback_waits_for_a_time_and_is_skipped_if_it_cannot_come_near(pool, card, toys, monkeypatch):
    monkeypatch.setattr(type(toys["Plain"]), "precedence", -1, raising=False)
    assert final(search(PROBLEM, pool, card, budget=GLANCE))["Plain", 1].verdict == Verdict.OK
    card.info, card.floor_ms = replace(card.info, clock_hz=1.0), lambda problem: 1e-6
    found = final(search(PROBLEM, pool, card, budget=GLANCE))
    assert found["Plain", 1].verdict == Verdict.PRUNED
    assert "fallback" in found["Plain", 1].evidence


def test_a_search_ends_early_when_nothing_improves(pool, toys):
    card = Card()
    hints = [("Atomic", {"tile": 64})]
    assert winner(search(PROBLEM, pool, card, budget=4, hints=hints)) == ("Atomic", 64)
    assert len(card.tried) == 4 + 4 * PATIENCE


def test_a_kernel_as_fast_as_a_copy_ends_the_search(pool, toys):
    card = Card()
    card.bandwidth = 1e3 * PROBLEM.traffic
    list(search(PROBLEM, pool, card, budget=100, hints=[("Atomic", {"tile": 64})]))
    assert len(card.tried) == 4


def test_a_kernel_that_beats_the_arithmetic_floor_does_not(pool, toys):
    card = Card()
    card.floor_ms = lambda problem: 2.0
    tried = final(search(PROBLEM, pool, card, budget=100, hints=[("Atomic", {"tile": 64})]))
    assert len(tried) == 24


@pytest.mark.parametrize(("arch", "gain"), [("sm_90", 8), ("gfx942", 4), ("gfx90a", 1), ("sm_75", 1)])
def test_the_floor_of_tf32_is_that_of_the_matrix_cores(arch, gain):
    card = Card(arch)
    card.bandwidth = inf
    assert card.floor_ms(PROBLEM) == pytest.approx(gain * card.floor_ms(replace(PROBLEM, tf32=True)))


def test_searches_that_share_the_machine_each_get_their_whole_budget(card):
    shared = share.Share()
    with shared.joined(), shared.joined():
        card.tried += [None] * 6
    card.tried += [None]
    assert shared.seconds() == 4
