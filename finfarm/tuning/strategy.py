"""Which configuration to try next, given the times so far. A strategy uses no device and no compiler."""

from collections.abc import Collection, Mapping, Sequence
from math import log

import numpy as np

from finfarm.core.tensor import Array
from finfarm.solvers import Params

Point = tuple[str, int]
"""A solver's name, and a position in its space."""

DEVIATION = 0.3  # of the log time among a solver's configurations, before any is measured
NOISE = 0.02
OPTIMISM = 1.0  # deviations that are taken off an untried configuration's estimate
PRIOR_SLOPE = 0.16  # how much slower, in log time, a configuration is expected for each e-fold down the list
CEILING = 0.7  # log times are clipped to this much above a solver's best


class Model:
    """A Gaussian process over one solver's log times. Configurations are alike if their parameters are."""

    def __init__(self, space: Sequence[Params]) -> None:
        ranks = [
            np.unique([params.get(name, 0) for params in space], return_inverse=True)[1] for name in space[0]
        ]
        columns = [rank / rank.max() for rank in ranks if rank.max()]
        self._points = np.stack(columns, axis=1) if columns else np.zeros((len(space), 1))
        self._prior = PRIOR_SLOPE * np.log1p(np.arange(len(space)))
        self.proposed: list[int] = []
        self.times: dict[int, float | None] = {}

    def _covariance(self, chosen: Sequence[int]) -> Array:
        """Half is a sum of each parameter's own effect, and half their interplay."""
        distance = abs(self._points[:, None] - self._points[None, list(chosen)])
        own, joint = np.exp(-2 * distance).mean(axis=2), np.exp(-distance.sum(axis=2))
        covariance: Array = DEVIATION**2 * (own + joint) / 2
        return covariance

    def _solve(self, chosen: Sequence[int], right: Array) -> Array:
        return np.linalg.solve(self._covariance(chosen)[list(chosen)] + NOISE**2 * np.eye(len(chosen)), right)

    def optimistic_times(self, fallback: float) -> Array:
        """An optimistic log time for each configuration; `fallback` stands in until one has a time."""
        estimate = fallback + self._prior
        if good := [log(time) for time in self.times.values() if time]:
            tried, cap = list(self.times), min(good) + CEILING
            logs = np.array([min(log(time), cap) if time else cap for time in self.times.values()])
            residuals = logs - self._prior[tried]
            estimate = (
                self._prior
                + residuals.mean()
                + self._covariance(tried) @ self._solve(tried, residuals - residuals.mean())
            )
        known = np.zeros_like(estimate)
        if self.proposed:  # those still being compiled count as explored too, which spreads a batch out
            near = self._covariance(self.proposed)
            known = (near * self._solve(self.proposed, near.T).T).sum(axis=1)
        estimate = estimate - OPTIMISM * np.sqrt(np.maximum(DEVIATION**2 - known, 0))
        estimate[self.proposed] = np.inf
        return estimate


def handicaps(precedences: Mapping[str, int], hinted: Collection[str]) -> dict[str, float]:
    """Solvers that won on similar problems come first, then specialists, and last of all the fallbacks."""
    top = max(precedences.values())
    return {
        name: 0 if name in hinted else 0.05 * (top - precedence) + 0.2 * bool(hinted) + (precedence < 0)
        for name, precedence in precedences.items()
    }


class Strategy:
    """Shares one budget among the solvers: the next try goes to the lowest optimistic estimate."""

    def __init__(self, spaces: Mapping[str, Sequence[Params]], handicaps: Mapping[str, float]) -> None:
        """A handicap is how much slower than the best, in log time, a solver is expected until it has a time."""
        self._handicaps = handicaps
        self._models = {name: Model(space) for name, space in spaces.items()}

    def defaults(self) -> list[Point]:
        """Each solver's first, the likeliest winner's before the others, which its time may then cut short."""
        return [(name, 0) for name in sorted(self._models, key=self._handicaps.__getitem__)]

    def claim(self, point: Point) -> bool:
        """Mark a point as taken. False if it was already."""
        proposed = self._models[point[0]].proposed
        if fresh := point[1] not in proposed:
            proposed.append(point[1])
        return fresh

    def propose(self) -> Point | None:
        """The next point, or None when all have been proposed."""
        times = [time for model in self._models.values() for time in model.times.values() if time]
        best = log(min(times, default=1))
        estimates = {
            name: model.optimistic_times(best + self._handicaps[name]) for name, model in self._models.items()
        }
        name = min(estimates, key=lambda name: estimates[name].min())
        point = name, int(estimates[name].argmin())
        return point if self.claim(point) else None

    def tell(self, point: Point, time_ms: float | None) -> None:
        """A candidate's time, or None if it failed."""
        self.claim(point)
        self._models[point[0]].times[point[1]] = time_ms
