"""Planted candidates: each gets its verdict, none wins, and the job finishes.

FINFARM_TEST_DEVICE=nvidia:0 (or amd:0) runs these on a GPU.
"""

import os
import signal
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from finfarm import solvers
from finfarm.backends import open_device
from finfarm.backends.base import DeviceError
from finfarm.core import TARGETS, DType, RefusedError, Role
from finfarm.core.plan import WORKSPACE, Buffer, Build, Launch, Plan, Scalar
from finfarm.operations.buffers import DeviceBuffers
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.tuning import evaluator_process
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.evaluator_process import Entry
from finfarm.tuning.search import search
from finfarm.tuning.verifier import Verifier
from finfarm.tuning.verifier import builds as check_builds

DATA = Conv(Direction.BACKWARD_DATA, DType.FP32, 2, 8, 8, (1, 16), (1, 1), (1, 8), (0, 0), (1, 2), (1, 1))
WEIGHTS = replace(
    DATA, direction=Direction.BACKWARD_WEIGHTS, dtype=DType.FP16, n=2048, image=(1, 64), out=(1, 32)
)


def planted(p, fault, factor=1.0):
    sizes = {"BATCH": p.n, "C": p.c, "K": p.k, "PLANE": p.image[1]}
    build = Build.of(
        "faults.hip", {**sizes, "ELEMENT": p.dtype.ctype, "FAULT": fault}, "tests.tuning.planted"
    )
    *_, result = tensors = sorted(p.tensors, key=lambda t: t.role is Role.OUT)
    args = (*(Buffer(t.name) for t in tensors), Buffer(WORKSPACE), Scalar("float", factor))
    return Plan((Launch(build, p.direction.name.lower(), (result.size // 64, 1, 1), 64, args),), workspace=4)


def evaluate(p, plan, pool, evaluator, **options):
    return evaluator.evaluate(p, plan, pool.compile(plan, evaluator.info.target), **options)


@pytest.mark.parametrize(
    ("problem", "fault", "factor", "evidence"),
    [
        (DATA, "nothing", 1, "256 of 256 elements"),
        (DATA, "tail", 1, "is nan, not 0"),
        (DATA, "half_only", 1, "128 of 256 elements"),
        (DATA, "one_element", 1, "dx[0, 5, 0, 5] is nan"),
        (DATA, "scaled", 0, "elements are wrong"),
        (DATA, "scaled", 1.15, "elements are wrong"),
        (DATA, "scaled", 100, "elements are wrong"),
        (DATA, "tf32", 1, "elements are wrong"),
        (DATA, "past_end", 1, "wrote outside dx"),
        (DATA, "before_start", 1, "wrote outside dx"),
        (DATA, "input", 1, "changed its input dy"),
        (DATA, "workspace", 1, "is nan"),
        (WEIGHTS, "scaled", 1.0009, "RMS error"),
        (WEIGHTS, "fp16_sum", 1, "elements are wrong"),
        (WEIGHTS, "lost_slice", 1, "elements are wrong"),
        (replace(WEIGHTS, dtype=DType.BF16), "lost_slice", 1, "elements are wrong"),
        (replace(WEIGHTS, dtype=DType.FP32), "tf32", 1, "on random values"),
    ],
)
def test_wrong_results(problem, fault, factor, evidence, pool, evaluator):
    assert (
        evaluate(problem, planted(problem, "none"), pool, evaluator).verdict == "ok"
    )  # leaves right values behind
    found = evaluate(problem, planted(problem, fault, float(factor)), pool, evaluator)
    assert (found.verdict, found.time_ms) == ("wrong_result", None)
    assert evidence in found.evidence


def test_a_device_that_stops_running_kernels_passes_nothing(pool, monkeypatch):
    device, plan = open_device(), planted(DATA, "none")
    tools = [pool.submit(build, device.info.target).result() for build in check_builds(DATA)]
    modules = {used.kernel: device.load(code.binary) for code in tools for used in code.kernels}
    with closing(Verifier(DeviceBuffers(device, modules), DATA)) as verifier:
        entry = Entry(plan, pool.compile(plan, device.info.target))
        monkeypatch.setattr(device, "kernel", lambda *_: lambda *_: None)
        with entry.open(verifier) as program, pytest.raises(DeviceError, match="does not run the checking"):
            verifier.verify_quick(program)


def test_one_unit_in_the_last_place_passes(pool, evaluator):
    assert evaluate(WEIGHTS, planted(WEIGHTS, "one_ulp"), pool, evaluator).verdict == "ok"


def test_a_hopeless_kernel_is_cut_short(pool, evaluator):
    best = evaluate(DATA, planted(DATA, "none"), pool, evaluator)
    found = evaluate(DATA, planted(DATA, "slow"), pool, evaluator, best_ms=best.time_ms)
    assert found.verdict in ("pruned", "timed_out")


FAULTS = ["none", "nothing", "not a name", "illegal", "endless", "half_only"]


class Planted(solvers.Solver):
    """Right with its default parameters, and wrong with all others."""

    kind = Conv

    def space(self, problem, target):
        return [{"fault": index} for index in range(len(FAULTS))]

    def plan(self, problem, target, params):
        return planted(problem, FAULTS[params["fault"]])


def test_the_search_outlives_every_fault(pool, monkeypatch):
    monkeypatch.setitem(solvers.registry(), "Planted", Planted())
    with Evaluator(patience=2) as evaluator:
        outcomes = list(search(DATA, pool, evaluator, budget=float("inf"), solvers=[Planted()]))
    found = {FAULTS[o.candidate.params["fault"]]: o.measurement for o in outcomes}
    assert {fault: measurement.verdict for fault, measurement in found.items()} == {
        "none": "ok",
        "nothing": "wrong_result",
        "not a name": "compile_error",
        "illegal": "crashed",
        "endless": "timed_out",
        "half_only": "wrong_result",
    }
    assert not any(measurement.outside_cause for measurement in found.values())
    assert "faults.hip" in found["not a name"].evidence
    assert [fault for fault, measurement in found.items() if measurement.time_ms] == ["none"]


def test_another_arch_is_refused_naming_both(pool, evaluator):
    with pytest.raises(RefusedError, match=f"gfx908: this device is {evaluator.info.target.arch}.*compile"):
        evaluator.admit(DATA, TARGETS["gfx908"])
    plan = planted(DATA, "none")
    with pytest.raises(RefusedError, match="code object is for sm_80"):
        evaluator.verify(DATA, plan, pool.compile(plan, TARGETS["sm_80"]))


def test_a_problem_too_large_for_the_device_is_refused(evaluator):
    with pytest.raises(RefusedError, match="GiB"):
        evaluator.admit(replace(DATA, n=2**40), evaluator.info.target)


class Killed:
    def open(self, verifier):
        os.kill(os.getpid(), signal.SIGKILL)


class Crowded:
    def open(self, verifier):
        verifier.device.allocate(2**60)


@pytest.mark.parametrize("entrant", [Killed(), Crowded()])
def test_a_killed_process_and_a_full_device_are_outside_causes(evaluator, entrant):
    [found] = evaluator.race(DATA, [entrant])
    assert found.outside_cause and found.time_ms is None


def test_a_workspace_that_can_never_fit_is_the_candidates_own_fault(pool, evaluator):
    found = evaluate(DATA, replace(planted(DATA, "none"), workspace=2**60), pool, evaluator)
    assert (found.verdict, found.outside_cause) == ("pruned", False)


def test_a_driver_that_hangs_is_given_up_on(monkeypatch):
    def describe(name, seconds):
        evaluator_process.open_device = lambda name: time.sleep(600)
        return opened(name, seconds)

    opened = evaluator_process.describe
    monkeypatch.setattr("finfarm.tuning.evaluator.evaluator_process", SimpleNamespace(describe=describe))
    with (
        Evaluator(patience=0.05) as hanging,
        pytest.raises(RefusedError, match="did not answer within"),
    ):
        _ = hanging.info
