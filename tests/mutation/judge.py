"""Does a mutant change a result? A random test against the NumPy reference that shares no code with the verifier.

It has no error analysis. It finds how far each output moves when the inputs are jittered by fp32's rounding
error, and scales that by the error of the original kernel. A mutant is wrong if it is several times worse.
"""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle

import ml_dtypes
import numpy as np

from finfarm.backends import open_device
from finfarm.backends.base import CodeObject
from finfarm.core import DType, Role, Tensor
from finfarm.core.plan import WORKSPACE
from finfarm.core.registry import reference
from finfarm.core.tensor import Array
from finfarm.runtime.program import Program
from tests.mutation.mutants import Family

MARGIN = 4  # times the original's error
FP32_ULP, JITTERS = 2.0**-23, 3
FENCE = 1 << 24  # unmapped bytes on each side of a buffer


def _by_channel(random, shape):
    return random.normal(
        size=[size if axis == min(1, len(shape) - 1) else 1 for axis, size in enumerate(shape)]
    )


# Each takes a generator, a shape, and the largest factor that the problem's type allows.
DISTRIBUTIONS: dict[str, Callable[..., Array]] = {
    "normal": lambda random, shape, _: random.normal(size=shape),
    "integers": lambda random, shape, _: random.integers(-3, 4, shape),
    "positive": lambda random, shape, _: random.uniform(0, 1, shape),
    "heavy tails": lambda random, shape, _: random.standard_t(2, shape).clip(-30, 30),
    "sparse": lambda random, shape, _: random.normal(size=shape) * (random.random(shape) < 0.05),
    "rectified": lambda random, shape, _: (random.normal(size=shape) + 2 * _by_channel(random, shape)).clip(
        0
    ),
    "uneven": lambda random, shape, _: random.normal(size=shape) * np.exp(_by_channel(random, shape)),
    "offset": lambda random, shape, _: 0.02 * random.normal(size=shape) + 8 * _by_channel(random, shape),
    "tiny": lambda random, shape, scale: random.normal(size=shape) / scale,
    "huge": lambda random, shape, scale: random.normal(size=shape) * scale,
}


@dataclass
class Draw:
    name: str
    inputs: dict[str, Array]
    scalars: dict[str, float]
    garbage: int | None  # the byte in the outputs, the workspace and round the buffers; None for noise
    shift: int  # of each buffer from the fence before it; -1 puts it against the fence behind it
    reverse: bool  # run blocks and waves last to first


class Judge:
    def __init__(self, family: Family) -> None:
        self._family, problem = family, family.problem
        self._written = [tensor for tensor in problem.tensors if tensor.role is not Role.IN]
        self._random = np.random.default_rng(0)
        sizes = {tensor.name: tensor.nbytes for tensor in problem.tensors} | {
            WORKSPACE: family.plan.workspace
        }
        self._buffers = {name: _Fenced(nbytes) for name, nbytes in sizes.items()}
        self._noise = self._random.integers(
            0, 256, max(len(b.pages) for b in self._buffers.values()), np.uint8
        )
        with closing(self._program(family.objects)) as original, np.errstate(all="ignore"):
            self._cases = [(draw, self._bounds(draw, self._run(original, draw))) for draw in self._draws()]

    def check(self, objects: Sequence[CodeObject]) -> None:
        """Raise AssertionError if these give another result than the original. They may also crash or hang."""
        with closing(self._program(objects)) as program, np.errstate(all="ignore"):
            for draw, bounds in self._cases:
                for name, found in self._run(program, draw).items():
                    expected, bound = bounds[name]
                    wrong = np.where(
                        np.isfinite(expected), ~(abs(found - expected) <= bound), np.isfinite(found)
                    )
                    wrong &= np.isfinite(bound)
                    assert not wrong.any(), (
                        f"on {draw.name}, {wrong.sum()} of {wrong.size} in {name} are wrong, such as "
                        f"{found[wrong][0]:.8g} for {expected[wrong][0]:.8g} ± {bound[wrong][0]:.2g}"
                    )

    def _draws(self) -> list[Draw]:
        problem, random = self._family.problem, self._random
        read = [tensor for tensor in problem.tensors if tensor.role is not Role.OUT]
        scale = 30 if read[0].dtype is DType.FP16 else 1e7

        def values(tensor: Tensor, distribution: str) -> Array:
            drawn = DISTRIBUTIONS[distribution](random, tensor.shape, scale)
            if tensor.dtype is DType.INT8:
                drawn = (40 * drawn).clip(-128, 127)
            return (abs(drawn) if tensor.name.endswith(("_var", "_std")) else drawn).astype(
                tensor.dtype.numpy
            )

        sets = {name: {tensor.name: values(tensor, name) for tensor in read} for name in DISTRIBUTIONS}
        for tensor in (tensor for tensor in read[:2] if tensor.dtype is not DType.INT8):
            for special in (np.nan, np.inf):
                inputs = sets[f"{special} in {tensor.name}"] = {t.name: values(t, "normal") for t in read}
                inputs[tensor.name].flat[random.integers(tensor.size)] = special
        surroundings = zip(
            cycle([0xFF, None, 0, 0x3C]),
            cycle([-1, 0, self._family.plan.alignment]),
            cycle([False] * 2 + [True] * 3),
        )
        return [
            Draw(name, inputs, self._scalars(), *around)
            for (name, inputs), around in zip(sets.items(), surroundings, strict=False)
        ]

    def _scalars(self) -> dict[str, float]:
        factor = lambda: 10 ** self._random.uniform(-1.5, 0.9)  # noqa: E731
        return {
            name: float(np.float32(usual * factor())) for name, usual in self._family.problem.scalars.items()
        }

    def _bounds(self, draw: Draw, original: dict[str, Array]) -> dict[str, tuple[Array, Array]]:
        """Each output's right values and allowed errors. Anything goes where the original is not finite alone."""
        problem = self._family.problem

        def jittered(array: Array) -> Array:
            return array.astype(float) * (1 + FP32_ULP * self._random.choice([-0.5, 0.5], array.shape))

        exact = reference(problem, draw.inputs, draw.scalars)
        moved = [
            reference(problem, {name: jittered(array) for name, array in draw.inputs.items()}, draw.scalars)
            for _ in range(JITTERS)
        ]
        bounds = {}
        for tensor in self._written:
            expected, found = exact[tensor.name], original[tensor.name]
            finite = np.isfinite(expected) & np.isfinite(found)
            if tensor.dtype is DType.INT32 or not finite.any():
                allowed = np.zeros(tensor.shape)
            else:
                limits = ml_dtypes.finfo(tensor.dtype.numpy)
                rounding = float(limits.eps) * abs(expected) + float(limits.smallest_subnormal)
                spread = np.max([abs(other[tensor.name] - expected) for other in moved], axis=0)
                spread += spread[finite].mean() + 1e-300
                gain = max(2, ((abs(found - expected) - rounding / 2) / spread)[finite].max())
                allowed = np.where(finite, rounding + MARGIN * (gain * spread + FP32_ULP * abs(expected)), 0)
            bounds[tensor.name] = (
                expected,
                np.where(np.isfinite(expected) == np.isfinite(found), allowed, np.inf),
            )
        return bounds

    def _program(self, objects: Sequence[CodeObject]) -> Program:
        binaries = [code.binary for code in objects]
        return Program(open_device("cpu"), self._family.plan, binaries, self._family.problem.scalars)

    def _run(self, program: Program, draw: Draw) -> dict[str, Array]:
        tensors, views = self._family.problem.tensors, {}
        for name, buffer in self._buffers.items():
            buffer.pages[:] = self._noise[: len(buffer.pages)] if draw.garbage is None else draw.garbage
            views[name] = buffer.view(draw.shift, program.plan.alignment)
        for tensor in tensors:
            if tensor.role is not Role.OUT:
                views[tensor.name][:] = tensor.pack(draw.inputs[tensor.name]).reshape(-1).view(np.uint8)
        before = {name: buffer.pages.copy() for name, buffer in self._buffers.items()}
        writable = {name: views[name].copy() for name in (WORKSPACE, *(t.name for t in self._written))}

        program.device.reverse_order = draw.reverse
        program({name: view.ctypes.data for name, view in views.items()}, draw.scalars)
        program.device.reverse_order = False

        outputs = {t.name: t.unpack(views[t.name].view(t.dtype.numpy)).astype(float) for t in self._written}
        for name, contents in writable.items():
            views[name][:] = contents
        for name, buffer in self._buffers.items():
            assert np.array_equal(buffer.pages, before[name]), (
                f"on {draw.name}, it made a stray write near {name}"
            )
        return outputs


class _Fenced:
    """Whole pages between two ranges that fault when touched."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes, size = nbytes, (nbytes // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * FENCE, mmap.MAP_PRIVATE), np.uint8)
        self.pages = memory[FENCE:-FENCE]
        for fence in (memory[:FENCE], memory[-FENCE:]):
            assert not ctypes.CDLL(None).mprotect(
                ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(FENCE), 0
            )

    def view(self, shift: int, alignment: int) -> Array:
        start = shift if shift >= 0 else (len(self.pages) - self._nbytes) // alignment * alignment
        return self.pages[start : start + self._nbytes]
