import random
from statistics import median

import pytest

from benchmarks import search as replay
from finfarm.solvers.base import combinations
from finfarm.tuning.strategy import Strategy, handicaps

GRID = list(combinations(rows=[1, 2, 4, 8, 16, 32], columns=[1, 2, 4, 8, 16, 32], stages=[1, 2, 3]))


def run(strategy, tries, time_of):
    tried = []
    while len(tried) < tries and (point := strategy.propose()):
        tried.append(point)
        strategy.tell(point, time_of(*point))
    return tried


@pytest.mark.parametrize("seed", range(10))
def test_every_point_is_proposed_once_whatever_is_told(seed):
    generator = random.Random(seed)
    spaces = {name: generator.sample(GRID, generator.randint(1, 12)) for name in "abc"} | {"bare": [{}]}
    strategy = Strategy(spaces, {name: generator.random() for name in spaces})
    tried = run(strategy, 100, lambda *_: generator.choice([None, 1e-4, 1.0, 1.0, 1e4]))
    assert sorted(tried) == sorted((name, i) for name, space in spaces.items() for i in range(len(space)))


def test_a_point_that_was_claimed_or_told_is_not_proposed():
    strategy = Strategy({"a": GRID[:3]}, {"a": 0})
    assert strategy.claim(("a", 0))
    assert not strategy.claim(("a", 0))
    strategy.tell(("a", 2), 1.0)
    assert list(iter(strategy.propose, None)) == [("a", 1)]


def test_measurements_lead_to_the_best_of_a_list_in_no_order():
    def time_of(params):
        misfit = abs(params["rows"].bit_length() - 5) + abs(params["columns"].bit_length() - 2)
        return 1.15 ** (misfit + abs(params["stages"] - 2))

    found = []
    for seed in range(9):
        space = random.Random(seed).sample(GRID, len(GRID))
        tried = run(Strategy({"a": space}, {"a": 0}), 25, lambda _, i, space=space: time_of(space[i]))
        found.append(min(time_of(space[i]) for _, i in tried))
    assert median(found) == 1  # 25 tries at random would find it one time in four


def test_a_solver_that_falls_behind_gets_few_tries():
    strategy = Strategy({"slow": GRID, "fast": GRID}, {"slow": 0, "fast": 0.05})
    tried = run(strategy, 20, lambda name, _: {"slow": 2.0, "fast": 1.0}[name])
    assert sum(name == "slow" for name, _ in tried) <= 2


def test_a_blind_batch_is_shared_among_solvers_and_spares_the_fallback():
    precedences = {"fallback": -1, "general": 0, "specialist": 2}
    strategy = Strategy(dict.fromkeys(precedences, GRID), handicaps(precedences, ()))
    names = [strategy.propose()[0] for _ in range(18)]
    assert names.count("specialist") > names.count("general") > names.count("fallback") == 0


def test_a_hinted_solver_comes_before_a_specialist():
    precedences = {"fallback": -1, "general": 0, "specialist": 2}
    strategy = Strategy(dict.fromkeys(precedences, GRID), handicaps(precedences, ["general"]))
    assert strategy.defaults() == [("general", 0), ("specialist", 0), ("fallback", 0)]


@pytest.mark.parametrize("depth", [4, 18])
def test_a_tenth_of_the_recorded_candidates_comes_within_three_percent(depth):
    records = replay.read(replay.RECORDS)[replay.HALVES["development"]]
    expected_slowdowns = replay.expected_slowdowns(
        lambda *args: replay.guided(depth, *args), records, share=0.1, seeds=2
    )
    assert replay.geometric_mean(expected_slowdowns) < 1.03
