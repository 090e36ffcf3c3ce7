"""Inference: one pass, with the running statistics."""

from finfarm.core import Target
from finfarm.core.plan import Launch, Plan
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.solvers.base import Params, Solver, ceil_div
from finfarm.solvers.batchnorm.tiling import Tiling, fastest, operands, tilings


class BatchNormInference(Solver[BatchNorm]):
    """Inference in one pass, by many short blocks."""

    kind = BatchNorm

    def why_not(self, problem: BatchNorm, target: Target) -> str | None:
        return None if problem.phase is Phase.INFERENCE else "it computes no statistics"

    def space(self, problem: BatchNorm, target: Target) -> list[Params]:
        estimates = []
        for tiling in tilings(problem, target):
            if tiling.threads * tiling.per_cu < 1024 and target.arch != "cpu":
                continue  # low occupancy buys registers and shared memory, and this kernel needs neither
            for steps in {min(steps, tiling.steps(1)) for steps in (2, 4, 8)}:
                team = ceil_div(tiling.steps(1), steps)
                # Small blocks keep the access order closest to linear, but each works out its own coefficients.
                overhead = (
                    1
                    + (16 * tiling.slab + 300) / (steps * tiling.step_bytes)
                    + steps * tiling.step_bytes / 3e5
                )
                estimates.append(
                    (overhead * tiling.estimate_us(team, tiling.steps(team), 0), tiling.params(steps=steps))
                )
        return fastest(estimates)

    def plan(self, problem: BatchNorm, target: Target, params: Params) -> Plan:
        tiling = Tiling.of(problem, target, params)
        team = ceil_div(tiling.steps(1), params["steps"])
        # No block waits for another, and on AMD a bound on the registers only makes the compiler spill.
        per_cu = 1 if target.platform == "amd" else tiling.per_cu
        build, grid = tiling.build("inference", team, PER_CU=per_cu), (tiling.slabs * team, 1, 1)
        return Plan(
            (
                Launch(
                    build, "finfarm_batchnorm_inference", grid, tiling.threads, operands(problem), early=True
                ),
            )
        )
