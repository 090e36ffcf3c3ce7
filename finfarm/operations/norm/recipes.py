"""What the tensors and the scalars hold in each of a norm's trials."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf, nan, prod, sqrt

import numpy as np

from finfarm.core import DType
from finfarm.core.tensor import Array
from finfarm.operations.buffers import Noise
from finfarm.operations.norm.cells import Cells

LARGE_MEAN = 1000.0
SMALL_SPREAD = {DType.FP32: 0.1 * sqrt(3), DType.FP16: 4.0, DType.BF16: 32.0}  # half the range


@dataclass(frozen=True)
class Values:
    """center + spread · noise ± `alternating`, for each cell. dy also gets `along_x` times the normalised x."""

    noise: Noise = Noise.UNIFORM
    center: Array | float = 0.0
    spread: Array | float = 1.0
    along_x: Array | float = 0.0
    alternating: Array | float = 0.0


@dataclass(frozen=True)
class Recipe:
    """`parameters` has scale and bias. Statistics that it lacks are near those of x but not equal to them.

    `planted` has, for a tensor's name, values to put at shares of the way along each axis.
    """

    name: str
    x: Values
    dy: Values
    residual: Values
    parameters: Mapping[str, Array]
    scalars: Mapping[str, float] = field(default_factory=dict)
    planted: Mapping[str, Mapping[float, float]] = field(default_factory=dict)


class Recipes:
    """Each method draws new values. dy has a mean and follows x, or two of dx's three terms would vanish."""

    def __init__(self, cells: Cells, dtype: DType, seed: int) -> None:
        self._cells, self._dtype, self._random = cells, dtype, np.random.default_rng(seed)

    def _each(self, shape: tuple[int, ...], low: float, high: float) -> Array:
        return self._random.uniform(low, high, shape)

    def _every(self, shape: tuple[int, ...], period: int, first: int) -> Array:
        """True at every `period`th place."""
        return np.equal(np.arange(prod(shape)).reshape(shape) % period, first)

    def ordinary(self, name: str = "random values", noise: Noise = Noise.UNIFORM, **scalars: float) -> Recipe:
        cells, each = self._cells, self._each
        center = each(cells.per_group, -2, 2) + each(cells.shape, -0.5, 0.5)
        scale = each(cells.per_channel, 0.5, 1.5) * np.sign(each(cells.per_channel, -1, 3))
        return Recipe(
            name,
            Values(noise, center, each(cells.shape, 0.5, 2)),
            Values(
                noise, each(cells.shape, -0.5, 0.5), each(cells.shape, 0.5, 1), each(cells.shape, -0.3, 0.3)
            ),
            Values(noise),
            {"scale": scale, "bias": each(cells.per_channel, -1, 1)},
            scalars,
        )

    def cancelling(self, constant_first: int = 1) -> Recipe:
        """Every other group is constant. In the rest, a variance from plain sums of x and x² is wrong.

        The constants have few digits, so that a plain sum gives their mean exactly.
        """
        constant = self._every(self._cells.per_group, 2, constant_first)
        center = self._each(self._cells.per_group, -2, 2)
        x = Values(
            center=np.where(constant, np.round(8 * center) / 8, LARGE_MEAN * np.sign(center)),
            spread=np.where(constant, 0, SMALL_SPREAD[self._dtype]),
        )
        return replace(self.ordinary("constant and large-mean channels"), x=x)

    def trained(self, first: int) -> Recipe:
        """Variances on both sides of epsilon, and biases past every kink. `first` shifts the special channels."""
        cells, each = self._cells, self._each

        def channels(period: int, place: int) -> Array:
            return self._every(cells.per_channel, period, (place + first) % period)

        alive = ~self._every(cells.per_group, 5, (1 + first) % 5) & ~channels(11, 7)
        spread = 2 ** each(cells.per_group, -8, 3) * each(cells.shape, 0.5, 2) * alive
        scale = 2 ** each(cells.per_channel, -8, 3) * np.sign(each(cells.per_channel, -1, 2))
        bias = each(cells.per_channel, -8, 8) * 2 ** each(cells.per_channel, -6, 0)
        kinks = self._random.choice([0, 0, 6, 3, -3], cells.per_channel)
        parameters = {
            "scale": np.where(channels(3, 2), 0, np.where(channels(7, 4), 1, scale)),
            "bias": np.where(channels(6, 2), kinks, np.where(channels(4, 3), 0, bias)),
            "running_var": np.where(channels(7, 3), 0, (spread**2).mean(2, keepdims=True)),
        }
        return Recipe(
            "a trained network's values: dead channels, and zero and negative scales",
            Values(Noise.NORMAL, spread * each(cells.shape, -2, 2), spread),
            Values(Noise.RECTIFIED, 0, np.sign(each(cells.shape, -1, 1)) * ~channels(8, 5)),
            Values(Noise.RECTIFIED),
            parameters,
            {"epsilon": 1e-3, "momentum": 0.01, "negative_slope": 0.2},
        )

    def initial(self) -> Recipe:
        """Parameters as a new layer has them, behind a ReLU."""
        ones = np.ones(self._cells.per_channel)
        return replace(
            self.ordinary(
                "ReLU outputs and a new layer's parameters", epsilon=0.5, momentum=0.9, negative_slope=0
            ),
            x=Values(Noise.RECTIFIED, 0, self._each(self._cells.shape, 0.5, 2)),
            parameters={"scale": ones, "bias": 0 * ones, "running_mean": 0 * ones, "running_var": ones},
        )

    def outliers(self) -> Recipe:
        """With large scales too, so that the activation's input reaches the hundreds."""
        recipe = self.ordinary(
            "normal values with outliers", Noise.OUTLIERS, epsilon=0.1, momentum=1, negative_slope=-0.5
        )
        return replace(recipe, parameters={name: 16 * each for name, each in recipe.parameters.items()})

    def runs(self) -> Recipe:
        recipe = self.ordinary(
            "runs of zeros and of equal values", epsilon=1e-6, momentum=0, negative_slope=1.5
        )
        runs = Values(Noise.RUNS)
        parameters = {name: 4 * each for name, each in recipe.parameters.items()}
        return replace(recipe, x=runs, dy=runs, residual=runs, parameters=parameters)

    def zeros(self, name: str) -> Recipe:
        recipe = self.ordinary(f"{name} full of zeros", momentum=0.5)
        return replace(recipe, x=Values(spread=0)) if name == "x" else replace(recipe, dy=Values(spread=0))

    def balanced(self, name: str) -> Recipe:
        """As the gradient from a later norm has, or its output."""
        recipe = self.ordinary(f"{name} with sums of zero")
        pairs = Values(spread=0, alternating=np.round(self._each(self._cells.shape, 4, 16)) / 8)
        return replace(recipe, x=pairs) if name == "x" else replace(recipe, dy=pairs)

    def overflowing(self) -> Recipe:
        """Loss scaling relies on fp16 results that become infinite."""
        recipe = self.ordinary("results past the end of fp16's range")
        return replace(recipe, parameters={name: 2.0**16 * each for name, each in recipe.parameters.items()})

    def tiny(self) -> Recipe:
        """fp16's subnormal range, or far under it. So small an epsilon leaves the variance to decide."""
        x, dy, y = (2.0**-16, 2.0**-16, 2.0**-16) if self._dtype is DType.FP16 else (1e-8, 1e-9, 1e-8)
        return _scaled(self.ordinary("tiny values", epsilon=x * x / 64), x, dy, y)

    def tiny_results(self) -> Recipe:
        """Where there is no scale to make the normalised values tiny, epsilon does."""
        return replace(self.tiny(), name="tiny values and a large epsilon", scalars={"epsilon": 1})

    def huge(self) -> Recipe:
        """Squares and sums pass the end of fp16's range, and in the wider types so do the values."""
        x, dy, y = (2.0**13, 2.0**14, 2.0**13) if self._dtype is DType.FP16 else (1e9, 1e10, 1e7)
        return _scaled(self.ordinary("huge values"), x, dy, y)

    def not_finite(self, names: Sequence[str]) -> Recipe:
        """The values lie far apart, and may spoil only their own groups. Several are in dy, which a ReLU may mask."""
        places: dict[str, dict[float, float]] = {
            "x": {0: nan},
            "dy": {0: nan, 0.2: nan, 0.4: nan},
            "residual": {0.3: nan, 0.6: inf, 0.9: -inf},
            "scale": {0.2: nan},
            "bias": {0.6: inf, 0.4: nan},
            "running_mean": {0.8: nan},
            "running_var": {0.99: inf, 0.5: nan},
            "saved_mean": {0.8: nan},
            "saved_inv_std": {0.99: nan},
        }
        recipe = self.ordinary(f"NaN in {', '.join(names)}")
        return replace(recipe, planted={name: places[name] for name in names})

    def infinite(self, name: str) -> Recipe:
        planted = {0.5: inf, 0.999: -inf} | ({0.25: inf, 0.75: inf} if name == "dy" else {})
        return replace(self.ordinary(f"infinities in {name}"), planted={name: planted})


def _scaled(recipe: Recipe, x: float, dy: float, y: float) -> Recipe:
    def times(values: Values, factor: float) -> Values:
        return Values(values.noise, values.center * factor, values.spread * factor, values.along_x * factor)

    parameters = {name: y * each for name, each in recipe.parameters.items()}
    scaled = (times(recipe.x, x), times(recipe.dy, dy), times(recipe.residual, y))
    return Recipe(recipe.name, *scaled, parameters, recipe.scalars)


Choice = Callable[[Recipes], Recipe]
QUICK: tuple[Choice, ...] = (Recipes.ordinary, Recipes.cancelling)


def full(cells: Cells, dtype: DType, read: Sequence[str]) -> Iterator[Choice]:
    """`read` has the names of the problem's inputs. With few channels, each takes a turn at being special."""
    if cells.images * cells.groups == 1:
        yield partial(Recipes.cancelling, constant_first=0)
    yield from (partial(Recipes.trained, first=-first) for first in range(0, 7, cells.channels))
    yield from (Recipes.initial, Recipes.outliers, Recipes.runs, Recipes.tiny, Recipes.huge)
    if "scale" not in read:
        yield Recipes.tiny_results
    summed = [name for name in read if name in ("x", "dy")]
    for name in summed:
        yield partial(Recipes.zeros, name=name)
        yield partial(Recipes.not_finite, names=[name])
        yield partial(Recipes.infinite, name=name)
    yield partial(Recipes.balanced, name=summed[-1])
    if dtype is DType.FP16:
        yield Recipes.overflowing
    others = [name for name in read if name not in summed]
    # Among few groups, one tensor's NaN would hide another's.
    for names in filter(None, [others] if cells.groups >= 16 else [[name] for name in others]):
        yield partial(Recipes.not_finite, names=names)
