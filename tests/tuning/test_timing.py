from itertools import chain, repeat
from random import Random

import pytest

from finfarm.tuning import timing


def sampler(true_ms, random, first=1.0):
    factors = chain([first], repeat(1.0))
    return lambda: true_ms * next(factors) * random.uniform(1, 1.02)


@pytest.mark.parametrize("seed", range(10))
def test_a_slow_first_sample_does_not_cost_the_best_its_place(seed):
    random = Random(seed)
    best, second = (
        timing.measure(sampler(1.0, random, first=3), best_ms=1.05),
        timing.measure(sampler(1.05, random)),
    )
    assert best.time_ms < second.time_ms
    best, second = timing.race([sampler(1.0, random, first=3), sampler(1.05, random)])
    assert best.time_ms < second.time_ms


@pytest.mark.parametrize("broken", [0.0, -1.0, float("nan"), float("inf")])
def test_a_broken_timer_gives_no_time(broken):
    samples = chain([1.0, broken], repeat(1.0))
    found = timing.measure(lambda: next(samples))
    assert (found.verdict, found.time_ms) == ("crashed", None)


def test_a_drifting_clock_falls_on_all_finalists_alike():
    clock = iter(1 + 0.01 * tick for tick in range(100))
    slower, faster = timing.race([lambda: 1.03 * next(clock), lambda: next(clock)])
    assert faster.time_ms < slower.time_ms
