from random import Random

import pytest

from finfarm.core import RefusedError
from finfarm.core.registry import operation_with, parse_key
from finfarm.core.signature import Signature, command
from finfarm.operations.groupnorm.sweep import random_groupnorm


def read(text):
    words = text.removeprefix("MIOpenDriver ").split()
    return operation_with(words[0]).parse(words)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("groupnorm -m 1", "3x32x32x14x14x14x4xNCDHWxFwdxFP32x1"),
        ("groupnormfp32 -n 2 -c 6 -W 100 -g 3 -m 0 -F 1", "2x2x6x1x100x1x3xNCHWxFwdxFP32x0"),
        ("groupnormfp16 -n 2 -c 6 -D 0 -H 0 -W 9 -g 6 -F 2", "2x2x6x1x9x1x6xNCHWxBwdxFP16x0"),
        (
            "groupnormbfp16 -n 1 -c 8 -H 5 -W 7 -g 2 -m 1 -F 0 --layout NHWC --epilogue add,silu",
            "2x1x8x5x7x1x2xNHWCxFwdxBF16x1_add_silu 2x1x8x5x7x1x2xNHWCxBwdxBF16x1_add_silu",
        ),
    ],
)
def test_commands_name_these_problems(text, keys):
    assert [request.problem.key for request in read(text)] == [f"groupnorm-{key}" for key in keys.split()]


def test_commands_keys_and_stored_forms_give_the_problem_back():
    random = Random(0)
    for problem in (random_groupnorm(random) for _ in range(100)):
        assert [request.problem for request in read(command(problem))] == [problem]
        assert parse_key(problem.key) == Signature.read(Signature.of(problem).json()).problem() == problem


def test_another_epsilon_is_noted():
    assert not read("groupnorm -e 0.00001")[0].notes
    assert "at run time" in read("groupnorm -e 1e-6")[0].notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("groupnorm -c 30 -g 4", "don't divide"),
        ("groupnorm -g 0", "group count must be at least 1"),
        ("groupnorm -H -3", "input size must be at least 1"),
        ("groupnorm -m 2", "--mode must be one of"),
        ("groupnorm -e small", "--eps must be a number"),
        ("groupnorm --epilogue bias,relu", "bias of its own"),
        ("groupnormfp64 -n 1", "unsupported"),
    ],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(RefusedError, match=cause):
        read(text)
