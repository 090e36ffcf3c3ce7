import subprocess
import sys

from tests.cli.commands import CONV
from tests.samples import CONV_KEY


def test_equal_problems_are_counted_and_other_operations_named(finfarm):
    status, report, _ = finfarm(
        "problems", "--json", CONV_KEY, CONV_KEY, "convfp8 -n 1", "MIOpenDriver pool -n 1"
    )
    (result,), (error,) = report["results"], report["errors"]
    assert list(result) == ["key", "command", "description", "count", "notes"]
    assert (status, result["count"]) == (1, 2)
    assert report["skipped"] == {"pool": 1} and "unsupported" in error["message"]


def test_it_loads_no_database():
    code = "import atexit, sys, finfarm.cli; atexit.register(lambda: print(*sys.modules)); finfarm.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "problems", CONV], capture_output=True, text=True, check=True
    )
    assert "finfarm.formats" in done.stdout.split() and "sqlalchemy" not in done.stdout.split()
