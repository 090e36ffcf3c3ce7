from finfarm.tuning.records import Measurement, Verdict
from tests.cli.commands import CONV


def test_each_failure_is_named_and_counted(finfarm, card):
    verdicts = iter([None, Measurement(Verdict.WRONG_RESULT, evidence="y[0] is 1, not 2")])
    card.verify = lambda *_: next(verdicts)
    status, report, err = finfarm("qualify", CONV, f"{CONV} -n 3", "--solver", "plain", "--json")
    assert (status, report["results"]) == (1, [{"solver": "Plain", "passed": 1, "failed": 1}])
    assert "-n 3" in report["errors"][0]["where"] and err.count("y[0] is 1, not 2") == 1


def test_checking_nothing_is_no_pass(finfarm, card, toys, monkeypatch):
    monkeypatch.setattr("finfarm.tuning.sweep.MAX_DRAWS", 10)
    toys["Plain"].why_not = lambda problem, target: "it needs another chip"
    status, _, err = finfarm("qualify", "--solver", "Plain")
    assert status == 2 and "nothing was checked" in err
