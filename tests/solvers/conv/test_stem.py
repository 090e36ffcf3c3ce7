"""The stems of real networks, at sizes where a block takes several tiles and a strip spans images."""

from random import Random

import pytest

from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.solvers.conv.stem.solver import ConvStem
from finfarm.tuning.records import Candidate
from finfarm.tuning.sweep import Case, sweep
from tests.solvers.spelling import LAST

RESNET = "convfp16 -n 3 -c 3 -H 40 -W 80 -k 64 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2"
OTHERS = {
    "vgg": "convbfp16 -n 2 -c 3 -H 18 -W 152 -k 64 -y 3 -x 3 -p 1 -q 1",
    "inception": "convfp16 -n 3 -c 3 -H 35 -W 75 -k 32 -y 3 -x 3 -u 2 -v 2",
    "alexnet": "convfp16 -n 2 -c 3 -H 48 -W 96 -k 24 -y 11 -x 11 -p 2 -q 2 -u 4 -v 4",
    "swin": "convfp16 -n 2 -c 3 -H 56 -W 112 -k 96 -y 4 -x 4 -u 4 -v 4",
}


def problems(shape, layouts=("", LAST)):
    return [request.problem for layout in layouts for request in parse_problem(f"{shape} -F 0 {layout}")]


def failures(shape, arch, pick, pool, evaluator):
    solver, target = ConvStem(), TARGETS[arch].imitated(num_cu=1)
    chosen = [(problem, pick(solver.space(problem, target))) for problem in problems(shape)]
    todo = [Case(p, Candidate(solver.name, params, solver.plan(p, target, params))) for p, params in chosen]
    return [
        f"{case.problem.key} {case.candidate.params}: {failure.evidence}"
        for case, failure in sweep(todo, target, pool, evaluator)
        if failure
    ]


@pytest.mark.full
@pytest.mark.parametrize("arch", ["sm_90", "gfx90a", "gfx1100", "gfx1201"])
def test_resnet_with_the_defaults(arch, pool, evaluator):
    assert not failures(RESNET, arch, lambda space: space[0], pool, evaluator)


@pytest.mark.full
@pytest.mark.parametrize("network", OTHERS)
def test_other_networks(network, pool, evaluator):
    assert not failures(OTHERS[network], "sm_90", Random(network).choice, pool, evaluator)


def test_a_batch_past_32_bits_is_planned_and_such_an_image_is_declined():
    target = TARGETS["sm_90"]
    for problem in problems("convfp16 -n 8000 -c 3 -H 224 -W 224 -k 64 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2"):
        assert ConvStem().why_not(problem, target) is None
        assert ConvStem().plan(problem, target, ConvStem().space(problem, target)[0]).workspace < 2**25
    for problem in problems("convfp16 -n 1 -c 3 -H 8192 -W 8192 -k 64 -y 3 -x 3"):
        assert "32-bit" in ConvStem().why_not(problem, target)
