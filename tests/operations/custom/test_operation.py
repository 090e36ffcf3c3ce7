"""Users' own kernels. Each script runs in a process of its own, since defining a class registers it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import finfarm
from finfarm.db import Store
from finfarm.jobs.tune.tuner import Options, Tuner
from finfarm.jobs.tune.workload import Workload

ROOT = Path(__file__).parents[3]
PREAMBLE = '''
import math, numpy as np, pytest, finfarm
from finfarm.formats import command, parse_problem
from finfarm.sdk import *

class ScaleRows(CustomKernel):
    n: int
    offset: float = 0.0
    dtype: DType = DType.FP32

    scalars = {"gain": 2.0}
    arguments = ("y", "x", "n", "gain")
    source = """
    extern "C" __global__ void scale_rows(DTYPE* y, const DTYPE* x, int n, float gain) {
        int i = blockIdx.x * block_size_x + threadIdx.x;
        if (fault == 2) *(volatile int*)8 = 0;
        if (i < n - (fault == 1)) y[i] = gain * x[i] + OFFSET;
    }"""

    @property
    def tensors(self):
        return Tensor("x", self.dtype, (self.n,), Role.IN), Tensor("y", self.dtype, (self.n,), Role.OUT)

    def reference(self, x, gain):
        return {"y": gain * x + self.offset}

    def space(self, target):
        yield from combinations(fault=(0, 1, 2), block_size_x=(64,))

    def grid(self, params):
        return [ceil_div(self.n, params["block_size_x"])]
'''


@pytest.fixture
def python(tmp_path):
    def python(*arguments, **variables):
        path = os.pathsep.join([str(tmp_path), *sys.path])
        environment = os.environ | {"PYTHONPATH": path, "FINFARM_DB": str(tmp_path / "db"), **variables}
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return python


def test_a_script_s_kernel_is_tuned_found_and_run(python, tmp_path, pool, evaluator, caplog):
    script = """
problem = ScaleRows(100, offset=-0.5)
[result] = finfarm.tune(problem, budget=math.inf).results
verdicts = {each.params["fault"]: each.verdict for each in result.candidates}
assert verdicts == {0: "ok", 1: "wrong_result", 2: "crashed"}, result
assert finfarm.find(problem).results[0].source == "measured"
assert finfarm.find(ScaleRows(7), arch="gfx942").results[0].source == "predicted"
assert (finfarm.run(problem, x=np.ones(100, np.float32), gain=3)["y"] == 2.5).all()

longer = [Tensor(t.name, t.dtype, (101,), t.role) for t in problem.tensors]
for name, edited in {"reference": lambda self, x, gain: {"y": x}, "tensors": longer, "scalars": {"gain": 1.0}}.items():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScaleRows, name, edited)
        assert finfarm.find(problem).results[0].source == "predicted", name
"""
    python("-c", PREAMBLE + script)
    with Store(tmp_path / "db") as store:  # here the operation is unknown
        [tuning] = store.tunings()
        assert [tensor.shape for tensor in tuning.problem.tensors] == [(100,), (100,)]
        Workload(Tuner(store, pool, evaluator), Options()).renew(None, None)
        assert "not installed" in caplog.text and len(store.rows(tuning)) == 3


def test_commands_keys_and_refusals(python):
    script = """
for problem in (ScaleRows(3), ScaleRows(np.int64(2**40), -1e-7, DType.BF16)):
    for text in (problem.key, command(problem), command(problem).upper(), "$ " + command(problem) + "  # note"):
        assert parse_problem(text)[0].problem == problem, text
for text, cause in {
    "scale_rows --offset 1": "--n is missing",
    "scale_rows --n 0": "x is empty",
    "scale_rows --n 2 --offset nan": "finite",
    "scale_rows --n 2 --dtype int4": "must be one of",
    "scale_rows --m 2": "unknown flag",
    "scale_rows-2x1": "has 3 values",
}.items():
    with pytest.raises(finfarm.RefusedError, match=cause):
        parse_problem(text)
with pytest.raises(finfarm.RefusedError, match="built-in"):
    class Bnorm(CustomKernel): ...
with pytest.raises(finfarm.RefusedError, match="Pool.kernel is a member"):
    class Pool(CustomKernel):
        kernel: int

from finfarm.solvers import survey
class Variant(ScaleRows): ...
assert survey(Variant(3), Target.parse("gfx942")) == {"Variant": None}

from finfarm.operations.numpy_bounds import Case, solve
for result, cause in [(0, "a dict of outputs"), ({"z": 0}, "gives no y"), ({"y": [0]}, r"shape .1,., not .3,.")]:
    ScaleRows.reference = lambda self: result
    with pytest.raises(finfarm.RefusedError, match=cause):
        solve(ScaleRows(3), Case({}, {}))

ScaleRows.tensors = [Tensor("y", DType.FP32, (2, 3), Role.OUT)]
for shape in [(6,), (2, 1, 3)]:
    ScaleRows.reference = lambda self: {"y": np.zeros(shape)}
    assert solve(ScaleRows(3), Case({}, {}))["y"].shape == (2, 3)
shape = (3, 2)
with pytest.raises(finfarm.RefusedError, match=r"shape .3, 2., not .2, 3."):
    solve(ScaleRows(3), Case({}, {}))
"""
    python("-c", PREAMBLE + script)


@pytest.mark.slow
def test_an_installed_operation_works_on_the_command_line_and_its_bundle_without_it(python, tmp_path):
    (tmp_path / "softmax.py").write_text((ROOT / "examples/softmax.py").read_text())
    (info := tmp_path / "softmax-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: softmax\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[finfarm.operations]\nsoftmax = softmax:Softmax\n")
    layer = "softmax --rows 3 --columns 200 --dtype FP16"

    def command(*words):
        return json.loads(python("-m", "finfarm", *words, "--json"))["results"][0]

    assert command("tune", layer, "--budget", "0.01", "--baseline")["baseline"]["verdict"] == "ok"
    for arch in ("gfx1100", "sm_90"):
        assert command("compile", layer, "--arch", arch)["kernels"][0]["objects"][0]["arch"] == arch
    command("export", "--format", "bundle", "--out", "bundle")

    bundle = finfarm.Bundle(tmp_path / "bundle")
    assert bundle.commands == [layer]
    assert (bundle.run(layer, x=np.zeros((3, 200), np.float16))["y"] == np.float16(1 / 200)).all()


def test_the_example_is_short():
    assert len((ROOT / "examples/softmax.py").read_text().splitlines()) <= 60
