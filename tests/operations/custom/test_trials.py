import json
import subprocess
import sys
from pathlib import Path

import pytest

EVIDENCE = {
    "softmax_overflows": "on outliers",
    "fixed_epsilon": "on epsilon 0.001",
    "one_pass": "on a large mean",
    "unbiased": "as `rows --kind 8 --columns 2048",
    "gather_stops_early": "on random values",
    "relu_hides_nan": "on NaN in x",
    "relu_through_fp16": "on tiny values",
}


@pytest.mark.slow
def test_right_kernels_pass_and_wrong_ones_do_not(tmp_path, monkeypatch):
    monkeypatch.setenv("FINFARM_DB", str(tmp_path / "finfarm.db"))
    found = json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("planted.py")]))
    assert {name: evidence for name, evidence in found.items() if name not in EVIDENCE} == dict.fromkeys(
        ("softmax", "layer_norm", "gather", "log", "relu"), ""
    )
    for name, start in EVIDENCE.items():
        assert found[name].startswith(start), f"{name}: {found[name]}"
