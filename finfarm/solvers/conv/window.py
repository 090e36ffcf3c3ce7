"""The geometry of conv/axis.h and conv/window.h: every direction as a filter from a source to a target."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd

from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import ceil_div, round_up
from finfarm.solvers.conv.shape import comma_separated, source_and_target
from finfarm.solvers.sizes import Divisor, Size

NARROW_LIMIT = 2**30  # the sum of two offsets below this fits in 32 bits


@dataclass(frozen=True)
class Axis:
    """Through tap f, target t reads source (t·down + offset + f·dilation) / up, if that is an integer."""

    source: int
    target: int
    taps: int
    dilation: int
    up: int
    down: int
    offset: int

    @cached_property
    def steps(self) -> int:
        """A step is `up` targets, and advances by `down` sources."""
        return ceil_div(self.target, self.up)

    @cached_property
    def first(self) -> int:
        """The first source that the first step can read."""
        return ceil_div(self.offset, self.up)

    @property
    def period(self) -> int:
        """Taps that are this far apart contribute to the same targets."""
        return self.up // gcd(self.up, self.dilation)

    @property
    def padded(self) -> bool:
        return self.first < 0 or self.last(self.steps) >= self.source

    def last(self, steps: int) -> int:
        """The last source that this many steps can read."""
        return ((steps * self.up - 1) * self.down + self.offset + (self.taps - 1) * self.dilation) // self.up

    def sources(self, steps: int) -> int:
        """The number of sources from the first to the last that this many steps can read."""
        return self.last(steps) + 1 - self.first

    def arguments(self, corner: int) -> str:
        """The template arguments of the kernel's Axis, whose sources count from `corner`."""
        return comma_separated(self.taps, self.dilation, self.up, self.down, self.offset - corner * self.up)


@lru_cache
def axes(problem: Conv) -> tuple[Axis, ...]:
    sizes = zip(
        problem.image, problem.out, problem.filter, problem.dilation, problem.stride, problem.pad, strict=True
    )
    if problem.direction is Direction.BACKWARD_DATA:
        return tuple(Axis(y, x, f, d, stride, 1, pad - (f - 1) * d) for x, y, f, d, stride, pad in sizes)
    return tuple(Axis(x, y, f, d, 1, stride, -pad) for x, y, f, d, stride, pad in sizes)


def axes_3d(problem: Conv) -> list[Axis]:
    return [Axis(1, 1, 1, 1, 1, 1, 0), *axes(problem)][-3:]


def stride_macros(problem: Conv) -> dict[str, int | str]:
    """A group's channels, and the distances between images, channels and groups."""
    (source, target), w = source_and_target(problem), problem.w
    flipped = problem.direction is Direction.BACKWARD_DATA
    strides = {
        "SOURCE_IMAGE": source.strides[0],
        "SOURCE_CHANNEL": source.strides[1],
        "TARGET_IMAGE": target.strides[0],
        "TARGET_CHANNEL": target.strides[1],
        "FILTER_SOURCE": w.strides[0 if flipped else 1],
        "FILTER_TARGET": w.strides[1 if flipped else 0],
        "FILTER_GROUP": w.size // problem.groups,
    }
    return {
        **{name: f"Index({stride})" for name, stride in strides.items()},
        "GROUPS": problem.groups,
        "SOURCE_CHANNELS": source.shape[1] // problem.groups,
        "TARGET_CHANNELS": target.shape[1] // problem.groups,
    }


def index_type(problem: Conv) -> str:
    """A type that holds every offset, with room for those that point into the padding."""
    reach = zip(problem.pad, problem.filter, problem.dilation, problem.out, problem.stride, strict=True)
    overhang = max(pad + taps * dilation + out * stride for pad, taps, dilation, out, stride in reach)
    widest = max(tensor.size + overhang * sum(tensor.strides[2:]) for tensor in problem.tensors)
    return "int" if widest < NARROW_LIMIT else "i64"


class Strip:
    """A thread's share of a row: `steps` steps of `target_vec` channels, and its window of `vec`."""

    def __init__(self, problem: Conv, steps: int, vec: int, target_vec: int, dynamic: bool = False) -> None:
        self.problem, self.steps, self.vec, self.target_vec = problem, steps, vec, target_vec
        self.axis = axis = axes(problem)[-1]
        self.count = ceil_div(axis.steps, steps)  # of strips in a row
        self.targets = steps * axis.up
        (source, target), word = source_and_target(problem), 16 // problem.dtype.size
        # The columns that one access moves, in the source and in the target. A dynamic row may have any length.
        self.vector_pixels = (
            1 if source.channels_last or dynamic else gcd(word, axis.source, steps * axis.down),
            1 if target.channels_last or dynamic else gcd(word, axis.target, self.targets),
        )
        self.corner = axis.first // self.vector_pixels[0] * self.vector_pixels[0]
        # The window's width, rounded up to whole accesses, and the number of its columns that are used.
        self.span = round_up(axis.last(steps) + 1 - self.corner, self.vector_pixels[0])
        self.reached = min(axis.sources(steps), steps * axis.taps)

    @property
    def defines(self) -> dict[str, int | str]:
        source, target = source_and_target(self.problem)
        return {
            "T": self.problem.dtype.ctype,
            "Index": index_type(self.problem),
            "FLIPPED": self.problem.direction is Direction.BACKWARD_DATA,
            "VEC": self.vec,
            "TARGET_VEC": self.target_vec,
            "STRIP": self.steps,
            "SPAN": self.span,
            "AXIS_W": self.axis.arguments(self.corner),
            "CORNER_W": self.corner,
            "SOURCE_W": Size(self.axis.source),
            "TARGET_W": Size(self.axis.target),
            "STRIPS": Divisor(self.count),
            "SOURCE_PIECE": self.vector_pixels[0] * self.vec,
            "TARGET_PIECE": self.vector_pixels[1] * self.target_vec,
            "SOURCE_PIXEL": f"Index({source.strides[-1]})",
            "TARGET_PIXEL": f"Index({target.strides[-1]})",
        }
