"""The vendor's library as a candidate."""

import re
from dataclasses import replace
from importlib.metadata import PackageNotFoundError

import pytest

from finfarm.cli import tables
from finfarm.core import RefusedError
from finfarm.formats import parse_problem
from finfarm.jobs.find.lookup import choose, find
from finfarm.jobs.tune.tuner import Options
from finfarm.tuning import baseline
from finfarm.tuning.records import Baseline, Measurement, Verdict
from tests.simulation import GLANCE, conv

NHWC = "-I NHWC -f NHWC -O NHWC"


@pytest.fixture
def vendor(monkeypatch):
    """A library that takes 0.25 ms, faster than any toy solver. Gives the problems that it was run on."""
    runs = []

    def measure(problem, evaluator):
        runs.append(problem)
        return Baseline(baseline.library(), Measurement(Verdict.OK, 0.25, 0.0))

    monkeypatch.setattr(baseline, "version", lambda _: "1.0")
    monkeypatch.setattr(baseline, "measure", measure)
    return runs


def test_it_is_reported_and_measured_once_but_never_served(tuner, vendor, monkeypatch):
    options, request = Options(GLANCE, baseline=True), conv()
    assert tuner.tune(request, Options(GLANCE)).baseline is None
    for _ in range(2):
        result = tuner.tune(request, options)
    assert (result.baseline.time_ms, result.baseline.library, len(vendor)) == (0.25, "PyTorch 1.0", 1)
    assert result.best.solver == "Atomic"
    assert choose(tuner.store, request.problem, tuner.evaluator.info.target).candidates[0].solver == "Atomic"

    monkeypatch.setattr(baseline, "version", lambda _: "2.0")
    tuner.tune(request, options)
    request = replace(request, target=tuner.evaluator.info.target)
    assert find(tuner.store, request).baseline.library == "PyTorch 2.0"


def test_a_problem_that_pytorch_lacks_gets_a_note(tuner, monkeypatch):
    monkeypatch.setattr(baseline, "version", lambda _: "1.0")
    result = tuner.tune(conv(flags="-I NHWC -f NCHW -O NCHW"), Options(GLANCE, baseline=True))
    assert result.notes == ["there is no baseline: PyTorch does not mix layouts"]
    assert (result.baseline, result.failure()) == (None, None)


def test_without_pytorch_it_is_refused_before_any_work(monkeypatch):
    def missing(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(baseline, "version", missing)
    with pytest.raises(RefusedError, match="needs PyTorch"):
        Options(baseline=True)


def test_a_library_that_failed_beats_nothing():
    assert not Baseline("a library", Measurement(Verdict.WRONG_RESULT)).beats(1e9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "conv -n 2 -c 4 -H 6 -W 6 -k 8 -y 1 -x 1 -F 1",
        f"convfp16 -n 2 -c 8 -H 6 -W 6 -k 8 -F 2 {NHWC}",
        "conv -n 2 -c 4 -H 6 -W 6 -k 8 -u 2 -v 2 -F 4",
        "bnormfp16 -n 2 -c 8 -H 6 -W 6 -m 1 --forw 1 -s 1 -r 1",
        "bnormfp16 -n 2 -c 8 -H 6 -W 6 -m 1 --forw 0 -b 1 -s 1 --layout NHWC",
        "bnorm -n 2 -c 8 -H 6 -W 6 -m 1 --forw 2 -r 1",
        "groupnorm -n 2 -c 8 -H 6 -W 6 -g 4 -m 0 -F 1",
        "groupnorm -n 2 -c 8 -H 6 -W 6 -g 4 -m 1 -F 2",
        "groupnormbfp16 -n 2 -c 8 -H 6 -W 6 -g 4 -m 1 -F 1 --layout NHWC --epilogue silu",
        "groupnormfp16 -n 2 -c 8 -H 6 -W 6 -g 4 -m 1 -F 2 --layout NHWC --epilogue silu",
        "bnormfp16 -n 8 -c 8 -H 6 -W 6 -m 1 --forw 1 -s 1 -r 1 --epilogue add,relu",
        "bnormbfp16 -n 8 -c 8 -H 6 -W 6 -m 1 --forw 0 -b 1 -s 1 --layout NHWC --epilogue add,relu",
    ],
)
def test_pytorch_is_verified_and_timed(evaluator, command):
    pytest.importorskip("torch")
    found = baseline.measure(parse_problem(command)[0].problem, evaluator).measurement
    assert (found.verdict, found.evidence) == (Verdict.OK, "")
    assert found.time_ms > 0


def test_the_table_shows_the_speed_up(tuner, vendor, capsys):
    result = tuner.tune(conv(), Options(GLANCE, baseline=True))
    tables.tuned([result])
    assert re.search(rf"250\.0 µs +{0.25 / result.best.time_ms:.2f}×", capsys.readouterr().out)
