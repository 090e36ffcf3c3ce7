import subprocess
import sys

import pytest

from benchmarks.farm import Farm
from benchmarks.made_up_rows import fill
from finfarm.core import TARGETS

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.full
def test_schemathesis_finds_no_5xx_and_no_reply_outside_the_schema(any_api, database, tmp_path):
    pytest.importorskip("schemathesis")
    fill(any_api.store, ["conv -n 8 -c 16 -H 14 -W 14 -k 16 -F 1"], TARGETS["gfx942"])  # the schema's example
    any_api.add_worker("gfx942", 304)  # so that jobs are accepted, though none is there to spend time on them
    any_api.submit([{"steps": ["get_solvers"]}])
    any_api.run_tasks()
    with Farm(tmp_path, database) as farm:
        farm.serve("--no-worker")
        arguments = [
            *("run", f"{farm.url}/openapi.json", "--checks", CHECKS, "--max-examples", "25", "--seed", "1"),
            *("--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all", "--no-color"),
            *("--exclude-operation-id", "follow_job"),  # with no worker, that stream would never end
        ]
        main = "from schemathesis.cli import schemathesis; schemathesis()"
        run = subprocess.run(
            [sys.executable, "-c", main, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout + run.stderr
