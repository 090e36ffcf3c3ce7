import json

import pytest

from finfarm.jobs.fin.steps import Fin
from tests.samples import job


def test_a_bad_job_costs_only_itself(finfarm, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps([job(), job(arch=""), job("perf_db_test"), job()]))
    status, out, err = finfarm("fin", "-i", "in.json", "-o", "-")
    header, *outputs = json.loads(out)
    assert (status, header) == (1, {"process_env": []})
    assert ["applicable_solvers" in output for output in outputs] == [True, False, False, True]
    assert "in.json: job 2: the arch is empty" in err


def test_a_fault_in_one_job_and_then_a_crash_lose_no_finished_job(finfarm, tmp_path, monkeypatch):
    (tmp_path / "in.json").write_text(json.dumps([job()] * 3))
    events = iter([None, ZeroDivisionError(), SystemExit(9)])
    run = Fin.run

    def troubled(fin, job):
        if event := next(events):
            raise event
        return run(fin, job)

    monkeypatch.setattr(Fin, "run", troubled)
    assert finfarm("fin", "-i", "in.json", "-o", "out.json")[0] == 9
    _, done, failed = json.loads((tmp_path / "out.json").read_text())
    assert done["applicable_solvers"] and "ZeroDivisionError" in failed["error"]


@pytest.mark.parametrize("text", ["[{", "conv -n 1"])
def test_an_unusable_fin_file_leaves_the_output_alone(finfarm, tmp_path, text):
    (tmp_path / "in.json").write_text(text)
    assert finfarm("fin", "-i", "in.json", "-o", "in.json")[0] == 2
    assert (tmp_path / "in.json").read_text() == text
