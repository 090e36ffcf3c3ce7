import getpass
import json
import platform
from pathlib import Path

import pytest

from finfarm.jobs import device_report
from finfarm.tuning.records import Measurement, Verdict
from tests.cli.commands import CONV
from tests.simulation import Card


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


@pytest.fixture
def no_baseline(monkeypatch):
    monkeypatch.setattr(device_report, "find_spec", lambda name: None)


def test_a_report_has_the_checks_and_the_tuned_sample(finfarm, card, no_baseline, monkeypatch):
    requests = device_report.sample()
    assert len(requests) == 16
    monkeypatch.setattr(device_report, "sample", lambda: requests[:3])
    status, out, err = finfarm("qualify", "--report", "card.json", "--count", 2)
    report = json.loads(Path("card.json").read_text())
    assert (status, report["device"]) == (0, {"arch": "gfx942", "num_cu": 304, "name": "Simulated"})
    assert [score["passed"] for score in report["checks"]["results"]] == [2, 2, 2]
    assert [result["best"]["solver"] for result in report["tuned"]] == ["Atomic", "Atomic"]
    assert all(len(result["candidates"]) <= 3 and result["floor_ms"] for result in report["tuned"])
    assert "Plain" in out and "PyTorch is not installed" in err
    assert f"{requests[1].problem.key} was not tuned" in err  # the toys take no batch norm
    assert not Path("finfarm.db").exists()


def test_a_report_names_no_user_host_or_folder(finfarm, card, no_baseline, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "engine.example.org")
    log = 'ada@engine: File "/home/lovelace/work/kernel.py" of ada_2 adapts x/y on engine.example.org'
    card.verify = lambda *_: Measurement(Verdict.CRASHED, evidence=log)
    status, _, err = finfarm("qualify", CONV, "--report", "card.json")
    text = Path("card.json").read_text()
    assert status == 1 and log in err
    assert '…@…: File \\"…/kernel.py\\" of …_2 adapts x/y on …' in text
    assert "lovelace" not in text and "engine" not in text and "simulated" not in text


def test_a_report_stops_when_its_time_is_up_or_at_an_interrupt(finfarm, card, no_baseline):
    status, _, err = finfarm("qualify", "--report", "card.json", "--total-budget", 1e-6)
    report = json.loads(Path("card.json").read_text())
    assert (status, len(report["tuned"]), report["checks"]["results"][0]["passed"]) == (0, 1, 1)
    assert "the time ran out after 1 of 16" in err

    def interrupt(*_):
        raise KeyboardInterrupt

    card.evaluate = interrupt
    assert finfarm("qualify", CONV, "--report", "card.json")[0] == 130
    assert json.loads(Path("card.json").read_text())["checks"]["results"]


def test_a_report_that_cannot_be_written_is_refused_at_once(finfarm, card):
    status, _, err = finfarm("qualify", "--report", "absent/card.json")
    assert status == 2 and "cannot write" in err and not card.tried


def test_an_imported_report_guides_predictions_and_is_never_served(finfarm, card, no_baseline):
    def answer():
        (result,) = finfarm("find", CONV, "--arch", "gfx942", "--json")[1]["results"]
        return result["source"], result["best"]["solver"], result["best"]["params"], result["best"]["time_ms"]

    finfarm("qualify", CONV, "--report", "card.json")
    assert answer()[2] == {"tile": 1}
    for changed in (1, 0):
        status, done, _ = finfarm("import", "card.json", "--json")
        assert (status, done["results"][0]["changed"]) == (0, changed)
    assert answer() == ("predicted", "Atomic", {"tile": 8}, None)
    Path("card.json").write_text(Path("card.json").read_text()[:-20])
    status, _, err = finfarm("import", "card.json")
    assert status == 2 and "this report is damaged" in err


def test_a_bundle_is_checked_with_its_own_binaries(finfarm, card, toys):
    finfarm("tune", CONV)
    assert finfarm("export", "--format", "bundle", "--arch", "gfx942", "--out", "kernels.zip")[0] == 0
    toys["Atomic"].version, seen = 2, []
    card.verify = lambda problem, plan, objects: seen.append(objects[0].binary)
    status, report, _ = finfarm("qualify", "kernels.zip", "--json")
    assert (status, report["results"]) == (0, [{"solver": "Atomic", "passed": 1, "failed": 0}])
    assert b"('VERSION', 1)" in seen[0]
    card.verify = lambda *_: Measurement(Verdict.WRONG_RESULT, evidence="y[0] is 1, not 2")
    assert finfarm("qualify", "kernels.zip")[0] == 1
    card.info = Card("gfx90a").info
    status, _, err = finfarm("qualify", "kernels.zip")
    assert status == 2 and "this bundle is for gfx942" in err
