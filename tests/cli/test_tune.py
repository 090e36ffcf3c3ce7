import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.commands import CONV

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "small.txt")


def test_tune_shows_progress_and_a_table(finfarm, card):
    card.wrong = lambda solver, tile: tile == 1
    status, out, err = finfarm("tune", CONV, "--exhaustive")
    assert (status, err) == (0, "[1/1] tuning 16-8-8-1x1-8-8-8-2-0x0-1x1-1x1-0-NCHW-FP32-F\n")
    assert " ".join(out.splitlines()[-2].split()).endswith("forward Atomic 1.00 ms 0.013 GB/s 0.0% 15 3")


def test_no_verified_kernel_is_status_1(finfarm, card):
    card.wrong = lambda solver, tile: True
    for _ in range(2):
        status, _, err = finfarm("tune", CONV)
        assert status == 1 and "no kernel passed verification" in err


def test_an_interrupt_still_reports(finfarm, card):
    def interrupt(solver, tile):
        if len(card.tried) == 3:
            raise KeyboardInterrupt

    card.wrong = interrupt
    status, report, _ = finfarm("tune", CONV, "--json")
    assert (status, len(report["results"][0]["candidates"])) == (130, 2)


def test_stale_needs_no_input(finfarm, card, toys):
    finfarm("tune", CONV)
    assert "Nothing is stale" in finfarm("tune", "--stale")[2]
    toys["Plain"].version = 2
    assert len(finfarm("tune", "--stale", "--json")[1]["results"]) == 1


def test_a_priority_is_not_ignored_without_a_server(finfarm):
    status, _, err = finfarm("tune", CONV, "--priority", 5)
    assert status == 2 and "needs --server" in err


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "finfarm", *arguments, "--json"], **pipes)


@pytest.mark.full
def test_the_example_after_a_real_ctrl_c_and_from_two_processes(database):
    command = ["tune", EXAMPLE, "--budget", "0.5", "--db", database]
    process = start(*command)
    assert "tuning" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    assert process.returncode == 130 and "Traceback" not in err
    assert json.loads(out)["results"][0]["candidates"]

    processes = [start(*command), start(*command)]
    (first, said), (second, too) = (process.communicate() for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert first == second and len(json.loads(first)["results"]) == 4
    assert (said + too).count("] tuning") <= 4


def test_retry_gives_a_failed_candidate_another_chance(finfarm, card):
    card.wrong = lambda solver, tile: True
    assert finfarm("tune", CONV)[0] == 1
    card.wrong = lambda solver, tile: False
    assert [finfarm("tune", CONV, *flags)[0] for flags in ([], ["--retry"])] == [1, 0]
