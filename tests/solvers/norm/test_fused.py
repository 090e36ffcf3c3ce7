import random

import pytest

from finfarm.core import TARGETS, DType
from finfarm.formats import parse_problem
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.solvers.base import ceil_div
from finfarm.solvers.norm.fused.solver import BatchNormTeam, GroupNormTeam
from finfarm.solvers.norm.tiling import tilings


def test_there_is_a_team_size_for_every_number_of_rounds():
    generator = random.Random(0)
    for channels in (1, 2, 3, *generator.sample(range(4, 3000), 20)):
        problem = BatchNorm(Phase.TRAINING, DType.FP16, generator.randint(1, 256), channels, (28, 28))
        for tiling in tilings(BatchNormTeam().view(problem), TARGETS["sm_90"]):
            slabs, resident = tiling.slabs, tiling.resident
            rounds = {ceil_div(slabs, teams) for teams in range(1, min(slabs, resident) + 1)}
            sizes = {min(resident // ceil_div(slabs, count), tiling.steps(1)) for count in rounds}
            assert [each["team"] for each in BatchNormTeam().teams(tiling)] == sorted(sizes - {1})


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_one_image_with_32_groups_fills_the_chip(layout):
    problem = parse_problem(f"groupnormfp16 -n 1 -c 512 -H 128 -W 128 -g 32 -m 1 --layout {layout}")[
        0
    ].problem
    for target in (TARGETS["sm_90"], TARGETS["gfx942"]):
        solver = GroupNormTeam()
        (launch,) = solver.plan(problem, target, solver.space(problem, target)[0]).launches
        assert launch.grid[0] >= 0.9 * target.num_cu
