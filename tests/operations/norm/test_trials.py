"""Norm kernels with planted faults, and the trial that exposes each."""

from pathlib import Path

import pytest

from finfarm.core.plan import Build, Launch, Plan, Scalar
from finfarm.core.registry import operation_of
from finfarm.formats import parse_problem
from finfarm.operations.batchnorm.problem import Phase
from finfarm.solvers import applicable

BATCH = "-n 4 -c 8 -H 2 -W 3 -m 1"
TRAINING = f"bnormfp16 {BATCH} --forw 1 -s 1 -r 1 --epilogue add,relu"
INFERENCE = f"bnormbfp16 {BATCH} --forw 2 --layout NHWC"
BACKWARD = f"bnormfp16 {BATCH} --forw 0 -b 1 -s 1 --epilogue add,relu"
RECOMPUTING = f"bnormbfp16 {BATCH} --forw 0 -b 1"
GROUP = "-n 2 -c 12 -H 2 -W 3 -g 4 -m 1"
GROUP_FORWARD = f"groupnormbfp16 {GROUP} -F 1"
GROUP_BACKWARD = f"groupnorm {GROUP} -F 2 --layout NHWC --epilogue leaky_relu"

CASES = [
    (TRAINING, "NONE", None),
    (TRAINING, "FIXED_EPSILON", "a trained network"),
    (TRAINING, "FIXED_MOMENTUM", "a trained network"),
    (TRAINING, "TAKES_ZERO_SCALE_FOR_ONE", "a trained network"),
    (TRAINING, "SKIPS_ZEROS", "ReLU outputs"),
    (TRAINING, "BIASED_VARIANCE", "random values"),
    (TRAINING, "ROUNDS_TWICE", "random values"),
    (TRAINING, "CLAMPS_X", "huge values"),
    (TRAINING, "SATURATES", "past the end"),
    (TRAINING, "DROPS_NAN", "NaN in x"),
    (TRAINING, "RELU_DROPS_NAN", "NaN in x"),
    (BACKWARD, "NONE", None),
    (BACKWARD, "IGNORES_RESIDUAL", "random values"),
    (BACKWARD, "UNMASKED_DRESIDUAL", "random values"),
    (BACKWARD, "PASSES_AT_THE_KINK", "a trained network"),
    (BACKWARD, "SATURATES", "huge values|past the end"),
    (INFERENCE, "NONE", None),
    (INFERENCE, "DROPS_INFINITY", "infinities in x"),
    (INFERENCE, "DROPS_NAN_VARIANCE", "NaN in running_var"),
    (RECOMPUTING, "NONE", None),
    (RECOMPUTING, "DROPS_OFFSET", "random values"),
    (RECOMPUTING, "DROPS_TILT", "random values"),
    (RECOMPUTING, "SKIPS_BALANCED_DY", "sums of zero"),
    (GROUP_FORWARD, "NONE", None),
    (GROUP_FORWARD, "FLUSHES_X", "tiny values"),
    (GROUP_FORWARD, "FLOORED_EPSILON", "tiny values"),
    (GROUP_FORWARD.replace("-m 1", "-m 0"), "FLUSHES_Z", "a large epsilon"),
    (GROUP_BACKWARD, "NONE", None),
    (GROUP_BACKWARD, "READS_FIRST_IMAGE", "random values"),
    (GROUP_BACKWARD, "FIXED_SLOPE", "a trained network"),
]
FAULTS = list(dict.fromkeys(fault for _, fault, _ in CASES))


def planted(problem, fault, target):
    norm = applicable(problem, target)[0].view(problem)
    macros = {"ELEMENT": norm.dtype.ctype, "FAULTS": ",".join(FAULTS), **norm.epilogue.macros}
    source = Path(__file__).with_name("planted.hip").read_text(encoding="utf-8")
    build = Build("planted.hip", tuple(macros.items()), source=source)
    sizes = (norm.images, norm.rows, norm.channels // norm.group, norm.group, norm.plane)
    numbers = (*sizes, int(norm.phase is Phase.INFERENCE), FAULTS.index(fault))
    args = (*norm.operands(), *(Scalar("int", number) for number in numbers))
    return Plan((Launch(build, "planted", (1, 1, 1), 64, args),))


@pytest.mark.parametrize(("command", "fault", "trials"), CASES)
def test_each_fault_fails_its_trial(command, fault, trials, pool, evaluator):
    problem, target = parse_problem(command)[0].problem, evaluator.info.target
    plan = planted(problem, fault, target)
    failure = evaluator.verify(problem, plan, pool.compile(plan, target))
    if trials is None:
        assert failure is None
    else:
        assert any(trial in failure.evidence for trial in trials.split("|")), failure.evidence


def test_a_large_problem_is_also_verified_where_a_biased_variance_shows(pool, evaluator):
    large = parse_problem("bnorm -n 32 -c 4 -H 56 -W 56 -m 1 --forw 1 -r 1")[0].problem
    small, target = next(iter(operation_of(large).trials(large).smaller())), evaluator.info.target
    plan = planted(small, "BIASED_VARIANCE", target)
    assert "running_var" in evaluator.verify(small, plan, pool.compile(plan, target)).evidence
