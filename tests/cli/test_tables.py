import pytest

from tests.cli.commands import CONV


@pytest.mark.parametrize("command", [["problems"], ["tune"], ["find", "--arch", "gfx942"]])
def test_a_problem_is_shown_in_words_with_its_key_second(finfarm, card, command):
    *_, first, second = finfarm(*command, CONV)[1].splitlines()
    assert "1×1 convolution, 16 → 8, 8×8, batch 2, fp32, forward" in first
    assert second.strip() == "16-8-8-1x1-8-8-8-2-0x0-1x1-1x1-0-NCHW-FP32-F"
