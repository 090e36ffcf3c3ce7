"""A norm's tensor as cells: one channel of one image."""

from dataclasses import dataclass

import numpy as np

from finfarm.core.tensor import Array

IMAGES, WITHIN_GROUP = 0, 2  # axes of an array of cells


@dataclass(frozen=True)
class Cells:
    """x is [images][rows][groups][group_size][plane], and each group of an image has one mean.

    Batch norm is one image with groups of one channel. Arrays on the host broadcast against `shape`.
    """

    images: int
    rows: int
    groups: int
    group_size: int
    plane: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.images, self.groups, self.group_size

    @property
    def per_group(self) -> tuple[int, int, int]:
        return self.images, self.groups, 1

    @property
    def per_channel(self) -> tuple[int, int, int]:
        return 1, self.groups, self.group_size

    @property
    def channels(self) -> int:
        return self.groups * self.group_size

    @property
    def cell_size(self) -> int:
        return self.rows * self.plane

    @property
    def count(self) -> int:
        """How many values go into one mean."""
        return self.cell_size * self.group_size

    def table(self, *columns: Array | float) -> Array:
        """A row of doubles for each cell."""
        rows = np.empty((*self.shape, len(columns)))
        for at, column in enumerate(columns):
            rows[..., at] = column
        return rows
