from contextlib import suppress

import pytest
from hypothesis import given

from finfarm.core import RefusedError
from finfarm.core.registry import operation_of, parse_key
from finfarm.formats import parse_problem
from finfarm.operations.conv.keys import network_config, perf_key, spellings
from tests.samples import CONV_KEY, problems, quick


@quick
@given(problems())
def test_a_problem_survives_its_keys(problem):
    operation = operation_of(problem)
    assert parse_key(problem.key) == parse_key(operation.fin_terms(problem).db_key) == problem
    with suppress(RefusedError):  # a perf-db key leaves some sizes open
        assert operation.perf_key(parse_key(operation.perf_key(problem))) == operation.perf_key(problem)


def test_the_other_spellings():
    (request,) = parse_problem("2048-7-7-1x1-1024-14-14-128-0x0-2x2-1x1-0-NCHW-FP32-B")
    assert network_config(request.problem) == "2048x7x7x1x1x1024x14x14x128xNCHWxFP32x0x0x2x2x1x1x1xB"
    assert perf_key(request.problem) == "2x2048x7x7x1x1x1x1x1024x128x0x0x0x2x2x0x1x1x0x0x1xNCHWxFP32xB"
    old = "4-2-7-7-3x3x3-4-2-7-7-4-1x1x1-1x1x1-1x1x1-0-NCHW-INT8-F"
    assert old in spellings(parse_key(old))


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        (CONV_KEY.replace("FP32", "FP8"), "FP8 is unsupported"),
        (CONV_KEY.replace("NCHW", "NCHWc4-NCHWc4-NCHWc4"), "NCHWc4 is unsupported"),
        (CONV_KEY.replace("-0-", "-1-"), "bias"),
        (CONV_KEY + "_ciFP8", "casting"),
        (CONV_KEY[:-1], "not a find-db or perf-db key"),
        ("4-2-7-7-3x3x3-4-2-7-7-4-1x1-1x1x1-1x1x1-0-NCHW-FP32-F", "padding in depth"),
        ("2x2048x7x7x1x1x1x1x1024x128x0x0x0x2x2x0x1x1x0x0x1xNCHWxFP32xB", "size of x"),
    ],
)
def test_refusals(key, cause):
    with pytest.raises(RefusedError, match=cause):
        parse_key(key)
