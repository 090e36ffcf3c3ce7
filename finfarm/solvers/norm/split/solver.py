"""A kernel for each pass, and a small one between them."""

from collections.abc import Mapping
from dataclasses import replace

from finfarm.core import Target
from finfarm.core.operation import P
from finfarm.core.plan import WORKSPACE, Buffer, Launch, Plan
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.epilogue import NO_EPILOGUE
from finfarm.operations.groupnorm.problem import GroupNorm
from finfarm.solvers.base import Params, ceil_div, round_up
from finfarm.solvers.norm.tiling import Tiling, fastest, tilings
from finfarm.solvers.norm.view import BatchNormSolver, GroupNormSolver, NormSolver
from finfarm.solvers.sizes import Size


class Split(NormSolver[P]):
    """`team` blocks share a tile in the first pass. In the second, each thread takes `steps` vectors.

    The dynamic form has no fixed team: it has as many blocks as fill the chip `rounds` times.
    """

    precedence = 1  # it fills the chip whatever the shape

    def space(self, problem: P, target: Target) -> list[Params]:
        norm, estimates = self.view(problem), []
        for tiling in tilings(norm, target):
            most = (4 if tiling.few_registers else 8) // min(norm.reads, 2)
            for rounds in (1, 4):
                team = _team(tiling, rounds)
                blocks = {"rounds": rounds} if self.dynamic else {"team": team}
                for steps in (most, most // 2):
                    overhead = (
                        1 + (4 * norm.coefficients * tiling.tile + 300) / (steps * tiling.step_bytes) / 2
                    )
                    params = tiling.params(**blocks, steps=min(steps, tiling.steps(1)))
                    estimates.append((overhead * tiling.estimate_us(team, 0, 4), params))
        return fastest(estimates)

    def plan(self, problem: P, target: Target, params: Params) -> Plan:
        norm, steps = self.view(problem), params["steps"]
        tiling = Tiling.of(norm, target, params)
        team = _team(tiling, params["rounds"]) if self.dynamic else params["team"]
        table = tiling.partials_bytes(team * tiling.tiles)
        terms = table + round_up(4 * norm.coefficients * norm.images * norm.channels, 16)
        end = terms + tiling.terms_bytes(team)
        if not norm.three_passes:
            return Plan(tuple(_launches(tiling, team, steps, table, terms, {})), end)

        # The forward pass's first two kernels save the statistics in the workspace.
        saved = {
            "saved_mean": Buffer(WORKSPACE, end),
            "saved_inv_std": Buffer(WORKSPACE, end + 4 * norm.channels),
        }
        forward = replace(norm, phase=Phase.TRAINING, saved=True, epilogue=NO_EPILOGUE)
        statistics, backward = (
            _launches(replace(tiling, norm=each), team, steps, table, terms, saved)
            for each in (forward, replace(norm, saved=True))
        )
        return Plan((*statistics[:2], *backward), end + 8 * norm.channels)


def _team(tiling: Tiling, rounds: int) -> int:
    return max(1, min(rounds * tiling.resident // (tiling.slabs * tiling.tiles), tiling.steps(1)))


def _launches(
    tiling: Tiling, team: int, steps: int, table_at: int, terms_at: int, saved: Mapping[str, Buffer]
) -> list[Launch]:
    norm, tiles = tiling.norm, tiling.slabs * tiling.tiles
    apply_team, steps = tiling.short_steps(steps)
    lanes = tiling.lanes_for(max(team * tiling.tiles, norm.group))
    kernels = tiling.kernels(
        "split", Size(team), GROUP_LANES=lanes, SHORT_STEPS=steps, APPLY_PER_CU=tiling.short_per_cu
    )
    operands, partials, table = norm.operands(saved), Buffer(WORKSPACE), Buffer(WORKSPACE, table_at)
    terms = Buffer(WORKSPACE, terms_at) if norm.has_terms else Buffer(None)

    def launch(kernel: str, blocks: int, *buffers: Buffer) -> Launch:
        return kernels.launch(f"{norm.prefix}_split_{kernel}", blocks, *operands, *buffers)

    groups = norm.images * norm.channels // norm.group
    return [
        launch("sums", tiles * team, partials, terms),
        launch("coefficients", ceil_div(groups * lanes, tiling.threads), partials, table),
        launch("apply", tiles * apply_team, table),
        *tiling.parameter_gradients(kernels, team, terms_at),
    ]


class BatchNormSplit(Split[BatchNorm], BatchNormSolver):
    """Splits each reduction over enough blocks to fill the chip, and reads the data twice."""


class GroupNormSplit(Split[GroupNorm], GroupNormSolver):
    """Splits each group over enough blocks to fill the chip, and reads the data twice."""


class BatchNormSplitDynamic(BatchNormSplit):
    """BatchNormSplit with the batch and the image's sizes as arguments."""

    dynamic = True


class GroupNormSplitDynamic(GroupNormSplit):
    """GroupNormSplit with the batch and the image's sizes as arguments."""

    dynamic = True
