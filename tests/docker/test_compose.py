"""No image is built here. The files are linted, and the compose file's commands run as plain processes."""

import json
import os
import shutil
import subprocess

import pytest

from benchmarks.farm import ROOT, Farm
from benchmarks.postgres import Postgres, programs
from finfarm import Client

pytestmark = pytest.mark.slow

SECRETS = {"POSTGRES_PASSWORD": "p@ss/word:#%41", "FINFARM_TOKEN": "0123456789abcdef"}


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def configure(variables):
    command = [tool("docker-compose"), "-f", ROOT / "docker/compose.yaml", "--profile", "*", "config"]
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run([*command, "--format", "json"], env=environment, capture_output=True, text=True)


def test_hadolint():
    subprocess.run([tool("hadolint"), ROOT / "docker/Dockerfile"], check=True)


@pytest.mark.parametrize("missing", SECRETS)
def test_there_is_no_default_secret(missing):
    result = configure({name: value for name, value in SECRETS.items() if name != missing})
    assert result.returncode != 0 and missing in result.stderr


@pytest.mark.full
@pytest.mark.skipif(not programs(), reason="PostgreSQL is not installed")
def test_the_services_make_a_farm(tmp_path):
    services = json.loads(configure(SECRETS).stdout)["services"]
    assert [device["source"] for device in services["evaluate-amd"]["devices"]] == ["/dev/kfd", "/dev/dri"]
    assert services["evaluate-amd"]["command"] == services["evaluate-nvidia"]["command"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }

    with (
        Postgres(services["postgres"]["environment"]["POSTGRES_PASSWORD"]) as postgres,
        Farm(tmp_path) as farm,
    ):

        def start(name, *arguments):
            """These two variables stand in for Docker's network."""
            network = {"PGHOSTADDR": "127.0.0.1", "PGPORT": str(postgres.port)}
            return farm.start(*arguments, **services[name]["environment"], **network)

        api = start("api", *services["api"]["command"], "--host", "127.0.0.1", "--port", "0")
        workers = [start(name, *services[name]["command"]) for name in ("compile", "evaluate-amd")]
        for worker in workers:
            worker.wait_for("worker started")
        with Client(api.wait_for("listening")["url"], SECRETS["FINFARM_TOKEN"]) as client:
            report = client.tune("conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1", budget=0.01, solvers=["ConvDirect"])
            assert (report.errors, report.results[0].source) == ([], "measured")
            assert client.wait(client.submit([{"steps": ["get_solvers"]}]).id).state == "succeeded"
        _, program, *check = services["compile"]["healthcheck"]["test"]
        assert (program, start("compile", *check).process.wait(60)) == ("finfarm", 0)
        assert [node.stop() for node in (*workers, api)] == [0, 0, 0]
        assert not any(secret in node.log.read_text() for node in farm.nodes for secret in SECRETS.values())
