"""The example solver, installed and used as its author would."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import finfarm
from finfarm import sdk
from finfarm.solvers import registry

ROOT = Path(__file__).parents[1]
LAYER = "convfp16 -n 3 -c 5 -H 7 -W 7 -k 6 -y 1 -x 1 -F 1"


def test_the_guide_explains_every_name_that_is_promised():
    code = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/writing-a-solver.md").read_text()))
    assert set(sdk.__all__) <= set(re.findall(r"\w+", code))


@pytest.mark.slow
def test_the_example_is_tuned_bundled_and_goes_stale_with_its_kernel(tmp_path):
    source, site = shutil.copytree(ROOT / "examples/pointwise", tmp_path / "source"), tmp_path / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True
    )

    def command(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site), "FINFARM_DB": str(tmp_path / "db")}
        words = [sys.executable, "-m", "finfarm", *arguments]
        done = subprocess.run(words, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["results"][0] if "--json" in arguments else done.stdout

    tuned = command("tune", LAYER, "--solver", "Pointwise", "--exhaustive", "--json")
    assert (tuned["best"]["solver"], len(tuned["candidates"])) == ("Pointwise", 4)
    assert {each["verdict"] for each in tuned["candidates"]} <= {"ok", "pruned"}
    assert "4 passed, 0 failed" in command("qualify", "--solver", "Pointwise", "--count", "4")
    for arch in ("gfx942", "sm_90"):
        assert arch in command("compile", LAYER, "--solver", "Pointwise", "--arch", arch)

    command("export", "--format", "bundle", "--out", tmp_path / "bundle")
    assert "Pointwise" not in registry()
    x, w = np.ones((3, 5, 7, 7), np.float16), np.ones((6, 5, 1, 1), np.float16)
    assert (finfarm.Bundle(tmp_path / "bundle").run(LAYER, x=x, w=w)["y"] == 5).all()

    with (site / "finfarm_pointwise/pointwise.hip").open("a") as kernel:
        kernel.write("constexpr int EDITED = 1;\n")
    assert command("find", LAYER, "--json")["source"] == "predicted"
