import random

from finfarm.core import TARGETS, DType
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.solvers.base import ceil_div
from finfarm.solvers.norm.fused.solver import BatchNormTeam
from finfarm.solvers.norm.tiling import tilings


def test_there_is_a_team_size_for_every_number_of_rounds():
    generator = random.Random(0)
    for channels in (1, 2, 3, *generator.sample(range(4, 3000), 20)):
        problem = BatchNorm(Phase.TRAINING, DType.FP16, generator.randint(1, 256), channels, (28, 28))
        for tiling in tilings(BatchNormTeam().view(problem), TARGETS["sm_90"]):
            slabs, resident = tiling.slabs, tiling.resident
            rounds = {ceil_div(slabs, teams) for teams in range(1, min(slabs, resident) + 1)}
            sizes = {min(resident // ceil_div(slabs, count), tiling.steps(1)) for count in rounds}
            assert BatchNormTeam().teams(tiling) == sorted(sizes - {1})
