"""A plan: the builds and launches that compute one problem, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal

WORKSPACE = "workspace"
MAX_ERROR_GAIN = 128


@dataclass(frozen=True)
class Build:
    """One compilation: a kernel file of a package, with these macros. Given `source`, `file` is only its name."""

    file: str
    defines: tuple[tuple[str, int | str], ...] = ()
    package: str = "finfarm.kernels"
    source: str | None = None

    @staticmethod
    def of(file: str, defines: Mapping[str, int | str], package: str = "finfarm.kernels") -> "Build":
        macros = [(name, int(value) if isinstance(value, bool) else value) for name, value in defines.items()]
        return Build(file, tuple(sorted(macros, key=itemgetter(0))), package)


@dataclass(frozen=True)
class Buffer:
    """A pointer `offset` bytes into a tensor of the problem or into WORKSPACE; null if the name is None."""

    name: str | None
    offset: int = 0


@dataclass(frozen=True)
class Scalar:
    ctype: Literal["int", "i64", "float"]
    value: int | float


@dataclass(frozen=True)
class Setting:
    """A float that the caller gives at run time: one of the problem's `scalars`, such as epsilon."""

    setting: str


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, encoded at launch and passed by value. Axes run from the innermost outwards.

    With `corners` it is an im2col map: `box` is then (channels, pixels), and `corners` holds the lower and
    the upper corner of the spatial bounding box.
    """

    buffer: Buffer
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, for every axis but the first
    box: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle: int  # in bytes: 0, 32, 64 or 128
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    tf32: bool = False  # round fp32 elements to TF32 as they are loaded


Argument = Buffer | Scalar | Setting | TensorMap


@dataclass(frozen=True)
class Launch:
    """One kernel launch. `grid` counts blocks. A block has `threads` threads, along x unless `block` shapes them."""

    build: Build
    kernel: str
    grid: tuple[int, int, int]
    threads: int
    args: tuple[Argument, ...]
    shared_bytes: int = 0  # what dynamic_shared() gives
    cluster: int = 1  # blocks a cluster, along x
    cooperative: bool = False  # all blocks are resident at once, so they may wait for each other
    early: bool = False  # it calls await_earlier() before it touches memory, so it may start before its turn
    block: tuple[int, int, int] | None = None  # its product is `threads`


@dataclass(frozen=True)
class Clear:
    """Set `nbytes` bytes to zero."""

    buffer: Buffer
    nbytes: int


@dataclass(frozen=True)
class Plan:
    """Steps that run in order on one stream. The workspace and the outputs hold garbage at the start."""

    steps: tuple[Launch | Clear, ...]
    workspace: int = 0
    deterministic: bool = True
    alignment: int = 16  # of every tensor and of the workspace, in bytes
    error_gain: float = 1.0  # the algorithm's accumulation error over a plain sum's, derived by its solver
    spreads_nan: bool = False  # a NaN or an infinity may reach outputs that do not depend on it

    @property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(step for step in self.steps if isinstance(step, Launch))

    @property
    def builds(self) -> tuple[Build, ...]:
        """The distinct builds, in order of first use. A plan's code objects come in this order."""
        return tuple(dict.fromkeys(launch.build for launch in self.launches))
