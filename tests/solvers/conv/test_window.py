"""The width of the indices in the solvers that share window.py."""

from dataclasses import replace

import pytest

from finfarm.formats import parse_problem
from finfarm.solvers.conv import window
from tests.solvers.spelling import DIRECTIONS

SMALL = {
    "ConvDepthwise": "convfp16 -n 3 -c 12 -H 9 -W 10 -k 12 -g 12 -p 1 -q 1",
    "ConvSmallGroups": "convfp16 -n 3 -c 32 -H 9 -W 10 -k 32 -g 8 -p 1 -q 1",
    "ConvDepthwiseToeplitz": "convfp16 -n 2 -c 8 -H 9 -W 10 -k 8 -g 8 -y 5 -x 5 -p 2 -q 2",
    "ConvFewChannels": "conv -n 3 -c 3 -H 9 -W 10 -k 8 -p 1 -q 1 -u 2 -v 2",
    "ConvRegisterTiled": "conv -n 3 -c 16 -H 9 -W 10 -k 20 -p 1 -q 1 -u 2 -v 2",
}


@pytest.mark.full
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", SMALL)
def test_wide_indices_compute_the_same(verify, monkeypatch, name, direction):
    monkeypatch.setattr(window, "NARROW_LIMIT", 0)
    plan = verify(name, f"{SMALL[name]} {direction}")
    assert any(("Index", "i64") in build.defines for build in plan.builds)


def test_indices_widen_before_an_offset_could_overflow():
    problem = parse_problem("convfp16 -n 4097 -c 2 -H 512 -W 512 -k 2 -y 8 -x 8 -u 8 -v 8 -F 1")[0].problem
    assert window.index_type(problem) == "i64"
    assert window.index_type(replace(problem, n=1024)) == "int"
    assert window.index_type(replace(problem, n=1, pad=(2**23, 0))) == "i64"
