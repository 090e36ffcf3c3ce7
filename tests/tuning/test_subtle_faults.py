"""Kernels that are right on ordinary values and wrong all the same: one for each kind of fault."""

import re
from dataclasses import replace
from math import inf, nan, prod
from pathlib import Path

import pytest

from finfarm import solvers
from finfarm.core.plan import WORKSPACE, Buffer, Build, Launch, Plan, Scalar, Setting
from finfarm.formats import parse_problem
from finfarm.sdk import Conv
from finfarm.tuning.records import Verified
from finfarm.tuning.search import search

SOURCE = (Path(__file__).parent / "planted" / "subtle.hip").read_text()
FAULTS = re.findall(r"\w+", re.search(r"enum Fault \{(.*?)\}", SOURCE, re.DOTALL)[1])
CONV = "-n 1 -c 16 -H 1 -W 60 -k 16 -y 1 -x 1 -F 1"
FP16, BF16 = f"convfp16 {CONV}", f"convbfp16 {CONV}"
NORM = "bnorm -n 4 -c 16 -H 4 -W 4 -m 1 --forw 1 -r 1"


class Planted(solvers.Solver):
    def __init__(self, kind, fault, **claims):
        self.kind, self.fault, self.claims = kind, fault, claims

    def space(self, problem, target):
        return [{"fault": FAULTS.index(self.fault)}]

    def plan(self, p, target, params):
        macros = {"ELEMENT": p.dtype.ctype, "C": p.c, "PLANE": 60}
        if self.kind is Conv:
            kernel, args = "pointwise", [*map(Buffer, ("x", "w", "y", WORKSPACE))]
        else:
            kernel, args = (
                "batch_norm",
                [*map(Buffer, ("x", "scale", "bias", "y", "running_mean", "running_var"))],
            )
            args += [
                Setting("epsilon"),
                Setting("momentum"),
                Scalar("int", p.n),
                Scalar("int", prod(p.image)),
            ]
        build = Build.of("subtle.hip", macros, "tests.tuning.planted")
        launch = Launch(build, kernel, (1, 1, 1), 64, (*args, Scalar("int", params["fault"])))
        return replace(Plan((launch,), workspace=1024), **self.claims)


@pytest.fixture
def verdict(pool, evaluator, monkeypatch):
    def final(command, fault, **claims):
        problem = parse_problem(command)[0].problem
        solver = Planted(type(problem), fault, **claims)
        monkeypatch.setitem(solvers.registry(), solver.name, solver)
        return list(search(problem, pool, evaluator, budget=inf, solvers=[solver]))[-1].measurement

    return final


@pytest.mark.parametrize(
    ("command", "fault", "evidence"),
    [
        (BF16, "none", None),
        (BF16, "clamps", "ReLU outputs"),
        (BF16, "through_fp16", "elements are wrong"),
        (BF16, "truncates", "RMS error"),
        (BF16, "rounds_twice", "elements are wrong"),
        (BF16, "flushes", "tiny x"),
        (BF16, "stops_at_zero", "ReLU outputs"),
        (BF16, "skips_zeros", "NaN in x"),
        (BF16, "scales_by_largest", "zeros in w"),
        (BF16, "hides_nan", "is 0, not nan"),
        (BF16, "hides_infinity", "infinities in x"),
        (BF16, "spreads_nan", "must declare spreads_nan"),
        (BF16, "wants_alignment", "aligned no more than promised"),
        (BF16, "caches_in_workspace", "of an earlier call"),
        (BF16, "caches_by_first", "depends on earlier calls"),
        (BF16, "caches_in_global", "small integers"),
        (BF16, "adds_to_output", "when it was timed|of an earlier call"),
        (BF16, "tires", "when it was timed"),
        (FP16, "none", None),
        (FP16, "fp16_products", "RMS error|elements are wrong"),
        (FP16, "saturates", "65504"),
        (FP16, "copies_guard", "wrote outside y"),
        (NORM, "none", None),
        (NORM, "fixed_epsilon", "elements are wrong"),
        (NORM, "fixed_momentum", "running_"),
        (NORM, "one_pass", "elements are wrong"),
        ("bnorm -n 128 -c 1 -H 28 -W 28 -m 1 --forw 1 -r 1", "biased", "running_var"),
        pytest.param(BF16, "no_bounds_check", "wrote outside y", marks=pytest.mark.slow),
    ],
)
def test_only_the_right_kernel_may_be_served(verdict, command, fault, evidence):
    found = verdict(command, fault)
    if evidence is None:
        assert (found.verdict, found.verified, found.evidence) == ("ok", Verified.FULL, "")
    else:
        assert found.verdict == "wrong_result"
        assert re.search(evidence, found.evidence), found.evidence


@pytest.mark.parametrize("fault", ["reads_after", pytest.param("reads_before", marks=pytest.mark.slow)])
def test_a_read_out_of_bounds_faults_even_if_its_value_is_dropped(verdict, fault, evaluator):
    if evaluator.info.target.platform == "amd":
        pytest.skip("buffers have no unmapped pages round them on AMD GPUs")
    assert verdict(BF16, fault).verdict == "crashed"


@pytest.mark.parametrize(
    ("fault", "claims"), [("spreads_nan", {"spreads_nan": True}), ("wants_alignment", {"alignment": 64})]
)
def test_a_plan_may_declare_what_it_cannot_keep(verdict, fault, claims):
    assert verdict(BF16, fault, **claims).servable


def test_declaring_that_nan_spreads_does_not_allow_hiding_it(verdict):
    assert "is 0, not nan" in verdict(BF16, "hides_nan", spreads_nan=True).evidence


@pytest.mark.parametrize("gain", [128, 1e9, inf, nan, -1])
def test_an_error_gain_excuses_no_wrong_result(verdict, gain):
    assert verdict(BF16, "signs_only", error_gain=gain).verdict == "wrong_result"
