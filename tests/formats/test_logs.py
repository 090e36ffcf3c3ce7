import pytest
from hypothesis import given
from hypothesis import strategies as st

from finfarm.formats import logs, read_text
from tests.samples import CONV_KEY, quick

FLAGS = "-n 2 -c 4 -H 8 -W 8 -k 6 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 -m conv -g 1"
COMMAND = f"./bin/MIOpenDriver conv {FLAGS} -F 1 -t 1"
LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] "


def summary(text):
    reading = read_text(text, "log")
    return [(each.problem.key, each.count, each.notes) for each in reading.requests], reading.errors


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeffMy layers\r\n\r\n  {COMMAND}\t\r\n",
        f"title\r{COMMAND}\r",
        f"conv {FLAGS} -F 1",
        f"1. conv {FLAGS} -F 1",
        f"# {COMMAND} -n 9\n{COMMAND}  # was -n 4",
        f"root@host:/build# {COMMAND} 2>&1 | tee -a out.txt",
        f'"{COMMAND}",',
        f"`{COMMAND}`",
        COMMAND.replace(" -k", " \\\n   -k"),
        COMMAND.replace(" -k", "\n-k"),
        COMMAND.replace(" -", "\u00a0–"),
        COMMAND.replace("MIOpenDriver conv", "miopendriver.exe CONV"),
        f"[rank0]: 4711 MIOpen(OpenCL) 12.5: Command [LogCmdFindConvolution] {COMMAND} -S 85",
        f"#12 1.2 \x1b[32m{LOGGED}{COMMAND}\x1b[0m",
        f'{{"log":"{LOGGED}{COMMAND}\\n","stream":"stderr"}}',
        f"miopenConvolutionForward: ./bin/MIOpenDriver conv {FLAGS} -t 1",
        f"conv layer 1 done\nMIOpenDriver will verify\n[100%] Built target test_conv2d\n{COMMAND}",
        CONV_KEY,
    ],
)
def test_a_command_as_people_save_it(text):
    assert summary(text) == ([(CONV_KEY, 1, ())], [])


def test_an_old_prefix_gives_the_direction():
    lines = ["miopenConvolutionBackwardData", "miopenFindConvolutionBackwardWeightsAlgorithm"]
    reading = read_text("\n".join(f"{call}: ./bin/MIOpenDriver conv {FLAGS} -t 1" for call in lines), "log")
    assert [each.problem.direction for each in reading.requests] == ["B", "W"]


@pytest.mark.parametrize("batch", [1, 1000])
def test_a_log_gives_counts_skipped_operations_and_faults(batch, monkeypatch):
    monkeypatch.setattr(logs, "_BATCH", batch)
    lines = ["epoch 1", LOGGED + COMMAND, "MIOpenDriver pool -n 1", LOGGED + "MIOpenDriver mha -n 1"]
    lines += ["MIOpenDriver convfp8 -n 1", COMMAND + " -V 0"]
    reading = read_text("\n".join(lines * 3), "log")
    assert [(each.where, each.count) for each in reading.requests] == [("log:2", 6)]
    assert reading.skipped == {"pool": 3, "mha": 3}
    assert [(e.where, e.message) for e in reading.errors] == [
        ("log:5", "fp8 is unsupported (convfp8) (on 3 lines)")
    ]


def test_two_processes_on_one_line():
    ((key, count, _),), errors = summary(f"{LOGGED}{COMMAND}{LOGGED}{COMMAND}\n{COMMAND} {COMMAND}")
    assert (key, count, errors) == (CONV_KEY, 4, [])


def test_a_cut_line_is_not_read_in_silence():
    assert "cut off" in read_text(LOGGED + COMMAND[:40], "log").requests[0].notes[0]


def test_the_logger_prints_one_groups_outputs_for_a_transposed_convolution():
    text = COMMAND.replace("-m conv -g 1", "-m trans -g 2")
    assert [read_text(start + text, "log").requests[0].problem.c for start in ("", LOGGED)] == [6, 12]


def test_limits(monkeypatch):
    monkeypatch.setattr(logs, "MAX_FAULTS", 2)
    errors = read_text("\n".join(f"conv -n x{number}" for number in range(5)), "log").errors
    assert [error.message for error in errors[2:]] == ["3 more commands could not be read"]
    for start in ("conv", "test_conv2d --half"):
        assert "longer than" in read_text(start + " -n 1" * 2000, "log").errors[0].message


WORDS = st.sampled_from(
    [*f"{COMMAND} bnorm test_conv3d --input -1 0 trans same -z -_ 3".split(), *"\n\\=\0²"]
)


@quick
@given(st.lists(WORDS, max_size=30))
def test_any_text_gives_problems_or_faults(words):
    reading = read_text(" ".join(["MIOpenDriver", *words]), "log")
    assert reading.requests or reading.errors or reading.skipped
