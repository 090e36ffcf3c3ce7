"""Trials for any operation, from its NumPy reference alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from math import inf, nan, sqrt

import numpy as np

from finfarm.core import DType, Role, Tensor
from finfarm.core.operation import P
from finfarm.core.tensor import FLOATS, Array
from finfarm.operations.buffers import DeviceBuffers, FaultyReferenceError
from finfarm.operations.numpy_bounds import Arrays, Case, changed, outputs_of, sensitivity, solve, variance
from finfarm.operations.trials import StrayNan, Trial, TrialMaker, Trials

Random = np.random.Generator
Draw = Callable[[Tensor, Random], Array]

OUT_OF_DOMAIN = (ArithmeticError, AssertionError, LookupError, ValueError)  # a reference refuses its inputs
FUNCTION_ROUNDINGS = 8  # of a short formula with calls to the maths library
MAX_SINGLED_OUT = 8  # inputs that get trials of their own
SMALL_SPREAD = {DType.FP32: 0.1, DType.FP16: 2.0, DType.BF16: 16.0}  # about a mean of 1000
DOMAINS: dict[str, Draw] = {  # tried in this order, until the reference is finite
    "any": lambda t, random: random.standard_normal(t.shape),
    "positive": lambda t, random: 2 ** random.uniform(-3, 2, t.shape),
    "fraction": lambda t, random: random.uniform(0.05, 0.95, t.shape),
    "above 1": lambda t, random: random.uniform(1.1, 4, t.shape),
}


def _outliers(t: Tensor, random: Random) -> Array:
    """One in each row, most often at either end."""
    values = random.standard_normal(t.shape).reshape(-1, (1, *t.shape)[-1])
    rows, columns = np.arange(len(values)), values.shape[1]
    values[rows, np.choose(rows % 3, [-1, 0, random.integers(columns, size=len(rows))])] = 200
    return values.reshape(t.shape)


def _dead(t: Tensor, random: Random) -> Array:
    """After a ReLU, with whole slices of zeros along each axis."""
    values = random.standard_normal(t.shape).clip(0)
    for axis, size in enumerate(t.shape):
        np.moveaxis(values, axis, 0)[1 :: max(size // 2, 4)] = 0
    return values


def _constant_rows(t: Tensor, random: Random) -> Array:
    return np.broadcast_to(random.integers(-8, 9, (*t.shape[:-1], 1)[: len(t.shape)]) / 4, t.shape)


def _normal(scale: Callable[[DType], float], center: float = 0) -> Draw:
    return lambda t, random: center + scale(t.dtype) * random.standard_normal(t.shape)


HALVES = "ties, zeros and halves"
VALUES: dict[str, Draw] = {
    "outliers": _outliers,
    "ReLU outputs and dead channels": _dead,
    "constant rows": _constant_rows,
    HALVES: lambda t, random: random.integers(-6, 7, t.shape) / 2,
    "zeros": _normal(lambda _: 0),
    "a large mean with a small spread": _normal(SMALL_SPREAD.__getitem__, 1000),
    "large negative values": _normal(lambda _: 256, -30000),
    "large positive values": _normal(lambda _: 256, 30000),
    "values near fp16's largest": lambda t, random: random.uniform(-65504, 65504, t.shape),
    "small values": _normal(lambda _: 2**-7),
    "tiny values": _normal(lambda dtype: 2**-15 if dtype is DType.FP16 else 2**-30),
    "large values": _normal(lambda _: 2**7),
    "huge values": _normal(lambda dtype: 2**13 if dtype is DType.FP16 else 2**18),
}


class NumpyTrials(Trials[P]):
    """Finds out from the reference which inputs are valid, how long its sums are, and what error is honest."""

    def given(self, random: Random) -> Arrays:
        """Inputs that must follow rules which cannot be guessed. No trial alters them."""
        return {}

    @property
    def footprint(self) -> int:
        return 3 * sum(t.nbytes + 12 * t.size * (t.role is not Role.IN) for t in self.problem.tensors)

    @property
    def vendor_gain(self) -> float:
        return 1.0 if all(t.dtype.size != 2 for t in self.problem.tensors) else 2.0**12

    def make(self, buffers: DeviceBuffers) -> list[Trial]:
        for t in outputs_of(self.problem):
            if not np.isfinite(self._expected[t.name]).any():
                raise FaultyReferenceError(
                    f"the reference gives no finite {t.name} for random inputs: a `sample` method can supply valid ones"
                )
        names = ("random values", "other random values")
        return [self._trial(buffers, name, self._case(seed)) for seed, name in enumerate(names)]

    def full(self) -> Iterator[TrialMaker]:
        def or_ordinary(make: TrialMaker, buffers: DeviceBuffers) -> Trial:
            with suppress(*OUT_OF_DOMAIN):
                return make(buffers)
            return self._trial(buffers, "random values", self._case(2))

        return (partial(or_ordinary, make) for make in self._makers())

    def _makers(self) -> Iterator[TrialMaker]:
        for seed, (name, draw) in enumerate(VALUES.items() if self._floats else (), 2):
            yield partial(self._values, name, seed, draw)
        for t in self._floats[:MAX_SINGLED_OUT] if len(self._floats) > 1 else ():
            yield partial(self._values, f"zeros in {t.name}", 0, VALUES["zeros"], only=t)
        for name, default in self.problem.scalars.items():
            other = 100 * default if 0 < abs(default) < 1e-3 else 0.1 * default or 0.37
            for value in dict.fromkeys((other, 0.0, -1.7 * default or -1.0, max(3 * abs(default), 1.5))):
                yield partial(self._scalar, name, value, small=False)
            yield partial(self._scalar, name, other, small=True)
        for t in self._floats[:MAX_SINGLED_OUT]:
            yield partial(self._not_finite, t, f"NaN in {t.name}", (nan, -nan, nan))
            yield partial(self._not_finite, t, f"infinities in {t.name}", (inf, inf, -inf))
        if not self._floats:
            yield from (partial(self._integers, bits) for bits in (7, 17, 26))

    # What the reference accepts

    @cached_property
    def _free(self) -> list[Tensor]:
        given = self.given(np.random.default_rng(0))
        return [t for t in self.problem.tensors if t.role is not Role.OUT and t.name not in given]

    @cached_property
    def _floats(self) -> list[Tensor]:
        return [t for t in self._free if t.dtype in FLOATS]

    @cached_property
    def _limits(self) -> dict[str, int | None]:
        """For each int32 input that is an index, the longest axis that it can index."""
        sizes = sorted({size for t in self.problem.tensors for size in (*t.shape, t.size)}, reverse=True)
        integers = [t for t in self._free if t.dtype is DType.INT32]
        plain = self._draw(
            0, dict.fromkeys((t.name for t in self._free), "any"), {t.name: 1 for t in integers}
        )

        def accepted(t: Tensor, value: int) -> bool:
            with suppress(*OUT_OF_DOMAIN):
                solve(self.problem, plain.with_input(t.name, np.full(t.shape, value)))
                return True
            return False

        return {
            t.name: None
            if accepted(t, sizes[0] + 1024)
            else next((n for n in sizes if accepted(t, n - 1)), 1)
            for t in integers
        }

    @cached_property
    def _domains(self) -> dict[str, str]:
        """For each input, the widest domain that leaves no more outputs undefined than the best does."""

        def undefined(domains: Mapping[str, str]) -> float:
            with suppress(*OUT_OF_DOMAIN):
                outputs = solve(self.problem, self._draw(0, domains, self._limits))
                return sum(int(np.count_nonzero(~np.isfinite(values))) for values in outputs.values())
            return inf

        best, fewest = dict.fromkeys((t.name for t in self._free), "any"), inf
        for domain in DOMAINS:
            if fewest and (count := undefined(dict.fromkeys(best, domain))) < fewest:
                best, fewest = dict.fromkeys(best, domain), count
        for name in best:
            if best[name] != "any" and undefined(best | {name: "any"}) <= fewest:
                best[name] = "any"
        return best

    @cached_property
    def _expected(self) -> Arrays:
        return solve(self.problem, self._case(0))

    @cached_property
    def _terms(self) -> dict[str, float]:
        """How many input elements an element of each output depends on, judging by how far a change reaches."""
        case, random = self._case(0), np.random.default_rng(0)
        largest = max((values.size for values in case.inputs.values()), default=1)
        terms = {t.name: max(largest / t.size, 1) for t in outputs_of(self.problem)}
        for name in (t.name for t in self.problem.tensors if t.dtype in FLOATS and t.name in case.inputs):
            values = case.inputs[name].copy()
            values.flat[[0, *random.integers(values.size, size=3)]] *= 0.9
            for output, found in solve(self.problem, case.with_input(name, values)).items():
                reach = changed(self._expected[output], found).mean() * values.size
                terms[output] = max(terms[output], reach / 2)
        return terms

    # Inputs

    def _case(self, seed: int) -> Case:
        return self._draw(seed, self._domains, self._limits)

    def _draw(self, seed: int, domains: Mapping[str, str], limits: Mapping[str, int | None]) -> Case:
        """An int32 that is no index may still be a length or a label, so it stays below the shortest axis."""
        random = np.random.default_rng(seed)
        shortest = min([128, *(size for t in self.problem.tensors for size in t.shape if size > 1)])
        inputs = dict(self.given(random))
        for t in self._free:
            signed = domains[t.name] == "any"
            if t.dtype in FLOATS:
                inputs[t.name] = DOMAINS[domains[t.name]](t, random)
            elif t.dtype is DType.INT8:
                inputs[t.name] = random.integers(-128 if signed else 1, 128, t.shape)
            else:
                end = limits[t.name] or shortest
                inputs[t.name] = random.integers(0 if signed else min(1, end - 1), end, t.shape)
                inputs[t.name].flat[-1] = end - 1
        return self._stored(inputs, {})

    def _stored(self, inputs: Arrays, scalars: Mapping[str, float]) -> Case:
        """As the kernel gets them."""
        read = [t for t in self.problem.tensors if t.role is not Role.OUT]
        return Case(
            {
                t.name: np.broadcast_to(inputs[t.name], t.shape).astype(t.dtype.numpy).astype(np.float64)
                for t in read
            },
            {name: float(np.float32(value)) for name, value in {**self.problem.scalars, **scalars}.items()},
        )

    def _varied(self, seed: int, draw: Draw, only: Tensor | None = None) -> dict[str, Array]:
        """Each input stays in its domain."""
        inputs, random = dict(self._case(seed).inputs), np.random.default_rng(seed)
        for t in [only] if only else self._floats:
            if self._domains[t.name] == "any":
                inputs[t.name] = draw(t, random).clip(
                    *(-65504, 65504) if t.dtype is DType.FP16 else (-inf, inf)
                )
            elif self._domains[t.name] == "positive":
                values = abs(draw(t, random)).clip(0, 65504 if t.dtype is DType.FP16 else inf)
                inputs[t.name] = np.where(values.astype(t.dtype.numpy) > 0, values, inputs[t.name])
        return inputs

    # Trials

    def _values(
        self, name: str, seed: int, draw: Draw, buffers: DeviceBuffers, only: Tensor | None = None
    ) -> Trial:
        return self._trial(buffers, name, self._stored(self._varied(seed, draw, only), {}), structured=True)

    def _scalar(self, name: str, value: float, buffers: DeviceBuffers, *, small: bool) -> Trial:
        inputs = self._varied(0, VALUES["small values"]) if small else self._case(0).inputs
        return self._trial(
            buffers, f"{name} {value:g}" + " and small values" * small, self._stored(inputs, {name: value})
        )

    def _integers(self, bits: int, buffers: DeviceBuffers) -> Trial:
        inputs, random = dict(self._case(bits).inputs), np.random.default_rng(bits)
        for t in self._free:
            if t.dtype is DType.INT8 and bits > 7:
                inputs[t.name] = random.choice([-128, -127] if bits == 17 else [-128, -1, 1, 127], t.shape)
            elif t.dtype is DType.INT32 and self._limits[t.name] is None:
                inputs[t.name] = random.integers(
                    -(2**bits) if self._domains[t.name] == "any" else 1, 2**bits, t.shape
                )
        return self._trial(buffers, f"integers of up to {bits} bits", self._stored(inputs, {}))

    def _not_finite(
        self, tensor: Tensor, name: str, planted: tuple[float, ...], buffers: DeviceBuffers
    ) -> Trial:
        """An output is checked only if the reference passes the NaN on to it, or if it does not depend on the NaN."""
        case = self._case(0)

        def holding(values: tuple[float, ...] | float) -> Case:
            array = case.inputs[tensor.name].copy()
            array.flat[[0, array.size * 3 // 7, -1]] = values
            return case.with_input(tensor.name, array)

        expected, is_nan = solve(self.problem, holding(planted)), np.isnan(planted[0])
        high, low = (solve(self.problem, holding(value)) for value in (4096.0, -4096.0))
        unchecked = {}
        for output, values in expected.items():
            before = self._expected[output]
            reached = changed(before, high[output]) | changed(before, low[output])
            indeterminate = np.isnan(values) & (self._terms[output] <= 2)  # such as -∞·0, which has a limit
            unchecked[output] = np.where(
                reached, np.isfinite(values) if is_nan else indeterminate, changed(before, values)
            )
        stray = StrayNan.IF_DECLARED if is_nan else StrayNan.ALLOWED
        return self._trial(buffers, name, holding(planted), unchecked=unchecked, stray=stray)

    def _trial(
        self,
        buffers: DeviceBuffers,
        name: str,
        case: Case,
        *,
        structured: bool = False,
        unchecked: Arrays | None = None,
        stray: StrayNan = StrayNan.NEVER,
    ) -> Trial:
        """Rounding errors add up as a random walk does, but in `structured` data they may all have one sign."""
        expected, checks = solve(self.problem, case), {}
        with np.errstate(all="ignore"):
            squares = sensitivity(self.problem, case, expected, exact=name == HALVES)
            for t in outputs_of(self.problem):
                terms, values = self._terms[t.name], expected[t.name]
                roundings = FUNCTION_ROUNDINGS + max(sqrt(terms), structured * terms / 8)
                undefined = ~np.isfinite(values) & np.isfinite(self._expected[t.name])
                skipped = unchecked[t.name] if unchecked else undefined
                bounds = np.where(skipped, -1, variance(t, values, squares[t.name], roundings)).astype(
                    np.float32
                )
                on_device = (buffers.upload(each.transpose(t.order)) for each in (values, bounds))
                checks[t.name] = buffers.comparison(t, *on_device)
        inputs = {
            t.name: buffers.upload(t.pack(case.inputs[t.name]))
            for t in self.problem.tensors
            if t.name in case.inputs
        }
        return Trial(name, inputs, checks, case.scalars, stray)
