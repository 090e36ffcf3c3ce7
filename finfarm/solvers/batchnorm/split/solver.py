"""A kernel for each pass."""

from finfarm.core import Target
from finfarm.core.plan import WORKSPACE, Buffer, Clear, Launch, Plan
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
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
                (tiling.estimate_us(team, 0, 4 + 2 * atomic, atomic), tiling.params(team=team, atomic=atomic))
                for tiling in tilings(problem, target)
                for team in {
                    max(1, min(n * tiling.resident // tiling.slabs, tiling.steps(1))) for n in (1, 4)
                }
                for atomic in tiling.exchanges(team)
            ]
        )

    def plan(self, problem: BatchNorm, target: Target, params: Params) -> Plan:
        tiling, team, atomic = Tiling.of(problem, target, params), params["team"], params["atomic"]
        build, grid = tiling.build("split", team, ATOMIC=atomic), (tiling.slabs * team, 1, 1)
        args, shares = (*operands(problem), Buffer(WORKSPACE)), tiling.shares_bytes(team, atomic)
        clears = [Clear(Buffer(WORKSPACE), shares)] if atomic else []
        launches = [
            Launch(build, kernel, grid, tiling.threads, args, early=True)
            for kernel in ("finfarm_batchnorm_split_sums", "finfarm_batchnorm_split_apply")
        ]
        return Plan((*clears, *launches), shares, deterministic=not atomic)
