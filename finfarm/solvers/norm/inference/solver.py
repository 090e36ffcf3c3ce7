"""Inference: one pass, with the running statistics."""

from finfarm.core import Target
from finfarm.core.plan import Launch, Plan
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.solvers.base import Params, ceil_div
from finfarm.solvers.norm.tiling import Tiling, fastest, tilings
from finfarm.solvers.norm.view import BatchNormSolver


class BatchNormInference(BatchNormSolver):
    """Inference in one pass, by many short blocks."""

    def why_not(self, problem: BatchNorm, target: Target) -> str | None:
        return None if problem.phase is Phase.INFERENCE else "it computes no statistics"

    def space(self, problem: BatchNorm, target: Target) -> list[Params]:
        norm, estimates = self.view(problem), []
        for tiling in tilings(norm, target):
            if not tiling.few_registers and target.arch != "cpu":
                continue  # low occupancy buys registers and shared memory, and this kernel needs neither
            for steps in sorted({min(loads // norm.reads, tiling.steps(1)) for loads in (2, 4, 8)}):
                team, moved = ceil_div(tiling.steps(1), steps), steps * tiling.step_bytes * norm.reads
                # Small blocks keep the access order closest to linear, but each works out its own coefficients.
                overhead = 1 + (16 * tiling.tile + 300) / moved + moved / 3e5
                time = overhead * tiling.estimate_us(team, tiling.steps(team), 0)
                estimates.append((time, tiling.params(steps=steps)))
        return fastest(estimates)

    def plan(self, problem: BatchNorm, target: Target, params: Params) -> Plan:
        norm = self.view(problem)
        tiling = Tiling.of(norm, target, params)
        team = ceil_div(tiling.steps(1), params["steps"])
        build = tiling.build("inference", team, PER_CU=tiling.short_per_cu)
        grid = (tiling.slabs * team, 1, 1)
        return Plan(
            (Launch(build, "finfarm_batchnorm_inference", grid, tiling.threads, norm.operands(), early=True),)
        )
