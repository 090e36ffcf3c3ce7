"""A kernel for each pass."""

from finfarm.backends.plan import WORKSPACE, Buffer, Launch, Plan
from finfarm.problems import BatchNorm, Phase, Target
from finfarm.solvers.base import Params, Solver
from finfarm.solvers.batchnorm.tiling import Tiling, fastest, operands, tilings


class BatchNormSplit(Solver[BatchNorm]):
    """Splits each reduction over enough blocks to fill the chip, and reads the data twice."""

    kind = BatchNorm
    precedence = 1  # it fills the chip whatever the shape

    def why_not(self, problem: BatchNorm, target: Target) -> str | None:
        return "inference has no statistics to compute" if problem.phase is Phase.INFERENCE else None

    def space(self, problem: BatchNorm, target: Target) -> list[Params]:
        return fastest(
            [
                (tiling.estimate_us(team, 0, pause_us=4), tiling.params(team=team))
                for tiling in tilings(problem, target)
                for team in {
                    max(1, min(waves * tiling.resident // tiling.slabs, tiling.steps(1))) for waves in (1, 4)
                }
            ]
        )

    def plan(self, problem: BatchNorm, target: Target, params: Params) -> Plan:
        tiling, team = Tiling.of(problem, target, params), params["team"]
        build, grid = tiling.build("split", team), (tiling.slabs * team, 1, 1)
        args = (*operands(problem), Buffer(WORKSPACE))
        launches = (Launch(build, kernel, grid, tiling.threads, args) for kernel in ("sum", "apply"))
        return Plan(tuple(launches), tiling.shares_bytes(team))
