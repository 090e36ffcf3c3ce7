import bz2
import io
import json

import pytest

from finfarm.formats import read_inputs, read_text, text
from tests.samples import CONV_KEY, job

COMMAND = "conv -n 2 -c 4 -H 8 -W 8 -k 6 -p 1 -q 1 -F 1"


def test_every_kind_of_input_adds_up(tmp_path, monkeypatch):
    (tmp_path / "my -list.json").write_text(COMMAND)
    (tmp_path / "log.bz2").write_bytes(bz2.compress(b"\xfd\xfe noise\n" + COMMAND.encode()))
    (tmp_path / "jobs.txt").write_text(json.dumps([job()]))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(COMMAND.encode())))
    reading = read_inputs([*map(str, sorted(tmp_path.iterdir())), "-", "-", COMMAND, CONV_KEY])
    assert [(each.count, bool(each.job)) for each in reading.requests] == [(1, True), (5, False)]
    assert not reading.errors


def test_an_unreadable_input_costs_only_itself(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "cut.bz2").write_bytes(bz2.compress(COMMAND.encode())[:-5])
    names = [str(tmp_path / name) for name in ("missing", "empty", "cut.bz2", ".", "x" * 5000)]
    reading = read_inputs([*names, COMMAND])
    assert ([error.where for error in reading.errors], len(reading.requests)) == (names, 1)


def test_text_never_opens_a_path(tmp_path):
    (tmp_path / "list").write_text(COMMAND)
    assert not read_text(str(tmp_path / "list"), "body").requests


def test_an_endless_line_is_cut_and_the_numbers_stay_right(monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 100)
    assert read_text("x" * 200_000 + "\n" + COMMAND, "log").requests[0].where == "log:2"


def test_a_job_pasted_into_a_report_does_not_hide_its_commands():
    reading = read_text(
        f"It fails:\n./bin/MIOpenDriver {COMMAND}\nand so does\n{json.dumps([job()])}", "mail"
    )
    assert [request.problem.key for request in reading.requests] == [CONV_KEY]
    assert [(error.where, "all JSON" in error.message) for error in reading.errors] == [("mail:4", True)]


def test_a_command_is_its_own_place():
    reading = read_inputs([COMMAND, "conv -n 0"])
    assert (reading.requests[0].where, reading.errors[0].where) == (COMMAND, "conv -n 0")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"# two layers{COMMAND}{COMMAND}", "curl -d"),
        ("class Softmax(CustomKernel):\n    rows: int\n", "FINFARM_OPERATIONS"),
        (f"# {COMMAND}\n", "no driver command"),
    ],
)
def test_an_input_with_no_problem_gets_the_likely_cause(content, cause):
    [error] = read_text(content, "body").errors
    assert cause in error.message
