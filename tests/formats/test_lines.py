"""Commands as they arrive: continued, quoted, counted, mistyped, or named only by their keys."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finfarm.formats import command, read_inputs, read_text
from tests.samples import CONV_KEY, problems, quick

COMMAND = "conv -n 2 -c 4 -H 8 -W 8 -k 6 -p 1 -q 1 -u 1 -v 1 -F 1"
LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver "
PERF_KEY = "2x4x8x8x1x3x3x1x6x2x1x1x0x1x1x0x1x1x0x0x1xNCHWxFP32xF"


def read(text):
    reading = read_text(text, "log")
    return [(each.problem.key, each.count) for each in reading.requests], [
        (error.where, error.message) for error in reading.errors
    ]


@quick
@given(
    problems(),
    st.sampled_from([" \\", "\\", " `", " ^", " \\  ", ""]),
    st.sampled_from(["", "> ", ">", ">> ", "> > ", "    "]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from([0, 1]),
    st.data(),
)
def test_a_command_survives_continuation_marks_and_quote_prefixes(problem, mark, quote, end, first, data):
    words = command(problem).split()[first:]
    anywhere = mark and end != "\n\n"
    places = [at for at in range(1, len(words)) if anywhere or words[at].startswith("-")]
    breaks = data.draw(st.sets(st.sampled_from(places), max_size=5))
    text = "".join(f"{mark}{end}{quote}" * (at in breaks) + f" {word}" for at, word in enumerate(words))
    reading = read_text(f"{quote}It is slow:{end}{quote}{text}{end}{quote}Thanks", "mail")
    assert [(each.problem, each.count, each.notes) for each in reading.requests] == [(problem, 1, ())]
    assert not reading.errors


@quick
@given(
    st.dictionaries(problems(), st.integers(1, 10**8), min_size=1, max_size=3),
    st.sampled_from([4, 7]),
    st.sampled_from(["", "> "]),
    st.sampled_from([command, lambda problem: "[rank0] " + command(problem), lambda problem: problem.key]),
)
def test_the_counts_of_uniq_survive(counts, width, quote, spell):
    lines = [f"{quote}{count:{width}} {spell(problem)}" for problem, count in counts.items()]
    reading = read_text("\n".join([*lines, f"{quote}{12:{width}} {LOGGED}pool -n 1"]), "log")
    assert {each.problem: each.count for each in reading.requests} == counts
    assert (reading.skipped, reading.errors) == ({"pool": 12}, [])


@quick
@given(problems(), st.data())
def test_a_command_with_one_character_missing_is_read_or_reported(problem, data):
    text = command(problem).removeprefix(data.draw(st.sampled_from(["", "MIOpenDriver "])))
    at = data.draw(st.integers(0, min(len(text) - 1, 25)))
    found, errors = read(f"{COMMAND}\n\nnext:\n{text[:at]}{text[at + 1 :]}")
    assert sum(count for _, count in found) > 1 or errors[0][0] == "log:4"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"4711 {LOGGED}{COMMAND}\n4711 {LOGGED}{COMMAND}", 2),  # thread ids
        (
            f"900 {LOGGED}{COMMAND}\n      2 {LOGGED}{COMMAND}",
            902,
        ),  # a paste lost the first line's indentation
        (f"     7\t{LOGGED}{COMMAND}", 1),  # cat -n
        (f"  512  {COMMAND}", 1),  # history
        (f"1 {COMMAND}\n2 {COMMAND}\n3. {COMMAND}", 3),
        (f"900 {COMMAND}\n2 {COMMAND}", 902),
        (f"{COMMAND}; {COMMAND} && MIOpenDriver {COMMAND} | grep -A 3 -B 2 Time; {COMMAND}", 4),
        (f"layer1: {COMMAND}\n| fwd | `{COMMAND}` |\n$DRIVER {COMMAND}\n[12:00:01] {COMMAND}", 4),
        (f"```\n{COMMAND}\n```\n`{COMMAND}`\n# in C:\\runs\\\n{COMMAND}", 3),
        (COMMAND.replace(" -k", " 2>err.txt -k") + " -& 3 -\\& 3 -~ 1 -J 1 -N 1", 1),
        (COMMAND.replace(" -k", " ` -k"), 1),
        (COMMAND.replace("-k ", "-k\n"), 1),
        (f"python : {LOGGED}\n{COMMAND} -t\n1", 1),  # PowerShell wraps what it redirects
        (COMMAND.replace(" -k", " ^\nMore? -k"), 1),
    ],
)
def test_calls_are_counted(text, count):
    assert read(text) == ([(CONV_KEY, count)], [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("conv n 3 -c 16 -H 14", "expected a flag, not 'n'"),
        ("conv n 3 c 16", "expected a flag"),
        ("conv -n 3 -c 16 H 14", "expected a flag, not 'H'"),
        ("conv-n 4 -c 16", "unknown command 'conv-n'"),
        ("convn 4 -c 16", "unknown command"),
        ("bnrom -n 2", "unknown command 'bnrom'"),
        ("MIOpenDriver -n 2 -c 4", "belong to no command"),
        ("MIOpenDriver bnrom n 2 -c 4", "unknown command"),
        ("-k 64 -y 1", "belong to no command"),
        ("> --in_layout NHWC", "belong to no command"),
        ("[rank0]: -k 64", "belong to no command"),
        ("conv -n 8; -k 64", "more flags follow"),
        ('["MIOpenDriver", "conv", "-n", "8", "-c", "3", "-k", "4"]', "no command was recognised"),
        ("MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDr", "cut off"),
        (f"Looking for key {CONV_KEY[:-2]} in cache", "malformed key"),
    ],
)
def test_what_looks_like_a_command_is_reported(line, cause):
    found, [(where, message)] = read(f"{COMMAND}\nand then\n{line}")
    assert (found, where) == ([(CONV_KEY, 1)], "log:3") and cause in message


def test_other_output_is_passed_over():
    lines = ["conv1 - 0.5 ms", "the conv -F 1 case is slow", "srun -n 8 -c 4 python train.py -b 32 -j 4 -e 9"]
    lines += [
        "-rw-r--r-- 1 me 10 MIOpenDriver",
        "-- Configuring done",
        "cat -n log",
        "MIOpenDriver --version",
    ]
    lines += [
        "python train.py \\",
        "  --epochs 90",
        "2024-12-25-10-00-00_resnet50_baseline",
        "第 3 轮 - 完成",
    ]
    reading = read_text("\n".join([*lines, COMMAND]), "log")
    assert (len(reading.requests), reading.errors, reading.skipped) == (1, [], {})


def test_every_other_operation_of_the_driver_is_counted():
    text = "gemmfp16 --a_w 8\npool -n 1 \\\n -c 8\n> layernorm --input 2x4x8\n-t 1\nMIOpenDriver kthvaluebfp16 -k 2"
    reading = read_text(text, "log")
    assert (reading.skipped, reading.errors) == (
        dict.fromkeys(["gemmfp16", "pool", "layernorm", "kthvaluebfp16"], 1),
        [],
    )


def test_keys_are_found_anywhere_and_a_call_is_counted_once():
    strided = "2048-7-7-1x1-1024-14-14-128-0x0-2x2-1x1-0-NCHW-FP32-B"
    its_perf_key = "2x2048x7x7x1x1x1x1x1024x128x0x0x0x2x2x0x1x1x0x0x1xNCHWxFP32xB"
    network_config = "2048x7x7x1x1x1024x14x14x128xNCHWxFP32x0x0x2x2x1x1x1xB"
    keys = [its_perf_key, network_config, strided, PERF_KEY, CONV_KEY]
    log = "".join(f'Info2 [FindRecord] Looking for key {key} in cache for file "a.txt"\n' for key in keys)
    assert read(log) == ([(strided, 1), (CONV_KEY, 1)], [])
    assert read(log + f"{LOGGED}{COMMAND}\n" * 3) == ([(CONV_KEY, 3), (strided, 1)], [])
    assert read(f"{CONV_KEY}=Gemm:0.05,0,miopenConvolutionFwdAlgoGEMM") == ([(CONV_KEY, 1)], [])


def test_a_log_without_commands_says_how_to_get_them():
    _, [(_, message)] = read(
        "MIOpen(HIP): Warning [IsEnoughWorkspace] Solver <GemmFwdRest>, workspace required: 9"
    )
    assert "MIOPEN_ENABLE_LOGGING_CMD=1" in message


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_is_read_and_a_mixture_is_named(encoding, tmp_path):
    def read_bytes(data):
        (tmp_path / "log").write_bytes(data)
        reading = read_inputs([str(tmp_path / "log")])
        return sum(each.count for each in reading.requests), [error.message for error in reading.errors]

    line = f"{LOGGED}{COMMAND}\r\n"
    narrow, wide = line.encode(), f"\ufeff{line}".encode(encoding)
    assert read_bytes(wide * 300) == (300, [])
    for data, count in ((narrow + wide + narrow, 2), (wide + narrow, 1), (line.encode(encoding), 0)):
        found, [message] = read_bytes(data)
        assert found == count and "UTF-16" in message
