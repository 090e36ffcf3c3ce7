"""What a NumPy reference gives for some inputs, and how far from that honest fp32 arithmetic may land."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import NamedTuple

import numpy as np

from finfarm.core import Problem, RefusedError, Role, Tensor
from finfarm.core.registry import operation_of
from finfarm.core.tensor import FLOATS, Array
from finfarm.operations.trials import UNIT_ROUNDOFF, U

NUDGE = 4  # how many roundings a probe moves the inputs by, so that it crosses any threshold that one might
PROBES = ((0, 1), (0, -1), (1, 1), (2, 1))  # a seed and a direction
JUMP = 2.0**-10  # a probe that moves an output by this share of the largest has crossed a threshold
PARALLEL_ELEMENTS = 2**27  # the most that the probes may hold between them

Arrays = Mapping[str, Array]


class Case(NamedTuple):
    """Float64 inputs that their tensors' types hold exactly, and every scalar."""

    inputs: Arrays
    scalars: Mapping[str, float]

    def with_input(self, name: str, values: Array) -> "Case":
        return Case({**self.inputs, name: values}, self.scalars)


def outputs_of(problem: Problem) -> list[Tensor]:
    return [t for t in problem.tensors if t.role is not Role.IN]


def solve(problem: Problem, case: Case, precision: type = np.float64) -> dict[str, Array]:
    """The reference's outputs as float64, computed from inputs of this precision."""
    inputs: dict[str, Array] = {name: values.astype(precision) for name, values in case.inputs.items()}
    with np.errstate(all="ignore"):
        found = operation_of(problem).reference(problem, inputs, case.scalars)
    if not isinstance(found, Mapping):
        raise RefusedError(f"the reference must return a dict of outputs, not {type(found).__name__}")
    for t in outputs_of(problem):
        if t.name not in found:
            raise RefusedError(f"the reference gives no {t.name}")
        if not _fits(shape := np.shape(found[t.name]), t):
            raise RefusedError(f"the reference's {t.name} has the shape {shape}, not {t.shape}")
    return {t.name: np.asarray(found[t.name], np.float64).reshape(t.shape) for t in outputs_of(problem)}


def _fits(shape: tuple[int, ...], tensor: Tensor) -> bool:
    """Axes may be merged or split. As many axes with other lengths are a mistake, such as a missing transpose."""
    given, wanted = ([length for length in each if length != 1] for each in (shape, tensor.shape))
    return prod(given) == tensor.size and (len(given) != len(wanted) or given == wanted)


def changed(before: Array, after: Array) -> Array:
    moved: Array = (before != after) & ~(np.isnan(before) & np.isnan(after))
    return moved


def sensitivity(problem: Problem, case: Case, expected: Arrays, *, exact: bool = False) -> dict[str, Array]:
    """The square of what one rounding error in every input and scalar does to each output.

    With `exact` inputs, ties and thresholds are meant, so the jumps at them are left out. Where the reference's own
    formula cancels, as 1 + erf(x) does, the error that it has in float32 shows, and counts too.
    """
    floats = {t.name for t in problem.tensors if t.dtype in FLOATS}
    if not floats & case.inputs.keys() and not case.scalars:
        return {name: np.zeros_like(values) for name, values in expected.items()}

    def probe(which: tuple[int, int] | None) -> dict[str, Array]:
        if which is None:
            return solve(problem, case, np.float32)
        random = np.random.default_rng(which[0])

        def nudged(values: Array) -> Array:
            shares = random.uniform(0.5, 1.5, 8191) * random.choice([-1, 1], 8191) * which[1]
            moved = np.resize(1 + NUDGE * U * shares, values.shape)
            moved *= values
            return moved

        inputs = {name: nudged(values) if name in floats else values for name, values in case.inputs.items()}
        scalars = {
            name: x if x.is_integer() else float(nudged(np.array(x))) for name, x in case.scalars.items()
        }
        return solve(problem, Case(inputs, scalars))

    def squared_moves(which: tuple[int, int] | None) -> dict[str, Array]:
        """In place, since the arrays may be large."""
        moves = {}
        for name, found in probe(which).items():
            with np.errstate(all="ignore"):
                move = moves[name] = np.atleast_1d(found - expected[name])
                np.abs(move, out=move)
                move[~np.isfinite(move)] = 0
                if which is None and not exact:  # its overflows excuse nothing
                    np.fmin(move, 16 * U * (1 + abs(expected[name])), out=move)
                elif which and exact:
                    move[move > JUMP * _largest(expected[name])] = 0
                move *= move
                move /= NUDGE**2 * (len(PROBES) if which else 1)
        return moves

    elements, probes = sum(t.size for t in problem.tensors), [*PROBES, None]
    squares = {name: np.zeros(values.shape) for name, values in expected.items()}
    with ThreadPoolExecutor(min(max(PARALLEL_ELEMENTS // elements, 1), len(probes))) as threads:
        for moves in (threads.map if elements > 2**18 else map)(squared_moves, probes):
            for name, move in moves.items():
                squares[name] += move.reshape(squares[name].shape)
    return squares


def variance(tensor: Tensor, expected: Array, squares: Array, roundings: float) -> Array:
    """The square of each element's slack, after so many rounding errors. Negative where any value will do."""
    if tensor.dtype not in FLOATS:
        limits = np.iinfo(tensor.dtype.numpy)
        return np.where((expected >= limits.min) & (expected <= limits.max), roundings**2 * squares, -1)
    own = np.square(np.where(np.isfinite(expected), expected, 0))
    squares = squares + U * U * own
    some = squares.ravel()[:: squares.size // 8191 + 1]
    typical = np.median(some[some > 0]) if some.any() else 0
    squares += typical + 2e-38 / roundings**2
    squares *= roundings**2
    if tensor.dtype.size == 2:  # one more rounding to 16 bits is common, and allowed
        squares += (UNIT_ROUNDOFF[tensor.dtype] / 4) ** 2 * own
    return squares


def _largest(values: Array) -> float:
    return float(np.abs(values).max(where=np.isfinite(values), initial=0))
