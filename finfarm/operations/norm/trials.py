"""A norm's trials. The device makes the data and adds up its sums in float64, and bounds.py does the rest."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from math import ceil, prod
from typing import Generic

import numpy as np

from finfarm.core import Role, Tensor
from finfarm.core.operation import P
from finfarm.core.plan import Build
from finfarm.core.registry import reference
from finfarm.core.tensor import Array
from finfarm.operations.buffers import DOUBLE, Check, DeviceBuffers, activation_code, code, confirm
from finfarm.operations.epilogue import Epilogue
from finfarm.operations.norm import bounds, recipes
from finfarm.operations.norm.bounds import Bounded, Expected
from finfarm.operations.norm.cells import Cells
from finfarm.operations.norm.recipes import Choice, Recipe, Recipes, Values
from finfarm.operations.trials import UNIT_ROUNDOFF, Trial, TrialMaker, Trials, U

DATA_OUTPUTS = ("y", "dx", "dresidual")  # in the order of `which` in reference.hip
CONFIRMED_SIZE = 2**16  # elements; the reference of a larger problem is confirmed on a cropped one
TIGHT_COUNT = 1024  # with so few values to a mean, one value more or less is past the bound


class NormTrials(Trials[P]):
    @property
    @abstractmethod
    def cells(self) -> Cells: ...

    @property
    @abstractmethod
    def epilogue(self) -> Epilogue: ...

    @abstractmethod
    def cropped(self, batch: int, side: int) -> "NormTrials[P]":
        """The trials of the problem with at most so many images, and pixels along each axis."""

    @property
    def builds(self) -> tuple[Build, ...]:
        return (Build("reference.hip", package="finfarm.operations.norm"),)

    @property
    def footprint(self) -> int:
        inputs = sum(t.nbytes for t in self.problem.tensors if t.role is not Role.OUT)
        return 3 * (inputs + 300 * prod(self.cells.shape))

    @property
    def rounding_gain(self) -> float:
        """The error gain of rounding a step's result to the problem's type."""
        return max(UNIT_ROUNDOFF[self.problem.tensors[0].dtype] / (2 * U), 1)

    def make(self, buffers: DeviceBuffers) -> list[Trial]:
        made = [self._maker(choice, number, buffers) for number, choice in enumerate(recipes.QUICK)]
        if self.problem.tensors[0].size <= CONFIRMED_SIZE:
            made[0].confirm_in_numpy()
        else:
            with buffers.temporary():
                self.cropped(2, 3)._maker(recipes.QUICK[0], 0, buffers).confirm_in_numpy()
        return [maker.trial for maker in made]

    def full(self) -> Iterator[TrialMaker]:
        read = [t.name for t in self.problem.tensors if t.role is not Role.OUT]
        for number, choice in enumerate(
            recipes.full(self.cells, self.problem.tensors[0].dtype, read), len(recipes.QUICK)
        ):
            yield partial(self._trial, choice, number)

    def smaller(self) -> Iterator[P]:
        for batch, side in ((2, 4), (4, 8), (8, 16)):
            small = self.cropped(batch, side)
            if self.cells.count > max(4 * small.cells.count, TIGHT_COUNT):
                yield small.problem

    def _trial(self, choice: Choice, number: int, buffers: DeviceBuffers) -> Trial:
        return self._maker(choice, number, buffers).trial

    def _maker(self, choice: Choice, number: int, buffers: DeviceBuffers) -> "_Maker[P]":
        with np.errstate(invalid="ignore"):  # some trials hold NaN and infinity
            recipe = choice(Recipes(self.cells, self.problem.tensors[0].dtype, number))
            return _Maker(self, recipe, number, buffers)


class _Maker(Generic[P]):
    """Makes one trial."""

    def __init__(self, trials: NormTrials[P], recipe: Recipe, number: int, buffers: DeviceBuffers) -> None:
        problem, cells = trials.problem, trials.cells
        self._problem, self._cells, self._buffers = problem, cells, buffers
        self._recipe, self._number = recipe, number
        self._tensors = {t.name: t for t in problem.tensors}
        self._activation = activation_code(trials.epilogue.activation)
        chosen = {name: recipe.scalars.get(name, default) for name, default in problem.scalars.items()}
        self._scalars = {name: float(np.float32(value)) for name, value in chosen.items()}
        self._inputs: dict[str, int] = {}

        expected = self._make_x_and_parameters()
        if "residual" in self._tensors:
            self._make_data("residual", recipe.residual)
            self._plant("residual")
        z_form = expected.z_form()
        self._forms = buffers.upload(cells.table(*z_form, *[0] * 5))
        if "dy" in self._tensors:
            # The vendor's library gets the quick trials, and rounds the activation's input.
            self._make_dy(
                expected, 2 * UNIT_ROUNDOFF[problem.tensors[0].dtype] * (number < len(recipes.QUICK))
            )
            self._bounded, dx_form = expected.gradients(self._sums("norm_gradient_sums", 6, *self._arguments))
            buffers.release(self._forms)
            self._forms = buffers.upload(cells.table(*z_form, *dx_form))
        else:
            self._bounded = expected.statistics(self._scalars.get("momentum", 0))
        checks = {t.name: self._check(t) for t in problem.tensors if t.role is not Role.IN}
        self.trial = Trial(recipe.name, self._inputs, checks, chosen)

    def confirm_in_numpy(self) -> None:
        buffers = self._buffers
        inputs = {
            name: buffers.gather(address, code(self._tensors[name].dtype), self._tensors[name])
            for name, address in self._inputs.items()
        }
        for name, in_numpy in reference(self._problem, inputs, self._scalars).items():
            tensor = self._tensors[name]
            if name in DATA_OUTPUTS:
                values = buffers.allocate(8 * tensor.size)
                self._launch("norm_values", values, DATA_OUTPUTS.index(name), *self._arguments)
                confirm(name, buffers.gather(values, DOUBLE, tensor), in_numpy)
                buffers.release(values)
            else:
                confirm(name, tensor.unpack(self._bounded[name].value), in_numpy)

    def _make_x_and_parameters(self) -> Expected:
        cells, recipe = self._cells, self._recipe
        spreads = self._make_data("x", recipe.x)

        def moments() -> tuple[Array, Array]:
            sums = self._sums("norm_moments", 2, self._inputs["x"], spreads)
            return bounds.moments(cells, np.broadcast_to(recipe.x.center, cells.shape), sums)

        mean, variance = moments()
        random, epsilon = np.random.default_rng([self._number, 1]), self._scalars["epsilon"]

        def near() -> Array:
            """The statistics that are given differ from those of x, so that ignoring them shows."""
            return random.uniform(-0.2, 0.2, cells.per_group)

        values = {
            "running_mean": mean + np.sqrt(variance) * near(),
            "running_var": variance * (1 + near()),
            "saved_mean": mean + np.sqrt(variance) * near(),
            "saved_inv_std": (1 + near()) / np.sqrt(variance + epsilon),
            **recipe.parameters,
        }
        given = {}
        for name in values.keys() & {name for name, t in self._tensors.items() if t.role is not Role.OUT}:
            rounded = values[name].astype(np.float32)
            for share, value in recipe.planted.get(name, {}).items():
                rounded.flat[int(share * rounded.size)] = value
            given[name], self._inputs[name] = rounded.astype(np.float64), self._buffers.upload(rounded)
        if self._plant("x") and "saved_mean" not in given:
            mean, variance = moments()
        inference = "running_mean" in given and self._tensors["running_mean"].role is Role.IN
        return Expected(cells, given, mean, variance, epsilon, inference=inference)

    def _make_noise(self, name: str, values: Values) -> int:
        seed = 4 * self._number + ("x", "dy", "residual").index(name) + 1
        unit = np.array([[0, 1]])
        self._inputs[name] = self._buffers.random(self._tensors[name], seed, unit, noise=values.noise)
        return self._inputs[name]

    def _make_data(self, name: str, values: Values) -> int:
        """Returns the table of spreads."""
        spreads = self._buffers.upload(self._cells.table(values.center, values.spread, values.alternating, 0))
        self._launch("norm_shape", self._make_noise(name, values), spreads)
        return spreads

    def _make_dy(self, expected: Expected, kink_margin: float) -> None:
        dy = self._recipe.dy
        self._make_noise("dy", dy)
        self._plant("dy")
        per_d = dy.along_x * np.nan_to_num(expected.inv_std)
        spreads = self._buffers.upload(self._cells.table(dy.center, dy.spread, dy.alternating, per_d))
        self._launch("norm_shape_dy", spreads, float(kink_margin), *self._arguments)

    def _plant(self, name: str) -> Mapping[float, float]:
        tensor, planted = self._tensors[name], self._recipe.planted.get(name, {})
        for share, value in planted.items():
            self._buffers.plant(
                self._inputs[name], tensor, [int(share * size) for size in tensor.shape], value
            )
        return planted

    @property
    def _arguments(self) -> tuple[int | float, ...]:
        """The INPUTS of reference.hip."""
        data = (self._inputs.get(name, 0) for name in ("x", "dy", "residual"))
        return (self._forms, *data, self._activation, self._scalars.get("negative_slope", 0.0))

    def _launch(self, kernel: str, *args: int | float) -> None:
        """With enough threads in each cell to fill the device."""
        cells = self._cells
        wanted = ceil(self._buffers.threads / prod(cells.shape))
        lanes = min(cells.plane, max(wanted, 8))
        slices = min(cells.rows, ceil(wanted / lanes))
        dtype = code(self._tensors["x"].dtype)
        sizes = (dtype, cells.images, cells.rows, cells.channels, cells.plane, slices, lanes)
        self._buffers.launch(kernel, prod(cells.shape) * slices * lanes, *args, *sizes)

    def _sums(self, kernel: str, count: int, *args: int | float) -> Array:
        nbytes = 8 * count * prod(self._cells.shape)
        sums = self._buffers.allocate(nbytes, 0)
        self._launch(kernel, sums, *args)
        found = np.frombuffer(self._buffers.device.download(sums, nbytes))
        self._buffers.release(sums)
        return found.reshape(*self._cells.shape, count)

    def _check(self, tensor: Tensor) -> Check:
        if tensor.name in DATA_OUTPUTS:
            which = DATA_OUTPUTS.index(tensor.name)
            return lambda report, output, gain: self._launch(
                "norm_compare", report, output, gain, which, *self._arguments
            )
        bounded: Bounded = self._bounded[tensor.name]
        table = self._buffers.upload(np.stack(np.broadcast_arrays(*bounded), axis=-1))
        return lambda report, output, gain: self._buffers.launch(
            "norm_compare_bounded", tensor.size, report, output, gain, table, tensor.size
        )
