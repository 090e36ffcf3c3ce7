"""The commands for Fin's and MIOpen's files: problems, fin, import and export."""

import json

import pytest

from finfarm.cli import main
from finfarm.jobs.fin import Fin
from tests.samples import CONV_KEY, job

LINE = f"{CONV_KEY}=Gemm:1.5,0,miopenConvolutionFwdAlgoGEMM\n"


@pytest.fixture
def finfarm(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FINFARM_DB", "finfarm.db")

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(arguments))
        return exit.value.code, *capfd.readouterr()

    return run


def test_problems(finfarm):
    status, out, _ = finfarm(
        "problems", "--json", CONV_KEY, CONV_KEY, "convfp8 -n 1", "MIOpenDriver pool -n 1"
    )
    assert json.loads(out)["skipped"] == {"pool": 1}
    (result,), (error,) = json.loads(out)["results"], json.loads(out)["errors"]
    assert (status, list(result), result["count"]) == (1, ["key", "command", "count", "notes"], 2)
    assert "unsupported" in error["message"]
    assert [finfarm("problems", "bnorm -b 1 -r 1", *strict)[0] > 0 for strict in ([], ["--strict"])] == [
        False,
        True,
    ]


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


def test_import_and_export(finfarm, tmp_path):
    (tmp_path / "my.txt").write_text(LINE + "junk\n")
    assert finfarm("import", "my.txt", "missing.txt")[0] == 2
    status, out, _ = finfarm("import", "my.txt", "--arch", "gfx942", "--json")
    assert (status, json.loads(out)["errors"][0]["where"]) == (1, "my.txt:2")
    assert finfarm("export", "--format", "fdb", "--out", "-")[:2] == (0, LINE)
    assert finfarm("export", "--format", "fdb", "--out", "-", "--source", "measured")[0] == 2
