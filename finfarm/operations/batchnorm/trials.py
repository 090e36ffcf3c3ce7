"""A batch norm's trials: ordinary channels, then constant ones and ones with a large mean and a small spread.

The device adds up each feature's moments in float64. Every output and its error bound follow from those here.
"""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from finfarm.core import DType, Role
from finfarm.core.plan import Build
from finfarm.core.registry import reference
from finfarm.core.tensor import Array
from finfarm.operations.batchnorm.problem import SCALARS, BatchNorm, Phase
from finfarm.operations.buffers import DeviceBuffers, code, confirm
from finfarm.operations.trials import Trial, Trials

U = 2.0**-24  # fp32's unit roundoff
LARGE_MEAN = 1000.0
SMALL_SPREAD = {DType.FP32: 0.1 * sqrt(3), DType.FP16: 4.0, DType.BF16: 32.0}  # half the range


@dataclass(frozen=True)
class Bounded:
    """An exact value for each feature, and the error that honest fp32 arithmetic may have in it."""

    value: Array
    slack: Array


class BatchNormTrials(Trials[BatchNorm]):
    @property
    def builds(self) -> tuple[Build, ...]:
        return (Build("reference.hip", package="finfarm.operations.batchnorm"),)

    @property
    def footprint(self) -> int:
        return 2 * (
            sum(t.nbytes for t in self.problem.tensors if t.role is not Role.OUT)
            + 200 * self.problem.features
        )

    def make(self, buffers: DeviceBuffers) -> list[Trial]:
        return _trials(buffers, self.problem)


def _trials(buffers: DeviceBuffers, p: BatchNorm) -> list[Trial]:
    random = np.random.default_rng(0)
    center = random.uniform(-2, 2, p.features)
    found = [_trial(buffers, p, "random values", random, center, random.uniform(0.5, 2, p.features))]
    for first in range(2 if p.features == 1 else 1):
        constant = (np.arange(p.features) + first) % 2 == 1
        centers = np.where(constant, center, LARGE_MEAN * np.sign(center))
        spread = np.where(constant, 0, SMALL_SPREAD[p.dtype])
        found.append(_trial(buffers, p, "constant and large-mean channels", random, centers, spread))
    return found


def _trial(
    buffers: DeviceBuffers, p: BatchNorm, name: str, random: np.random.Generator, center: Array, spread: Array
) -> Trial:
    def uniform(low: float, high: float) -> Array:
        return random.uniform(low, high, p.features)

    center = center.astype(p.dtype.numpy).astype(np.float64)
    variance = spread**2 / 3
    given = {  # the stored statistics are near the data's but not equal, so ignoring them shows
        "scale": uniform(0.5, 1.5) * np.sign(uniform(-1, 3)),
        "bias": uniform(-1, 1),
        "running_mean": center + spread * uniform(-0.2, 0.2),
        "running_var": variance * uniform(0.8, 1.2),
        "saved_mean": center + spread * uniform(-0.2, 0.2),
        "saved_inv_std": uniform(0.8, 1.2) / np.sqrt(variance + SCALARS["epsilon"]),
    }
    read = {t.name: t for t in p.tensors if t.role is not Role.OUT}
    given = {
        key: values.astype(np.float32).astype(np.float64) for key, values in given.items() if key in read
    }
    inputs = {key: buffers.upload(values.astype(np.float32)) for key, values in given.items()}
    inputs["x"] = buffers.random(p.x, 1, np.stack([center, 0 * spread, spread], axis=1), p.plane)
    if "dy" in read:  # with a mean, and correlated with x, or two of dx's three terms would vanish
        spreads = np.stack([uniform(-0.5, 0.5), uniform(0.5, 1), uniform(-0.5, 0.5)], axis=1)
        inputs["dy"] = buffers.random(read["dy"], 2, spreads, p.plane)

    outputs, form = _expect(p, given, center, _moments(buffers, p, inputs, center))
    _confirm(buffers, p, inputs, given, outputs, form)
    forms = buffers.upload(form.T)

    def check_data(report: int, output: int, _: float) -> None:
        sources = (inputs["x"], inputs.get("dy", 0), forms, p.features, p.plane)
        buffers.launch("compare_affine", p.x.size, report, output, code(p.dtype), p.x.size, *sources)

    checks = {
        t.name: buffers.comparison(
            t, buffers.upload(want.value), buffers.upload((want.slack**2).astype(np.float32))
        )
        if (want := outputs.get(t.name))
        else check_data
        for t in p.tensors
        if t.role is not Role.IN
    }
    return Trial(name, inputs, checks)


def _moments(buffers: DeviceBuffers, p: BatchNorm, inputs: dict[str, int], center: Array) -> Array:
    """The means of d, d², g, g², g·d and (g·d)², where d = x − center and g = dy."""
    columns = p.features * p.plane
    slices = min(p.rows, 1 + buffers.threads // columns)
    sums = buffers.allocate(6 * center.nbytes, 0)
    data = (inputs["x"], inputs.get("dy", 0), code(p.dtype), p.rows, p.features, p.plane, slices)
    buffers.launch("moments", columns * slices, sums, buffers.upload(center), *data)
    return np.frombuffer(buffers.device.download(sums, 6 * center.nbytes)).reshape(6, -1) / p.count


def _expect(
    p: BatchNorm, given: dict[str, Array], center: Array, moments: Array
) -> tuple[dict[str, Bounded], Array]:
    """The per-feature outputs, and the rows of the kernel's Affine struct for y or dx."""
    d, dd, g, gg, gd, gdgd = moments
    drift = U * (4 + sqrt(p.count) / 2)  # the relative error of a sum of `count` terms
    if p.phase is Phase.INFERENCE:
        mean = Bounded(given["running_mean"], 2 * U * abs(given["running_mean"]))
        variance = Bounded(given["running_var"], 0 * center)
    else:
        deviation = np.sqrt(np.maximum(dd - d * d, 0))
        mean = Bounded(center + d, 2 * U * abs(center + d) + 2 * drift * deviation)
        variance = Bounded(deviation**2, 2 * mean.slack * (deviation + mean.slack))
    r = 1 / np.sqrt(variance.value + SCALARS["epsilon"])
    r_drift = variance.slack * r * r / 2 + 4 * U
    if "saved_mean" in given:
        mean, r, r_drift = Bounded(given["saved_mean"], mean.slack), given["saved_inv_std"], 4 * U + 0 * r
    gain, zero = given["scale"] * r, 0 * r

    if p.phase is Phase.BACKWARD:
        shift, root = mean.value - center, sqrt(p.count)
        tilt = r * (gd - shift * g)  # dscale / count, as g is dbias / count
        g_size = abs(g) + np.sqrt(gg) / root
        g_slack = drift * g_size
        tilt_slack = (drift + r_drift) * abs(tilt) + r * (
            2 * drift * np.sqrt(gdgd) / root + mean.slack * g_size
        )
        outputs = {
            "dbias": Bounded(p.count * g, p.count * g_slack),
            "dscale": Bounded(p.count * tilt, p.count * tilt_slack),
        }
        slacks = (
            g_slack + r_drift * abs(g) + r * mean.slack * abs(tilt),
            r * (tilt_slack + 2 * r_drift * abs(tilt)),
            r_drift,
        )
        return outputs, np.stack(
            [mean.value, -gain * g, -gain * r * tilt, gain, *(abs(gain) * s for s in slacks)]
        )

    outputs = {"saved_mean": mean, "saved_inv_std": Bounded(r, r * r_drift)}
    if p.running:
        outputs["running_mean"] = _blend(given["running_mean"], mean, 1)
        outputs["running_var"] = _blend(given["running_var"], variance, p.count / max(p.count - 1, 1))
    slacks = (abs(gain) * mean.slack + 2 * U * abs(given["bias"]), abs(gain) * r_drift, zero)
    return outputs, np.stack([mean.value, given["bias"], gain, zero, *slacks])


def _blend(old: Array, new: Bounded, factor: float) -> Bounded:
    kept, added = (1 - SCALARS["momentum"]) * old, SCALARS["momentum"] * factor
    return Bounded(kept + added * new.value, added * new.slack + 3 * U * (abs(kept) + added * abs(new.value)))


def _confirm(
    buffers: DeviceBuffers,
    p: BatchNorm,
    inputs: dict[str, int],
    given: dict[str, Array],
    outputs: dict[str, Bounded],
    form: Array,
) -> None:
    """Solve the last feature in NumPy. It is the last in every layout, and lies at the far end of memory."""
    box = [slice(None), *[slice(-1, None)] * (1 if p.spatial else 1 + p.dims)]
    data: dict[str, Array] = {
        name: buffers.gather(inputs[name], code(p.dtype), p.x, box) for name in ("x", "dy") if name in inputs
    }
    small = replace(p, c=1, image=data["x"].shape[2:])
    mean, constant, per_d, per_g = form[:4, -1]
    affine = constant + per_d * (data["x"] - mean) + per_g * data.get("dy", 0)
    for name, values in reference(small, {**data, **{key: row[-1:] for key, row in given.items()}}).items():
        confirm(name, outputs[name].value[-1] if name in outputs else affine, values)
