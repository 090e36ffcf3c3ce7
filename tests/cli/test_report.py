import pytest

from finfarm import __version__
from tests.cli.commands import CONV, NOTED, REFUSED


def test_the_json_has_the_promised_fields(finfarm, card):
    for command in (["tune"], ["find", "--arch", "gfx942"], ["find", "--arch", "gfx908"]):
        status, report, _ = finfarm(*command, CONV, REFUSED, "--json")
        [result], [error] = report["results"], report["errors"]
        assert status == 1 and "groups" in error["message"] and error["where"]
        assert result.keys() >= {"key", "command", "count", "notes", "source", "device", "best", "candidates"}
        assert result["device"].keys() >= {"arch", "num_cu", "name"}
        assert result["best"].keys() >= {"solver", "params", "time_ms", "workspace"}
        assert result["candidates"][0].keys() >= {"solver", "params", "verdict", "time_ms"}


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
        (["tune", CONV, "--solver", "Plainn"], "did you mean Plain?"),
        (["tune", "softmax --rows 4"], "only 1 softmax; for a kernel of your own, name its Python file in"),
        (["export", "--format", "c", "--out", "k", CONV], "for these problems; tune first, or use"),
        (["compile", CONV, "--arch", "gfx908 -O0"], "unknown arch"),
        (["compile", CONV, "--arch", "gfx908", "--out", f"{__file__}/out"], "Not a directory"),
        (["find", CONV, "--arch", "gfx1100:xnack-"], "no such target"),
        (["find", CONV, "--arch", "gfx942", "--num-cu", "0"], "num_cu"),
        (["find", CONV, "--db", __file__], "not a database"),
        (["solvers", "--arch", "gfx"], "unknown arch"),
        (["solvers", "--num-cu", "0"], "num_cu"),
        (["tune", "--stale", "--campaign", "nope"], "no results in the campaign 'nope'"),
        (["campaigns", "--serve", "nope"], "no campaign"),
        (["diff", "old.db", "new.db"], "neither"),
    ],
)
def test_an_unusable_request_is_status_2(finfarm, card, arguments, cause):
    status, report, err = finfarm(*arguments, "--json")
    assert (status, report["results"], card.tried) == (2, [], [])
    assert cause in err and cause in str(report["errors"])


@pytest.mark.parametrize("command", ["problems", "import"])
def test_a_file_name_need_not_be_utf_8(finfarm, command):
    status, report, _ = finfarm(command, "caf\udce9.txt", "--json")
    assert (status, report["errors"][0]["where"]) == (2, "caf?.txt")


def test_the_version(finfarm):
    assert finfarm("--version") == (0, f"finfarm {__version__}\n", "")


def test_a_note_that_problems_share_is_printed_once(finfarm):
    _, _, err = finfarm("problems", *(f"{NOTED} -n {n}" for n in (1, 2, 3)))
    [line] = err.splitlines()
    assert line.startswith("note: 2x1x96x35x35x1x0x0x1xNCHWxBwdxFP32x1 and 2 more: backward never")


@pytest.mark.parametrize("group", [[], ["jobs"]])
def test_no_commands_summary_is_cut_short(finfarm, group):
    listing = finfarm(*group, "--help")[1].partition("Commands:")[2]
    assert listing and "..." not in listing
