"""Turn noisy samples into times."""

from collections.abc import Callable, Sequence
from math import inf, isfinite

import numpy as np

from finfarm.tuning.records import Measurement, Verdict

Sampler = Callable[[], float]

CLOSE_FACTOR = 1.15  # within this factor of the best, a candidate earns more samples
FINAL_ROUNDS = 9
SLOW_MS = 50  # beyond this, more samples cost more than they tell


def summarise(samples: Sequence[float]) -> Measurement:
    """The median and the spread. A timer that gives 0, less, or NaN has failed, and such a time never wins."""
    if not all(isfinite(sample) and sample > 0 for sample in samples):
        return Measurement(Verdict.CRASHED, evidence=f"the timer returned {list(samples)}")
    low, median, high = np.percentile(samples, [25, 50, 75])
    return Measurement(Verdict.OK, float(median), float(high - low))


def measure(sample: Sampler, best_ms: float = inf) -> Measurement:
    """Three samples, so that one outlier changes nothing, and two more for a contender."""
    samples = [sample() for _ in range(3)]
    if min(samples) < min(CLOSE_FACTOR * best_ms, SLOW_MS):
        samples += [sample() for _ in range(2)]
    return summarise(samples)


def race(samplers: Sequence[Sampler]) -> list[Measurement]:
    """Sample in turns, so that a drifting clock or a busy moment falls on all alike."""
    rounds = [[sample() for sample in samplers] for _ in range(3)]
    if min(rounds[-1], default=inf) < SLOW_MS:
        rounds += [[sample() for sample in samplers] for _ in range(FINAL_ROUNDS - 3)]
    return [summarise(samples) for samples in zip(*rounds, strict=True)]
