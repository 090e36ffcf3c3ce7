from math import inf

import pytest

from finfarm.core import RefusedError
from finfarm.jobs.exchange.diff import Side, diff
from finfarm.jobs.tune.tuner import Options
from tests.simulation import conv


def test_each_kind_of_change(tuner, toys):
    def tune(c, campaign, slowdown=1.0):
        tuner.evaluator.slowdown = slowdown
        tuner.tune(conv(c), Options(inf, ("Atomic",), campaign))

    for c in (2, 4, 8, 16, 32):
        tune(c, "old")
    toys["Atomic"].version = 2
    for c, slowdown in {2: 1.1, 4: 1.02, 8: 0.8, 64: 1}.items():
        tune(c, "new", slowdown)
    tuner.evaluator.wrong = lambda solver, tile: True
    tune(16, "new")

    report = diff(Side(tuner.store, "old"), Side(tuner.store, "new"), 0.03)
    statuses = {int(change.key.split("-")[0]): change.status for change in report.results}
    assert statuses == {2: "slower", 4: "same", 8: "faster", 16: "broken", 32: "removed", 64: "added"}
    assert [error.where for error in report.errors] == [conv(16).problem.key, conv(2).problem.key]
    assert "10.0% slower" in report.errors[1].message


def test_a_change_within_the_spreads_is_noise(tuner):
    for campaign, slowdown in {"old": 1, "noisy": 1.0015, "slow": 1.003}.items():
        tuner.evaluator.slowdown = slowdown
        tuner.tune(conv(), Options(inf, campaign=campaign))
    assert not diff(Side(tuner.store, "old"), Side(tuner.store, "noisy"), 0).errors
    assert diff(Side(tuner.store, "old"), Side(tuner.store, "slow"), 0).errors


def test_nothing_in_common_is_no_pass(tuner):
    tuner.tune(conv(), Options(inf, campaign="old"))
    with pytest.raises(RefusedError, match="in common"):
        diff(Side(tuner.store, "old"), Side(tuner.store), 0.03)
