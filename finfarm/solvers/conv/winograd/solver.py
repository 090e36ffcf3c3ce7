"""Winograd's minimal filtering for fp32: transform, multiply at each point, transform back."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from math import ceil, gcd, prod, sqrt

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from finfarm.core import DType, Role, Target, Tensor
from finfarm.core.plan import MAX_ERROR_GAIN, WORKSPACE, Argument, Buffer, Launch, Plan
from finfarm.core.tensor import Array
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import Params, ceil_div, kernel_build, round_up
from finfarm.solvers.conv.base import ConvSolver
from finfarm.solvers.conv.epilogue import epilogue_arguments, epilogue_macros
from finfarm.solvers.conv.estimate import BYTES_PER_CLOCK
from finfarm.solvers.conv.matrix_cores import why_tf32_is_faster
from finfarm.solvers.conv.shape import inputs_and_result, source_and_target
from finfarm.solvers.conv.tiled.product import Product, Tiling, ranked
from finfarm.solvers.conv.window import axes

# The finite points, by the number of all points: a tile's size plus the taps, less one. Points near 1 keep the
# transforms' entries, and so the errors, small. ρ (see ConvWinograd) is about 5, 25, 55, 150 and 1,200.
POINTS = {
    4: (0, 1, -1),
    6: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2),
    7: (5 / 16, -5 / 16, 7 / 8, -7 / 8, 3 / 2, -7 / 4),
    8: (0, 1 / 2, -1 / 2, 1, -1, 2, -2),
    10: (0, 3 / 8, -3 / 8, 7 / 8, -7 / 8, 5 / 4, -5 / 4, 9 / 4, -9 / 4),
}
SIZES = (2, 3, 4, 5)
MAX_POINTS = 64  # of both axes together, which a thread holds in registers
TRANSFORM_ROUNDING = 4
MIN_TERMS = 16
MIN_CHANNELS = 32  # for 3×3 filters
MIN_SPEEDUP = 1.1  # for other filters, as estimated
PRODUCT_EFFICIENCY = 2 / 3  # the share of the peak rate that ConvRegisterTiled reaches
CACHED_BYTES = 16 << 20  # points up to this size stay in the cache, at about twice the memory's rate
MAX_WORKSPACE = 4 << 30
THREADS = 128


@cache
def transforms(tile: int, taps: int) -> tuple[Array, Array, Array]:
    """A, B and G, with a row for each point, such that y = Aᵀ·(G·w ⊙ B·x) filters x with w.

    This is Toom-Cook multiplication, transposed: A and G evaluate a polynomial at the points and at infinity,
    and B holds Lagrange's basis, whose denominators go into G.
    """
    if taps == 1:
        return np.eye(1), np.eye(1), np.eye(1)
    points = POINTS[tile + taps - 1]
    basis = [polyfromroots([other for other in points if other != point]) for point in points]
    b = np.array([*(np.append(row, 0) for row in basis), polyfromroots(points)])
    a, g = (np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]]) for n in (tile, taps))
    g[:-1] /= np.array([[polyval(point, row)] for point, row in zip(points, basis, strict=True)])
    return a, b, g


def _fewest_terms(problem: Conv) -> int:
    """The terms of the shortest sum in the result, not counting those that are padding."""
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        overlaps = (
            min(
                min(axis.target, axis.source - axis.offset - tap) - max(0, -axis.offset - tap)
                for tap in (0, axis.taps - 1)
            )
            for axis in axes(problem)
        )
        return problem.n * prod(max(0, overlap) for overlap in overlaps)
    overlaps = (
        min(
            min(axis.source, axis.offset + end + axis.taps) - max(0, axis.offset + end)
            for end in (0, axis.target - 1)
        )
        for axis in axes(problem)
    )
    return (
        source_and_target(problem)[0].shape[1]
        // problem.groups
        * prod(max(0, overlap) for overlap in overlaps)
    )


@dataclass(frozen=True)
class Tiles:
    """A problem divided into tiles of `size` targets along each axis that has several taps."""

    problem: Conv
    size: int

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.size if taps > 1 else 1 for taps in self.problem.filter)

    @cached_property
    def points(self) -> tuple[int, ...]:
        return tuple(size + taps - 1 for size, taps in zip(self.shape, self.problem.filter, strict=True))

    @property
    def has_transforms(self) -> bool:
        return 1 < prod(self.points) <= MAX_POINTS and all(n == 1 or n in POINTS for n in self.points)

    @cached_property
    def grid(self) -> tuple[int, ...]:
        return tuple(ceil_div(a.target, size) for a, size in zip(axes(self.problem), self.shape, strict=True))

    @property
    def count(self) -> int:
        """Of all images, padded so that the product loads whole words."""
        return round_up(self.problem.n * prod(self.grid), 4)

    @cached_property
    def products(self) -> Conv:
        """The matrix products, as a 1×1 convolution over the tiles with a group for each point.

        It has no epilogue, which follows the last transform, and no TF32, whose errors the transforms would amplify.
        """
        p, points = self.problem, prod(self.points)
        row, ones = (1, self.count), (1, 1)
        sizes = (1, points * p.c, points * p.k, row, ones, row, (0, 0), ones, ones, points * p.groups)
        return Conv(p.direction, p.dtype, *sizes, x_last=p.x_last, y_last=p.y_last)

    def matrix(self, tensor: Tensor, axis: int) -> Array:
        """The matrix that transforms an axis of a tensor to the points, with a row for each."""
        a, b, g = transforms(self.shape[axis], self.problem.filter[axis])
        if tensor == self.problem.w:
            return g[:, ::-1] if self.problem.direction is Direction.BACKWARD_DATA else g
        return b if tensor == source_and_target(self.problem)[0] else a

    @cached_property
    def growth(self) -> float:
        """The product of both axes' √ρ."""

        def rho(axis: int) -> float:
            first, second, result = (self.matrix(t, axis) ** 2 for t in inputs_and_result(self.problem))
            return float(max((first.sum(axis=1) * second.sum(axis=1)) @ result))

        return sqrt(rho(0) * rho(1))

    @property
    def error_gain(self) -> float:
        problem = self.problem
        length, terms = Product(self.products).terms, Product(problem).terms
        rounding = max(TRANSFORM_ROUNDING, sqrt(sum(n + 1 for n in self.points)))
        ours = (rounding + sqrt(length)) * self.growth * sqrt(length)
        # A gain above 1 also tells the trials that an element's error depends on its whole tile.
        return max(1.01, ours / ((2 + sqrt(terms)) * sqrt(_fewest_terms(problem))))

    @property
    def fewest_splits(self) -> int:
        """Long filters have so many tiles and so much growth that an unsplit sum could be off by a whole term.

        With terms of size 1, the error's deviation is 0.3·u·growth·L/√splits. This keeps six of them under a quarter.
        """
        if max(self.problem.filter) <= 3:
            return 1
        return ceil((self.growth * Product(self.products).terms / 2**21) ** 2)

    def transform(self, tensor: Tensor, points: Tensor, buffer: Buffer, splits: int) -> Launch:
        problem, to_points = self.problem, tensor.role is Role.IN
        matrices = [
            self.matrix(tensor, axis) if to_points else self.matrix(tensor, axis).T for axis in (0, 1)
        ]
        n, channels, height, width = tensor.shape
        if tensor == problem.w:
            grid, count, steps, strides = (1, 1), n, problem.filter, (n * channels, 1, channels)
        else:
            grid, count, steps = (self.grid[0], self.grid[1]), self.count, self.shape
            strides = (channels * points.strides[1], points.strides[1], points.strides[3])
        corner = [axis.offset * (tensor == source_and_target(problem)[0]) for axis in axes(problem)]
        defines: dict[str, int | str] = {
            "TO_POINTS": to_points,
            "PADDED_TILES": count,
            "SPLITS": 1 if to_points else splits,
            "SPLIT": points.size,
            "STORE": 1 if tensor.channels_last else gcd(4, steps[1], width),
            "THREADS": THREADS,
        }
        for names, values in {
            "MATRIX_H MATRIX_W": [", ".join(f"{entry:.9e}f" for entry in m.flat) for m in matrices],
            "OUT_H IN_H OUT_W IN_W": (*matrices[0].shape, *matrices[1].shape),
            "N CHANNELS HEIGHT WIDTH": (n, channels, height, width),
            "TILES_H TILES_W STEP_H STEP_W CORNER_H CORNER_W": (*grid, *steps, *corner),
            "TENSOR_IMAGE TENSOR_CHANNEL TENSOR_ROW TENSOR_PIXEL": tensor.strides,
            "POINT POINTS_CHANNEL POINTS_TILE": strides,
        }.items():
            defines |= zip(names.split(), values, strict=True)
        args: tuple[Argument, ...] = (Buffer(tensor.name), buffer)
        if not to_points:
            defines |= epilogue_macros(problem)
            args += epilogue_arguments(problem)
        build, blocks = kernel_build("conv/winograd/kernel.hip", defines), ceil_div(channels * count, THREADS)
        return Launch(build, "finfarm_conv_winograd_transform", (blocks, 1, 1), THREADS, args, early=True)


def _why_no_faster(problem: Conv, tilings: list[Tiles], target: Target) -> str | None:
    """Compares arithmetic and traffic with a plain product's. Times are in clocks of one compute unit."""
    if problem.filter == (3, 3):
        few = min(problem.c, problem.k) // problem.groups < MIN_CHANNELS
        return (
            f"the transforms cost more than they save with under {MIN_CHANNELS} channels in a group"
            if few
            else None
        )

    rate, moving = PRODUCT_EFFICIENCY * target.fp32_rate, problem.traffic / BYTES_PER_CLOCK

    def clocks(products: Conv) -> float:
        """The points cross memory twice: in the transforms, and during the product."""
        crossing = products.traffic / BYTES_PER_CLOCK / (2 if products.traffic <= CACHED_BYTES else 1)
        return moving + crossing + max(crossing, products.flops / rate)

    if MIN_SPEEDUP * min(clocks(tiles.products) for tiles in tilings) > max(moving, problem.flops / rate):
        return "the transforms cost about as much as they save, or more, with so few channels or pixels"
    return None


def _tilings(problem: Conv) -> list[Tiles]:
    """Those whose points fit the workspace, which also keeps their counts within 32 bits."""
    return [
        tiles
        for tiles in (Tiles(problem, size) for size in SIZES)
        if tiles.has_transforms
        and tiles.products.traffic <= MAX_WORKSPACE
        and tiles.error_gain <= MAX_ERROR_GAIN
    ]


@lru_cache(maxsize=64)
def _ranked(problem: Conv, target: Target) -> list[Params]:
    estimates = []
    for tiles in _tilings(problem):
        transforming = (problem.traffic + tiles.products.traffic) / target.num_cu / BYTES_PER_CLOCK
        estimates += [
            (transforming + time, {"tile": tiles.size} | params)
            for time, params in Product(tiles.products).estimates(target, tiles.fewest_splits)
        ]
    return ranked(estimates, target, "tile")


class ConvWinograd(ConvSolver):
    """F(m, r) along each axis of r > 1 taps, in all three directions. The products are ConvRegisterTiled's kernel.

    y·dy = Σ_j (A·dy)_j (B·x)_j (G·w)_j is linear in each tensor, so every direction takes two of them to the
    points by their matrices P and Q, multiplies, and brings the third back by the transpose of its matrix R.

    The error bound. Take independent inputs of unit variance, and one axis. The factors at point j then have
    variances |P_j|² and |Q_j|² (squared norms of rows), so a sum of L products there has size √L·|P_j|·|Q_j|.
    Its rounding error is under (4 + √L)·u of that: √L for the random walk of the additions, and 4 for the three
    transforms, whose two passes of up to seven operations and rounded entries each add u/√3 or less in squares.
    Passes of eight operations make that √18. Errors at different points are independent, so result i gets
    (4 + √L)·u·√L·√ρ, where ρ = max_i Σ_j R_ji²·|P_j|²·|Q_j|². Each axis has its own factor √ρ. The verifier allows
    a plain sum of K terms (2 + √K)·u·√K', where K' of them are not padding. `error_gain` is the ratio of the two,
    at the smallest K'.

    An element's error follows its whole tile, not its own terms, so the bound needs sums that are long enough
    for their size to be typical.
    """

    algorithm = "Winograd"
    precedence = 2

    def why_not(self, problem: Conv, target: Target) -> str | None:
        if problem.dtype is not DType.FP32:
            return "it is for fp32"
        if reason := why_tf32_is_faster(problem, target):
            return reason
        if (problem.stride, problem.dilation) != ((1, 1), (1, 1)):
            return "it is for 2D filters without stride or dilation"
        if not any(Tiles(problem, size).has_transforms for size in SIZES):
            return "it has no transforms for a filter of this size"
        if _fewest_terms(problem) < MIN_TERMS:
            return f"its error bound needs at least {MIN_TERMS} terms in every sum"
        if not (tilings := _tilings(problem)):
            return f"its transformed tensors would take over {MAX_WORKSPACE >> 30} GiB, or its errors be too large"
        return _why_no_faster(problem, tilings, target)

    def space(self, problem: Conv, target: Target) -> list[Params]:
        return _ranked(problem, target)

    def plan(self, problem: Conv, target: Target, params: Params) -> Plan:
        tiles, splits = Tiles(problem, params["tile"]), params["splits"]
        points = tiles.products.tensors
        *starts, workspace = accumulate(
            (round_up(t.nbytes * (splits if t.role is Role.OUT else 1), 256) for t in points), initial=0
        )
        buffers = {t.name: Buffer(WORKSPACE, start) for t, start in zip(points, starts, strict=True)}
        pairs = zip(inputs_and_result(problem), inputs_and_result(tiles.products), strict=True)
        first, second, back = (tiles.transform(t, at, buffers[t.name], splits) for t, at in pairs)
        tiling = Tiling(Product(tiles.products), target, **{k: v for k, v in params.items() if k != "tile"})
        return Plan(
            (first, second, tiling.launch(buffers), back),
            workspace,
            error_gain=tiles.error_gain,
            spreads_nan=True,
        )
