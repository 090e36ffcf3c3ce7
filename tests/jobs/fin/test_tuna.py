"""`finfarm-fin`, held to what a running Tuna was seen to need."""

import json
import re

import pytest

from finfarm.cli.fin import main
from finfarm.formats import read_job
from tests.samples import CONV_CONFIG, job

TUNA = ":sram-ecc+:xnack-"
BAD = {"config": CONV_CONFIG | {"cmd": "convint8", "direction": "B"}, "direction": 2}


@pytest.fixture
def fin(tmp_path, monkeypatch):
    """Gives the exit status, and the output without its first element."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FINFARM_DB", "finfarm.db")

    def run(*jobs):
        (tmp_path / "in").write_text(json.dumps(jobs))
        with pytest.raises(SystemExit) as end:
            main(["-i", "in", "-o", "out"])
        return end.value.code, json.loads((tmp_path / "out").read_text())[1:]

    return run


def test_one_bad_config_keeps_the_batchs_applicability(fin):
    status, outputs = fin(job(), job(**BAD), job())
    assert (status, [bool(output["applicable_solvers"]) for output in outputs]) == (0, [True, False, True])


@pytest.mark.parametrize(
    ("step", "flag"),
    [
        ("miopen_find_compile", "find_compiled"),
        ("miopen_perf_compile", "perf_compiled"),
        ("miopen_find_eval", "evaluated"),
        ("miopen_perf_eval", "evaluated"),
    ],
)
def test_a_failed_job_has_an_item_whose_reason_is_safe_in_tunas_sql(fin, step, flag):
    status, outputs = fin(job(step, **BAD), job(step, arch="gfx940" + TUNA), job(step, arch="gfx942:it's\\"))
    assert status == 0
    for output, cause in zip(outputs, ["forward only", "gfx942", "no mode"], strict=True):
        [item] = output[f"{step}_result"]
        assert item[flag] is False and item["solver_name"] and output["config_tuna_id"] == 7
        assert cause in item["reason"] and not re.search(r"['\\]|:\w", item["reason"])


def test_dynamic_only_says_what_to_do(fin):
    status, [output] = fin(job("miopen_find_compile", dynamic_only=True, solvers=["ConvDirect"]))
    assert status == 0 and "ConvDirectDynamic" in output["miopen_find_compile_result"][0]["reason"]


def test_a_missing_input_has_fins_status(tmp_path):
    with pytest.raises(SystemExit, match="255"):
        main(["-i", str(tmp_path / "missing"), "-o", str(tmp_path / "out")])
    with pytest.raises(SystemExit, match="255"):
        main(["-i"])


@pytest.mark.parametrize(
    ("arch", "num_cu", "target"),
    [
        ("gfx942", 304, ("gfx942:sramecc+:xnack-", 304)),
        ("gfx1100", 96, ("gfx1100", 48)),
        ("gfx1101", 30, ("gfx1101", 30)),
        ("gfx1201", 64, ("gfx1201", 32)),
    ],
)
def test_tunas_name_for_a_chip(arch, num_cu, target):
    read = read_job(job(arch=arch + TUNA, num_cu=num_cu), "").target
    assert (read.id, read.num_cu) == target


@pytest.mark.parametrize(
    ("fusion", "suffix"),
    [
        ({"fusion_mode": -1, "activMode": -1}, "-F"),
        ({"fusion_mode": 4, "activMode": 3}, "-F_bias_relu"),
        ({"cmd": "CBAInferfp16", "fusion_mode": 5, "activ_mode": 7, "alpha": 6.0}, "FP16-F_relu6"),
        ({"fusion_mode": 6, "bias": 1}, "-F_bias"),
        ({"fusion_mode": 1}, "batch norm and activation is unsupported"),
        ({"bias": 1}, "unsupported"),
    ],
)
def test_fusion_configs(fusion, suffix):
    read = read_job(job(config=CONV_CONFIG | fusion), "")
    assert read.problem.key.endswith(suffix) if read.problem else suffix in read.error
