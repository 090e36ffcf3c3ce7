"""Layout changes as a step of a plan, for kernels that read channels-last tensors in 16-byte vectors."""

from dataclasses import dataclass, field
from math import gcd, prod
from operator import mul
from typing import NamedTuple

from finfarm.core import Tensor
from finfarm.core.plan import WORKSPACE, Buffer, Launch
from finfarm.solvers.base import ceil_div, kernel_build, round_up
from finfarm.solvers.conv.shape import in_3d
from finfarm.solvers.sizes import Divisor, Macros, Size, bind

THREADS = 256
MAX_PIXELS = 2**31
UNALIGNED_RUN = 4
MIN_UNALIGNED_PLANE = 32


@dataclass(frozen=True)
class Packed:
    """A channels-last tensor in which each pixel has `pitch` elements: its channels, then zeros."""

    buffer: Buffer
    pitch: int


class Copy(NamedTuple):
    """`size` pixels of a tensor, `step` apart. Without `size`, all of them."""

    tensor: Tensor
    size: tuple[int, ...] | None
    step: tuple[int, ...]
    packed: Packed
    dynamic: bool


@dataclass
class Staging:
    """Allocates the workspace, and collects the layout copies that must run first."""

    workspace: int = 0
    dynamic: bool = False  # the copies take the batch and the image's sizes at run time
    _copies: list[Copy] = field(default_factory=list)

    def reserve(self, nbytes: int) -> Buffer:
        start = round_up(self.workspace, 256)
        self.workspace = start + nbytes
        return Buffer(WORKSPACE, start)

    def channels_last(
        self,
        tensor: Tensor,
        size: tuple[int, ...] | None = None,
        step: tuple[int, ...] = (),
        multiple: int = 16,
    ) -> Packed:
        """The tensor if it is already packed, else a copy. Given `size` and `step`, the copy has only those pixels.

        A pixel takes a `multiple` of bytes.
        """
        items, channels, *whole = tensor.shape
        size = None if size == tuple(whole) else size
        pitch = round_up(channels, multiple // tensor.dtype.size)
        dynamic = self.dynamic and tensor.name != "w"
        if (tensor.channels_last or (not dynamic and prod(whole) == 1)) and pitch == channels and not size:
            return Packed(Buffer(tensor.name), pitch)
        packed = Packed(self.reserve(items * prod(size or whole) * pitch * tensor.dtype.size), pitch)
        self._copies.append(Copy(tensor, size, step, packed, dynamic))
        return packed

    def steps(self) -> tuple[Launch, ...]:
        """The launches that make the copies, two in each."""
        pairs = (self._copies[first : first + 2] for first in range(0, len(self._copies), 2))
        return tuple(_launch(pair, self.dynamic) for pair in pairs)


def _launch(copies: list[Copy], dynamic: bool) -> Launch:
    macros: Macros = {"ELEMENT": copies[0].tensor.dtype.ctype, "THREADS": THREADS}
    args, blocks = [Buffer(None)] * 4, []
    for index, copy in enumerate(copies):
        name = ("FIRST", "SECOND")[index]
        macros[name], macros[f"{name}_SOURCE"], count = _describe(copy)
        args[2 * index : 2 * index + 2] = Buffer(copy.tensor.name), copy.packed.buffer
        blocks.append(count)
    defines, sizes = bind(macros | {"FIRST_BLOCKS": Size(blocks[0])}, dynamic)
    build, grid = kernel_build("conv/layout.hip", defines), (sum(blocks), 1, 1)
    return Launch(build, "finfarm_conv_to_channels_last", grid, THREADS, (*args, *sizes), early=True)


def _run(copy: Copy) -> tuple[int, str]:
    """The pixels that a thread copies, and the kernel's Reading."""
    tensor, plane, pack = copy.tensor, prod(copy.tensor.shape[2:]), 16 // copy.tensor.dtype.size
    if tensor.channels_last and tensor.shape[1] % pack == 0:
        return 1, "WHOLE_VECTORS"
    if tensor.channels_last or copy.size:
        return 1, "ALIGNED_RUNS"
    if copy.dynamic or (plane % 2 and plane >= MIN_UNALIGNED_PLANE):
        return UNALIGNED_RUN, "UNALIGNED_RUNS"
    return gcd(plane, pack, 8), "ALIGNED_RUNS"


def _describe(copy: Copy) -> tuple[tuple[int | str, ...], tuple[int, ...], int]:
    """The arguments of the kernel's Copy template, the fields of its Source, and the number of blocks."""
    tensor, pitch, (run, reading) = copy.tensor, copy.packed.pitch, _run(copy)
    pack, (items, channels, *whole) = 16 // tensor.dtype.size, tensor.shape
    if copy.size:
        size, strides = copy.size, tuple(map(mul, tensor.strides[2:], copy.step))
    else:  # the pixels are evenly spaced, so one axis describes them
        size, strides = (1, prod(whole)), (0, tensor.strides[-1])
    lanes = min(gcd(pitch // pack, 8), 8 if reading == "WHOLE_VECTORS" else 2 if run < 4 else 4)
    across, plane = min(pitch // pack, 8), round_up(prod(size), run)
    blocks = ceil_div(items * plane, THREADS // across * run) * ceil_div(pitch, across * pack)
    depth, height, width = in_3d(size, 1)
    extents = (Size(items * plane), Divisor(plane), depth, height, Divisor(width))
    return (
        (run, reading, lanes, channels, pitch),
        (*extents, *map(Size, tensor.strides[:2]), *in_3d(strides, 0)),
        blocks,
    )
