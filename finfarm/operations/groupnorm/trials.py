"""A group norm's trials."""

from dataclasses import replace

from finfarm.operations.epilogue import Epilogue
from finfarm.operations.groupnorm.problem import GroupNorm
from finfarm.operations.norm.cells import Cells
from finfarm.operations.norm.trials import NormTrials


class GroupNormTrials(NormTrials[GroupNorm]):
    @property
    def cells(self) -> Cells:
        p = self.problem
        rows, plane = (p.pixels, 1) if p.channels_last else (1, p.pixels)
        return Cells(p.n, rows, p.groups, p.group_size, plane)

    @property
    def epilogue(self) -> Epilogue:
        return self.problem.epilogue

    @property
    def vendor_gain(self) -> float:
        """PyTorch keeps scale, bias and statistics in the data's type. Backward sums dy · x, with the mean in it."""
        return max(self.rounding_gain, 16 if self.problem.backward else 1)

    def cropped(self, batch: int, side: int) -> "GroupNormTrials":
        p = self.problem
        return GroupNormTrials(
            replace(p, n=min(p.n, batch), image=tuple(min(size, side) for size in p.image))
        )
