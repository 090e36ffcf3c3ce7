import subprocess
import sys

import pytest

from benchmarks.farm import Farm
from finfarm import Client

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.slow
def test_schemathesis_finds_no_5xx_and_no_reply_outside_the_schema(database, tmp_path):
    pytest.importorskip("schemathesis")
    with Farm(tmp_path, database) as farm, Client(farm.serve() and farm.url) as client:
        client.wait(
            client.submit("conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1", budget=0.01, solvers=["ConvDirect"]).id
        )
        farm.nodes[0].stop()  # no worker is to spend the machine on generated jobs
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
