"""tune, find, solvers, compile, campaigns, diff and doctor, as a user runs them."""

import json
import signal
import subprocess
import sys
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import pytest

from finfarm import __version__
from finfarm.cli import main
from finfarm.db import Store
from finfarm.problems import Target
from tests.simulation import Card, Pool

CONV = "conv -n 2 -c 16 -H 8 -W 8 -k 8 -y 1 -x 1 -F 1"
REFUSED = "conv -n 3 -c 2 -H 8 -W 8 -k 4 -y 4 -x 4 -g 4 -F 4"
NOTED = "bnorm -n 16 -c 96 -H 35 -W 35 -m 1 --forw 0 -b 1 -r 1"
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "small.txt")


@pytest.fixture
def finfarm(capsys, tmp_path, monkeypatch):
    """Runs a command in this process. Gives its status, its output (parsed, with --json) and its stderr."""
    monkeypatch.setenv("FINFARM_DB", str(tmp_path / "finfarm.db"))

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return end.value.code, json.loads(out) if "--json" in arguments else out, err

    return run


@pytest.fixture
def card(toys, compiler, monkeypatch):
    """Makes `tune` use the toy solvers on a simulated gfx942."""
    card = Card()
    monkeypatch.setattr("finfarm.tuning.evaluator.Evaluator", lambda: card)
    monkeypatch.setattr("finfarm.tuning.compiler.CompilePool", lambda: Pool(compiler))
    return card


def test_tune_shows_progress_and_a_table(finfarm, card):
    card.wrong = lambda solver, tile: tile == 1
    status, out, err = finfarm("tune", CONV, "--exhaustive")
    assert (status, err) == (0, "[1/1] tuning 16-8-8-1x1-8-8-8-2-0x0-1x1-1x1-0-NCHW-FP32-F\n")
    assert " ".join(out.splitlines()[-1].split()[1:]) == "Atomic 1.00 ms 0.013 GB/s 0.0% 15 3"


def test_the_json_has_the_promised_fields(finfarm, card):
    for command in (["tune"], ["find", "--arch", "gfx942"], ["find", "--arch", "gfx908"]):
        status, report, _ = finfarm(*command, CONV, REFUSED, "--json")
        [result], [error] = report["results"], report["errors"]
        assert status == 1 and "groups" in error["message"] and error["where"]
        assert result.keys() >= {"key", "command", "count", "notes", "source", "device", "best", "candidates"}
        assert result["device"].keys() >= {"arch", "num_cu", "name"}
        assert result["best"].keys() >= {"solver", "params", "time_ms", "workspace"}
        assert result["candidates"][0].keys() >= {"solver", "params", "verdict", "time_ms"}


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


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tune"], "INPUT"),
        (["tune", "missing.txt"], "missing.txt"),
        (["tune", REFUSED], "groups"),
        (["tune", CONV, "--arch", "gfx908"], "cannot time for gfx908: this device is gfx942"),
        (["tune", CONV, "--arch", ""], "empty"),
        (["tune", CONV, "--budget", "0"], "budget"),
        (["tune", CONV, "--total-budget", "nan"], "budget"),
        (["tune", CONV, "--budget", "1", "--exhaustive"], "one or the other"),
        (["tune", CONV, "--solver", "Nope"], "Plain"),
        (["compile", CONV, "--arch", "gfx908 -O0"], "unknown arch"),
        (["compile", CONV, "--arch", "gfx908", "--out", f"{__file__}/out"], "Not a directory"),
        (["find", CONV, "--arch", "gfx1100:xnack-"], "no such target"),
        (["find", CONV, "--arch", "gfx942", "--num-cu", "0"], "num_cu"),
        (["find", CONV, "--db", __file__], "not a database"),
        (["solvers", "--arch", "gfx"], "unknown arch"),
        (["campaigns", "--serve", "nope"], "no campaign"),
        (["diff", "old.db", "new.db"], "neither"),
    ],
)
def test_an_unusable_request_is_status_2(finfarm, card, arguments, cause):
    status, report, err = finfarm(*arguments, "--json")
    assert (status, report["results"], card.tried) == (2, [], [])
    assert cause in err and cause in str(report["errors"])


def test_strict_turns_a_note_into_a_refusal(finfarm):
    status, report, _ = finfarm("solvers", NOTED, CONV, "--arch", "gfx90a", "--json")
    assert (status, len(report["results"])) == (0, 2)
    status, strict, _ = finfarm("solvers", NOTED, CONV, "--arch", "gfx90a", "--json", "--strict")
    assert (status, strict["results"]) == (1, report["results"][1:])
    assert strict["errors"][0]["message"] == report["results"][0]["notes"][0]


def test_solvers_says_why_one_declines(finfarm):
    assert "BatchNormCluster" in finfarm("solvers")[1]
    [line] = [
        line for line in finfarm("solvers", NOTED, "--arch", "gfx90a")[1].splitlines() if "Cluster" in line
    ]
    assert "no thread-block clusters" in line


def test_campaigns_and_diff(finfarm, card, tmp_path):
    def served_ms():
        return finfarm("find", CONV, "--arch", "gfx942", "--json")[1]["results"][0]["best"]["time_ms"]

    finfarm("tune", CONV, "--exhaustive", "--campaign", "may")
    card.slowdown = 1.25
    finfarm("tune", CONV, "--exhaustive", "--campaign", "june")
    finfarm("tune", CONV, "--exhaustive", "--db", tmp_path / "other.db")
    for new in ("june", tmp_path / "other.db"):
        status, out, _ = finfarm("diff", "may", new)
        assert status == 1 and "+25.0%" in out
    assert finfarm("diff", "june", "may")[0] == finfarm("diff", "may", "june", "--tolerance", "30")[0] == 0

    assert served_ms() is None
    for change, expected in [("--serve=may", 1), ("--serve=june", 1.25), ("--withdraw=june", 1)]:
        assert finfarm("campaigns", change)[0] == 0
        assert served_ms() == expected


def test_stale_needs_no_input(finfarm, card, toys):
    finfarm("tune", CONV)
    assert "Nothing is stale" in finfarm("tune", "--stale")[2]
    toys["Plain"].version = 2
    assert len(finfarm("tune", "--stale", "--json")[1]["results"]) == 1


def test_compile_writes_and_stores_code_objects_with_no_gpu(finfarm, tmp_path):
    flags = ["--arch", "gfx908:sram-ecc+:xnack-", "--solver", "ConvDirect", "--out", tmp_path / "out"]
    status, report, _ = finfarm("compile", CONV, *flags, "--json")
    [code] = report["results"][0]["kernels"][0]["objects"]
    binary = Path(code["path"]).read_bytes()
    assert (status, code["arch"], code["sha256"]) == (0, "gfx908", sha256(binary).hexdigest())
    assert code["kernels"][0]["registers"] > 0
    with Store() as store:
        assert store.objects.by_digest(code["sha256"]).binary == binary
    assert code["path"] in finfarm("compile", CONV, *flags)[1]


def test_a_failed_compile_is_status_1_with_its_log(finfarm, toys):
    toys["Plain"].cost = "1\n#error planted"
    status, report, err = finfarm("compile", CONV, "--arch", "gfx942", "--solver", "Plain", "--json")
    assert status == 1 and "Plain did not compile" in err
    assert "planted" in report["results"][0]["kernels"][0]["error"]


@pytest.mark.slow
def test_doctor_finds_what_is_broken_and_goes_on(finfarm):
    assert finfarm("doctor")[0] == 0
    status, report, _ = finfarm("doctor", "--db", __file__, "--json")
    assert (status, [check["name"] for check in report["checks"] if not check["ok"]]) == (1, ["database"])


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "finfarm", *arguments, "--json"], **pipes)


@pytest.mark.slow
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


def test_the_version(finfarm):
    assert finfarm("--version") == (0, f"finfarm {__version__}\n", "")


def test_a_priority_is_not_ignored_without_a_server(finfarm):
    status, _, err = finfarm("tune", CONV, "--priority", 5)
    assert status == 2 and "needs --server" in err


@pytest.mark.parametrize("command", ["problems", "import"])
def test_a_file_name_need_not_be_utf_8(finfarm, command):
    status, report, _ = finfarm(command, "caf\udce9.txt", "--json")
    assert (status, report["errors"][0]["where"]) == (2, "caf?.txt")


def test_the_local_arch_alone_means_the_local_compute_units(finfarm, monkeypatch):
    device = SimpleNamespace(info=SimpleNamespace(target=Target.parse("gfx90a", 104)))
    monkeypatch.setattr("finfarm.jobs.batch.open_device", lambda: device)
    monkeypatch.setenv("FINFARM_DEVICE", "amd:0")
    for flags, num_cu in {"gfx90a": 104, "gfx90a --num-cu 110": 110, "gfx908": 120}.items():
        _, report, _ = finfarm("solvers", NOTED, "--json", "--arch", *flags.split())
        assert report["results"][0]["device"]["num_cu"] == num_cu
