import pytest

from tests.cli.commands import CONV


@pytest.mark.parametrize(
    ("typed", "mended"),
    [
        ("tune convfp16 -n 1 -c 2", "tune 'convfp16 -n 1 -c 2'"),
        ("tune --budget 3 bnorm --batchsize 2 --db=x.db", "tune --budget 3 'bnorm --batchsize 2' --db=x.db"),
        (
            "find a.txt ./bin/MIOpenDriver conv -F 1 --strict",
            "find a.txt './bin/MIOpenDriver conv -F 1' --strict",
        ),
        ("problems test_conv2d --half --input 1 2 3 4", "problems 'test_conv2d --half --input 1 2 3 4'"),
    ],
)
def test_a_command_without_quotes_is_shown_with_them(finfarm, typed, mended):
    status, _, err = finfarm(*typed.split())
    assert (status, err) == (2, f"error: request: put the driver command in quotes: finfarm {mended}\n")


def test_a_file_may_be_named_like_a_command(finfarm, tmp_path):
    (tmp_path / "conv").write_text(CONV)
    assert finfarm("problems", "conv", "--strict")[0] == finfarm("problems", "conv", "-h")[0] == 0


def test_the_arguments_of_an_executed_program_are_left_alone(finfarm):
    assert finfarm("exec", "--", "true", "password=x")[0] == 0
