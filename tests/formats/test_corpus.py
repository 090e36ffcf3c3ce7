"""Real files of MIOpen, Fin and Tuna."""

import json
from collections import Counter

import pytest

from finfarm.core import RefusedError
from finfarm.core.registry import parse_key
from finfarm.formats import command, parse_problem, read_inputs
from finfarm.formats.dbfiles import read_database
from finfarm.formats.dbtext import Line
from finfarm.operations.conv.keys import fin_key, network_config, perf_key, spellings
from tests.samples import corpus

pytestmark = pytest.mark.slow


def test_every_command_is_read_skipped_or_refused():
    causes = []
    for path in corpus("driver/*"):
        for line in filter(str.strip, path.read_text().splitlines()):
            reading = read_inputs([line.strip()])
            causes += [error.message for error in reading.errors]
            assert reading.requests or reading.errors or set(reading.skipped) == {"pool"}
        for request in read_inputs([str(path)]).requests:
            assert parse_problem(command(request.problem))[0].problem == request.problem
    assert causes == ["-t has no value"]


def test_every_fin_file_is_read():
    for path in corpus("fin/*"):
        reading = read_inputs([str(path)])
        assert reading.jobs
        for error in reading.errors:
            assert "MIOpen's own solvers" in error.message or "Fin's output" in error.message


def test_keys_equal_those_of_fin():
    compared = 0
    for path in corpus("fin/*output*"):
        outputs = json.loads(path.read_text())[1:]
        for output, job in zip(outputs, read_inputs([str(path)]).jobs, strict=False):
            if "db_key" in output:
                assert (fin_key(job.problem), network_config(job.problem)) == (
                    output["db_key"],
                    output["network_config"],
                )
                compared += 1
    assert compared >= 6


def test_every_database_is_read_and_its_keys_survive():
    outcomes = Counter()
    for path in corpus("*db/*"):
        with path.open("rb") as stream:
            for each in read_database(stream, path.name):
                if not isinstance(each, Line):
                    assert "has a time of 0" in each.message
                    continue
                try:
                    problem = parse_key(each.key)
                except RefusedError as error:
                    assert "size of x" in str(error) or "padding in depth" in str(error)
                    continue
                assert each.key in spellings(problem)
                outcomes[each.key in (problem.key, fin_key(problem), perf_key(problem))] += 1
    assert outcomes[True] > 9000 and outcomes[False] <= 4  # gfx803 calls a 3D layout NCHW
