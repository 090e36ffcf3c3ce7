"""A batch norm's trials."""

from dataclasses import replace

from finfarm.operations.batchnorm.problem import BatchNorm
from finfarm.operations.epilogue import Epilogue
from finfarm.operations.norm.cells import Cells
from finfarm.operations.norm.trials import NormTrials


class BatchNormTrials(NormTrials[BatchNorm]):
    @property
    def cells(self) -> Cells:
        return Cells(1, self.problem.rows, self.problem.features, 1, self.problem.plane)

    @property
    def epilogue(self) -> Epilogue:
        return self.problem.epilogue

    @property
    def vendor_gain(self) -> float:
        return self.rounding_gain if self.epilogue else 1.0

    def cropped(self, batch: int, side: int) -> "BatchNormTrials":
        p = self.problem
        return BatchNormTrials(
            replace(p, n=min(p.n, batch), image=tuple(min(size, side) for size in p.image))
        )
