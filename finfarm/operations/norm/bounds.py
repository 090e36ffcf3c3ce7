"""From a norm's float64 sums to its outputs, each with the error that honest fp32 arithmetic may have in it."""

from collections.abc import Mapping
from math import sqrt
from typing import NamedTuple

import numpy as np

from finfarm.core.tensor import Array
from finfarm.operations.norm.cells import IMAGES, WITHIN_GROUP, Cells
from finfarm.operations.trials import U


class Bounded(NamedTuple):
    value: Array
    slack: Array


def sum_error(terms: int) -> float:
    """The relative error of a sum of so many terms, whose rounding errors add up like a random walk."""
    return U * (4 + sqrt(terms) / 2)


def moments(cells: Cells, centers: Array, sums: Array) -> tuple[Array, Array]:
    """Each group's mean and variance, from each cell's sums of d = x − center and of d²."""
    d, dd = np.moveaxis(sums / cells.cell_size, -1, 0)
    means = centers + d
    variance = np.maximum(dd - d * d, 0).mean(WITHIN_GROUP, keepdims=True)
    return means.mean(WITHIN_GROUP, keepdims=True), variance + means.var(WITHIN_GROUP, keepdims=True)


class Expected:
    """`given` has the fp32 tensors that the problem reads. `mean` and `variance` are those of x."""

    def __init__(
        self,
        cells: Cells,
        given: Mapping[str, Array],
        mean: Array,
        variance: Array,
        epsilon: float,
        *,
        inference: bool,
    ) -> None:
        self._cells, self._given = cells, given
        if inference:
            self._mean = Bounded(given["running_mean"], 2 * U * abs(given["running_mean"]))
            self._variance = Bounded(given["running_var"], np.zeros_like(mean))
        else:
            deviation = np.sqrt(variance)
            self._mean = Bounded(mean, 2 * U * abs(mean) + 2 * sum_error(cells.count) * deviation)
            self._variance = Bounded(variance, 2 * self._mean.slack * (deviation + self._mean.slack))
        self.inv_std = 1 / np.sqrt(self._variance.value + epsilon)
        self._inv_std_error = self._variance.slack * self.inv_std**2 / 2 + 4 * U  # relative
        if "saved_mean" in given:
            self._mean = Bounded(given["saved_mean"], self._mean.slack)
            self.inv_std, self._inv_std_error = given["saved_inv_std"], np.full_like(mean, 4 * U)
        self._scale = given.get("scale", np.ones(cells.per_channel))
        self._gain = self._scale * self.inv_std

    def z_form(self) -> list[Array]:
        """The first half of the Form in reference.hip."""
        bias, size = self._given.get("bias", np.zeros(1)), abs(self._gain)
        slack = size * self._mean.slack + 2 * U * abs(bias)
        return [self._mean.value, bias, self._gain, slack, size * self._inv_std_error]

    def statistics(self, momentum: float) -> dict[str, Bounded]:
        """What training may write."""
        found = {
            "saved_mean": self._mean,
            "saved_inv_std": Bounded(self.inv_std, self.inv_std * self._inv_std_error),
        }
        count = self._cells.count
        updates = {
            "running_mean": (self._mean, 1.0),
            "running_var": (self._variance, count / max(count - 1, 1)),
        }
        for name, (new, factor) in updates.items():
            if name in self._given:
                kept, added = (1 - momentum) * self._given[name], momentum * factor * new.value
                found[name] = Bounded(
                    kept + added, momentum * factor * new.slack + 3 * U * (abs(kept) + abs(added))
                )
        return found

    def gradients(self, sums: Array) -> tuple[dict[str, Bounded], list[Array]]:
        """dbias and dscale, and the second half of the Form. `sums` are those of norm_gradient_sums."""
        cells, r, r_error = self._cells, self.inv_std, self._inv_std_error
        dbias, dscale = self._weighted_sums(sums, np.ones(1), IMAGES)
        offset, slope = (
            Bounded(
                np.where(np.isfinite(each.value), each.value, np.nan) / cells.count, each.slack / cells.count
            )
            for each in self._weighted_sums(sums, self._scale, WITHIN_GROUP)
        )
        return {"dbias": dbias, "dscale": dscale}, [
            -r * offset.value,
            -r * r * slope.value,
            r * (offset.slack + r_error * abs(offset.value) + r * self._mean.slack * abs(slope.value)),
            r * r * (slope.slack + 2 * r_error * abs(slope.value)),
            abs(self._gain) * r_error,
        ]

    def _weighted_sums(self, sums: Array, weights: Array, axis: int) -> tuple[Bounded, Bounded]:
        """Σ weight · dz and Σ weight · dz · (x − mean) · inv_std, along one axis of the cells."""
        dz, dz_squares, dz_slack, product, product_squares, product_slack = np.moveaxis(sums, -1, 0)
        error, r = sum_error(self._cells.cell_size * self._cells.shape[axis]), self.inv_std

        def total(values: Array) -> Array:
            found: Array = values.sum(axis, keepdims=True)
            return found

        def size(factor: Array, values: Array, squares: Array) -> Array:
            """Of the partial sums."""
            found: Array = total(abs(factor * values)) + np.sqrt(total(factor**2 * squares))
            return found

        plain_slack = error * size(weights, dz, dz_squares) + total(abs(weights) * dz_slack)
        product_slack = (
            total(abs(weights * r) * ((error + self._inv_std_error) * abs(product) + product_slack))
            + 2 * error * np.sqrt(total((weights * r) ** 2 * product_squares))
            + size(weights * r * self._mean.slack, dz, dz_squares)
        )
        return Bounded(total(weights * dz), plain_slack), Bounded(total(weights * r * product), product_slack)
