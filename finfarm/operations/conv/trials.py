"""A convolution's trials: what the operands hold in each, and the error that honest arithmetic may have."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import inf, isqrt, log2, nan, prod, sqrt

import numpy as np

from finfarm.core import DType, Role, Tensor
from finfarm.core.plan import Build
from finfarm.core.tensor import Array
from finfarm.operations.buffers import Check, DeviceBuffers, Noise, code
from finfarm.operations.conv.device_reference import build, confirm_in_numpy, convolve, cropped, result_of
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.operations.epilogue import NEGATIVE_SLOPE
from finfarm.operations.trials import StrayNan, Trial, TrialMaker, Trials, U

MATRIX_ALLOWANCE = {DType.FP16: 2.0**-13, DType.BF16: 2.0**-13}
TF32_ALLOWANCE = 2.0**-10
UNFUSED_GAIN = {DType.FP16: 8.0, DType.BF16: 64.0}  # twice the type's unit, over the matrix allowance
EXACT_SUMS = 2**22  # integer sums of this size are exact in fp32, whatever their order


def terms(p: Conv) -> int:
    """Of the longest sum."""
    return {
        Direction.FORWARD: p.w.size // p.k,
        Direction.BACKWARD_DATA: p.w.size // p.c,
        Direction.BACKWARD_WEIGHTS: p.n * prod(p.out),
    }[p.direction]


def slack(p: Conv, *, integers: bool = False) -> float:
    """The error that honest fp32 accumulation may have, as a share of sqrt(Σ term²).

    Rounding errors in a sum of K terms add up like a random walk, to under u·sqrt(K). Matrix cores truncate
    where they should round, so 16-bit types also get a quarter of fp16's unit. Truncating both operands to TF32
    shrinks a product by 0.7·2⁻¹⁰ on average, with a deviation of 0.3·2⁻¹⁰. Neither happens to small integers.
    """
    if p.dtype is DType.INT8:
        return 0.0
    hardware = TF32_ALLOWANCE if p.tf32 else MATRIX_ALLOWANCE.get(p.dtype, 0.0)
    return U * (2 + sqrt(terms(p))) + (0 if integers else hardware)


@dataclass(frozen=True)
class Values:
    """center + scale·noise, in multiples of `step` unless that is 0. An array has an entry for each index of `axis`."""

    noise: Noise = Noise.UNIFORM
    scale: float | Array = 1.0
    center: float | Array = 0.0
    step: float = 0.0
    axis: int = 1
    planted: tuple[tuple[tuple[int, ...], float], ...] = ()

    @property
    def size(self) -> float:
        """The root mean square, roughly."""
        spread = {Noise.UNIFORM: 0.6, Noise.RUNS: 0.6, Noise.OUTLIERS: 8}.get(self.noise, 1)
        return float(np.max(np.abs(self.center) + spread * np.abs(self.scale)))

    @property
    def peak(self) -> float:
        """The size of a large value."""
        return self.size * (16 if self.noise is Noise.OUTLIERS else 1)

    def make(self, buffers: DeviceBuffers, tensor: Tensor, seed: int) -> int:
        spreads = np.column_stack(np.broadcast_arrays(self.center, self.scale))
        plane = tensor.strides[self.axis] if len(spreads) > 1 else 1
        # gfx90a's matrix cores flush fp16 subnormals, and the CPU may be imitating them. Only dy's must be kept.
        target = buffers.device.info.target
        may_flush = target.has("mfma_flush") or target.platform == "cpu"
        flushes = may_flush and tensor.dtype is DType.FP16 and tensor.name != "dy"
        address = buffers.random(tensor, seed, spreads, plane, self.noise, max(self.step, flushes * 2.0**-14))
        for index, value in self.planted:
            buffers.plant(address, tensor, index, value)
        return address


@dataclass(frozen=True)
class Recipe:
    """`first` is x, or dy in the backward-data pass. `second` is w, or dy in the backward-weights pass."""

    name: str
    first: Values
    second: Values
    slope: float = NEGATIVE_SLOPE
    exact: bool = False  # the sums are so small that an error of a quarter is a wrong term
    stray_nan: StrayNan = StrayNan.NEVER
    coherent: bool = False  # partial sums may grow with the number of terms, not with its root
    even: bool = False  # neighbouring sums have terms of one size
    addend: float | None = None  # planted in the bias and in the residual


class ConvTrials(Trials[Conv]):
    @property
    def builds(self) -> tuple[Build, ...]:
        return (build(self.problem),)

    @property
    def footprint(self) -> int:
        per_output = 36 if self.problem.epilogue else 32
        return sum(3 * t.nbytes if t.role is Role.IN else per_output * t.size for t in self.problem.tensors)

    @property
    def vendor_gain(self) -> float:
        return UNFUSED_GAIN.get(self.problem.dtype, 1.0) if self.problem.epilogue else 1.0

    def make(self, buffers: DeviceBuffers) -> list[Trial]:
        p = self.problem
        confirm_in_numpy(buffers, p)
        uniform, signs = Values(scale=128 if p.dtype is DType.INT8 else 1), Values(Noise.SIGNS, step=1)
        recipes = (
            Recipe("random values", uniform, uniform, even=True),
            Recipe("small integers", signs, signs, exact=True),
        )
        return [_trial(p, recipe, number, buffers) for number, recipe in enumerate(recipes)]

    def full(self) -> Iterator[TrialMaker]:
        p = self.problem
        kinds = [_int8] if p.dtype is DType.INT8 else [_realistic, _integers, _extremes, _not_finite]
        recipes = (recipe for kind in kinds for recipe in kind(p))
        return (partial(_trial, p, recipe, number) for number, recipe in enumerate(recipes, 2))

    def smaller(self) -> Iterator[Conv]:
        """Those whose bound is at least four times as tight."""
        p = self.problem
        groups = min(p.groups, 8)
        for most in (8, 16, 64):
            c, k = (groups * min(size // p.groups, most) for size in (p.c, p.k))
            small = replace(cropped(p, most), n=min(p.n, 2), c=c, k=k, groups=groups)
            if 4 * slack(small) < slack(p):
                yield small


def _operands(p: Conv) -> tuple[Tensor, Tensor]:
    first, second = (t for t in (p.x, p.y, p.w) if t.role is Role.IN)
    return first, second


def _trial(p: Conv, recipe: Recipe, number: int, buffers: DeviceBuffers) -> Trial:
    first, second = recipe.first, recipe.second
    typical = sqrt(terms(p)) * first.size * second.size  # sqrt(Σ term²)
    step = first.step * second.step
    addend = Values(scale=min(typical or 1, 2**14 if p.dtype is DType.FP16 else inf), step=step)
    addends, scales = ([t for t in p.tensors[3:] if (t.name == "scale") is kind] for kind in (False, True))
    factor = Values(Noise.SIGNS, step=1) if step else Values(scale=4)  # exact where the sums are
    sources = [*zip(_operands(p), (first, second), strict=True), *((t, addend) for t in addends)]
    sources += [(t, factor) for t in scales]
    inputs = {t.name: values.make(buffers, t, 4 * number + at) for at, (t, values) in enumerate(sources, 1)}
    if recipe.addend is not None:
        for t in addends:
            buffers.plant(inputs[t.name], t, [size // 3 for size in t.shape], recipe.addend)

    expected, result = convolve(buffers, p, inputs, slack(p, integers=step > 0), recipe.slope), result_of(p)
    check: Check
    if recipe.exact and not p.epilogue:
        buffers.release(expected.variances)
        check = _exactly(buffers, result, expected.values)
    else:
        growth = slack(p, integers=True) * sqrt(terms(p)) if recipe.coherent else 0
        mixed = 0 if recipe.even else (slack(p) + growth) * max(typical, first.peak * second.peak)
        mixed *= float(factor.scale) if scales else 1
        check = buffers.comparison(result, *expected, mixed, nearest=step > 0 and not recipe.exact)
    scalars = dict.fromkeys(p.scalars, recipe.slope)
    return Trial(recipe.name, inputs, {result.name: check}, scalars, recipe.stray_nan)


def _exactly(buffers: DeviceBuffers, result: Tensor, expected: int) -> Check:
    def check(report: int, output: int, _: float) -> None:
        buffers.launch(
            "compare_exact", result.size, report, output, code(result.dtype), result.size, expected
        )

    return check


def _per_channel(tensor: Tensor, axis: int, seed: int) -> Array:
    """Scales from 1/64 to 1, of which some are 0, as dead channels and pruned filters have."""
    scales: Array = 2 ** np.random.default_rng(seed).uniform(-6, 0, tensor.shape[axis])
    scales[1::5] = 0
    scales /= scales.max()
    return scales


def _realistic(p: Conv) -> Iterator[Recipe]:
    first, second = _operands(p)
    axis = int(p.direction is not Direction.FORWARD)  # of the second operand, which the result has too
    activations = Values(Noise.RECTIFIED, 4 * _per_channel(first, 1, 0))
    weights = Values(Noise.NORMAL, 8 / sqrt(terms(p)) * _per_channel(second, axis, 1), axis=axis)
    yield Recipe("ReLU outputs, dead channels and pruned filters", activations, weights, slope=0.2)
    yield Recipe(
        "normal values with outliers", Values(Noise.OUTLIERS, 2), Values(Noise.OUTLIERS, 1 / 4), -0.5
    )
    yield Recipe(f"zeros in {first.name}", Values(scale=0), Values(), slope=0)
    yield Recipe(f"zeros in {second.name}", Values(), Values(scale=0))

    def graded(tensor: Tensor, along: int) -> Values:
        powers = np.linspace(*((2, -10) if p.dtype is DType.FP16 else (14, -14)), tensor.shape[along])
        return Values(scale=2 ** np.random.default_rng(2).permutation(powers), axis=along)

    unsummed = graded(first, int(p.direction is Direction.BACKWARD_WEIGHTS)), graded(second, axis)
    yield Recipe("images and channels of very different sizes", *unsummed, even=True)


def _integers(p: Conv) -> Iterator[Recipe]:
    """Products and sums are exact, so the result must be rounded to nearest, once."""
    runs = Values(Noise.RUNS, 2.4, step=1)
    yield Recipe("runs of zeros and of equal values", runs, runs, slope=1.5)

    large = max(min(isqrt(EXACT_SUMS // terms(p)) - 2, 250 if p.dtype is DType.BF16 else 1000), 1)
    second = _operands(p)[1]
    summed = [int(p.direction is Direction.FORWARD), *range(2, 2 + p.dims)]
    axis = max(summed, key=lambda each: (second.shape[each] % 2 == 0, second.shape[each]))
    signs = (-1) ** np.arange(second.shape[axis])
    near, opposed = Values(scale=2, center=large, step=1), Values(Noise.UNIFORM, 2, large * signs, 1, axis)
    yield Recipe("large values that cancel", near, opposed, coherent=True)

    step = 2.0 ** -round(log2(large))
    positive = Values(scale=step * large / 2, center=step * large / 2, step=step)
    if terms(p) <= EXACT_SUMS:
        yield Recipe("positive values", positive, positive, slope=0, coherent=True)
        shown = np.arange(p.n) % 4 != 1
        negative, constant = (
            Values(Noise.UNIFORM, 1.4 * shown, -2 * shown, 1, 0),
            Values(scale=0, center=1 / 8, step=1 / 8),
        )
        yield Recipe("negative values and blank images, with a constant", negative, constant, coherent=True)


def _extremes(p: Conv) -> Iterator[Recipe]:
    """fp16 operands and results go past both ends of its normal range. The wider types go far past fp16's."""

    def scaled(name: str, first: int, second: int) -> Recipe:
        return Recipe(name, Values(scale=2.0**first), Values(scale=2.0**second))

    low, high, tiny, huge = (-16, 14, -9, 9) if p.dtype is DType.FP16 else (-100, 110, -15, 20)
    names = [t.name for t in _operands(p)]
    yield scaled(f"tiny {names[0]} and huge {names[1]}", low, high)
    yield scaled(f"huge {names[0]} and tiny {names[1]}", high, low)
    yield scaled("tiny results", tiny, tiny)
    yield scaled("huge results", huge, huge)


def _not_finite(p: Conv) -> Iterator[Recipe]:
    """The first element is where a kernel loads from in place of padding. The middle one is never skipped.

    Padding may count as zeros that are multiplied, so only a NaN in an image must stay where it belongs.
    """
    first, second = _operands(p)
    axes = zip(p.image, p.out, p.filter, p.pad, p.stride, p.dilation, strict=True)
    read = [(size, out // 2 * step + taps // 2 * gap - pad) for size, out, taps, pad, step, gap in axes]
    pixel = [min(max(at, 0), size - 1) for size, at in read] if first == p.x else [n // 2 for n in p.out]
    middle, rank = (p.n // 2, first.shape[1] // 2, *pixel), len(first.shape)
    start, end = (0,) * rank, (-1,) * rank
    stray = StrayNan.ALLOWED if p.direction is Direction.BACKWARD_WEIGHTS else StrayNan.IF_DECLARED

    def planted(*elements: tuple[tuple[int, ...], float]) -> Values:
        return Values(planted=elements)

    sparse = Values(Noise.RUNS)  # 0·NaN is NaN too
    nans, infinities = planted((start, nan), (middle, -nan), (end, nan)), planted((middle, inf), (end, -inf))
    yield Recipe(f"NaN in {first.name}", nans, sparse, stray_nan=stray, addend=nan)
    yield Recipe(f"infinities in {first.name}", infinities, sparse, stray_nan=stray, addend=inf)
    taps = [size // 2 for size in second.shape[2:]]
    both = planted(((0, 0, *taps), nan), ((-1, -1, *taps), inf))
    yield Recipe(f"NaN and infinity in {second.name}", sparse, both, stray_nan=StrayNan.ALLOWED)


def _int8(p: Conv) -> Iterator[Recipe]:
    runs, lowest = Values(Noise.RUNS, 128), Values(scale=2, center=-127)
    pruned = Values(Noise.NORMAL, 64 * _per_channel(p.w, 0, 1), axis=0)
    yield Recipe("ReLU outputs and pruned filters", Values(Noise.RECTIFIED, 64), pruned, exact=True)
    yield Recipe("runs of zeros and of equal values", runs, runs, exact=True)
    yield Recipe("an input of zeros", Values(scale=0), runs, exact=True)
    if terms(p) * 128**2 < 2**31:
        yield Recipe("the most negative values", lowest, lowest, exact=True)
        yield Recipe(
            "the largest and the most negative values", Values(scale=2, center=126), lowest, exact=True
        )
