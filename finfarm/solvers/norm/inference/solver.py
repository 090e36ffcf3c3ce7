"""Inference: one pass, with the running statistics."""

from finfarm.core import Target
from finfarm.core.plan import Plan
from finfarm.operations.batchnorm.problem import BatchNorm
from finfarm.solvers.base import Params, ceil_div
from finfarm.solvers.norm.tiling import Tiling, fastest, tilings
from finfarm.solvers.norm.view import BatchNormSolver
from finfarm.solvers.sizes import Size


class BatchNormInference(BatchNormSolver):
    """Inference in one pass, by many short blocks."""

    inference = True

    def space(self, problem: BatchNorm, target: Target) -> list[Params]:
        norm, estimates = self.view(problem), []
        in_flight = (4, 8) if target.platform == "amd" else (2, 4, 8)  # loads of a thread
        for tiling in tilings(norm, target):
            if not tiling.few_registers and target.arch != "cpu":
                continue  # low occupancy buys registers and shared memory, and this kernel needs neither
            for steps in sorted({min(loads // norm.reads, tiling.steps(1)) for loads in in_flight}):
                team, moved = ceil_div(tiling.steps(1), steps), steps * tiling.step_bytes * norm.reads
                # Small blocks keep the access order closest to linear, but each works out its own coefficients.
                overhead = 1 + (16 * tiling.tile + 300) / moved + moved / 3e5
                time = overhead * tiling.estimate_us(team, tiling.steps(team), 0)
                estimates.append((time, tiling.params(steps=steps)))
        return fastest(estimates)

    def plan(self, problem: BatchNorm, target: Target, params: Params) -> Plan:
        norm = self.view(problem)
        tiling = Tiling.of(norm, target, params)
        team, steps = tiling.short_steps(params["steps"])
        kernels = tiling.kernels("inference", Size(team), SHORT_STEPS=steps, PER_CU=tiling.short_per_cu)
        return Plan((kernels.launch("finfarm_batchnorm_inference", tiling.slabs * team, *norm.operands()),))


class BatchNormInferenceDynamic(BatchNormInference):
    """BatchNormInference with the batch and the image's sizes as arguments."""

    dynamic = True
