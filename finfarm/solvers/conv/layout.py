"""Layout changes as a step of a plan, for kernels that read channels-last tensors in 16-byte vectors."""

from dataclasses import dataclass, field
from math import gcd, prod

from finfarm.core import Tensor
from finfarm.core.plan import WORKSPACE, Buffer, Launch
from finfarm.solvers.base import ceil_div, kernel_build, round_up
from finfarm.solvers.conv.shape import in_3d
from finfarm.solvers.sizes import Divisor, Macros, Size, bind

THREADS = 256
MAX_PIXELS = 2**31


@dataclass(frozen=True)
class Packed:
    """A channels-last tensor in which each pixel has `pitch` elements: its channels, then zeros."""

    buffer: Buffer
    pitch: int


Copy = tuple[Tensor, tuple[int, ...], tuple[int, ...], Packed]  # the source, the size, the step and the copy


@dataclass
class Staging:
    """Allocates the workspace, and collects the layout copies that must run first."""

    workspace: int = 0
    dynamic: bool = False  # the copies take the tensors' sizes at run time
    _copies: list[Copy] = field(default_factory=list)

    def reserve(self, nbytes: int) -> Buffer:
        start = round_up(self.workspace, 256)
        self.workspace = start + nbytes
        return Buffer(WORKSPACE, start)

    def channels_last(
        self, tensor: Tensor, size: tuple[int, ...] | None = None, step: tuple[int, ...] | None = None
    ) -> Packed:
        """The tensor if it is already packed, else a copy. Given `size` and `step`, the copy has only those pixels."""
        items, channels, *whole = tensor.shape
        size, step = size or tuple(whole), step or (1,) * len(whole)
        pitch = round_up(channels, 16 // tensor.dtype.size)
        single_pixel = prod(whole) == 1 and not self.dynamic
        if (tensor.channels_last or single_pixel) and pitch == channels and size == tuple(whole):
            return Packed(Buffer(tensor.name), pitch)
        packed = Packed(self.reserve(items * prod(size) * pitch * tensor.dtype.size), pitch)
        self._copies.append((tensor, size, step, packed))
        return packed

    def steps(self) -> tuple[Launch, ...]:
        """The launches that make the copies, two in each."""
        pairs = (self._copies[first : first + 2] for first in range(0, len(self._copies), 2))
        return tuple(_launch(pair, self.dynamic) for pair in pairs)


def _launch(copies: list[Copy], dynamic: bool) -> Launch:
    macros: Macros = {"ELEMENT": copies[0][0].dtype.ctype, "THREADS": THREADS}
    args, blocks = [Buffer(None)] * 4, []
    for index, (tensor, size, step, packed) in enumerate(copies):
        name = ("FIRST", "SECOND")[index]
        macros[name], macros[f"{name}_SOURCE"], count = _copy(tensor, size, step, packed.pitch, dynamic)
        args[2 * index : 2 * index + 2] = Buffer(tensor.name), packed.buffer
        blocks.append(count)
    defines, sizes = bind(macros | {"FIRST_BLOCKS": Size(blocks[0])}, dynamic)
    build, grid = kernel_build("conv/layout.hip", defines), (sum(blocks), 1, 1)
    return Launch(build, "finfarm_conv_to_channels_last", grid, THREADS, (*args, *sizes), early=True)


def _copy(
    tensor: Tensor, size: tuple[int, ...], step: tuple[int, ...], pitch: int, dynamic: bool
) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The arguments of the kernel's Copy template, the fields of its Source, and the number of blocks."""
    pack, (items, channels, *whole) = 16 // tensor.dtype.size, tensor.shape
    strides = tuple(stride * by for stride, by in zip(tensor.strides[2:], step, strict=True))
    run = 1
    if size == tuple(whole):  # the pixels are evenly spaced, so one axis describes them
        size, strides = (1, prod(size)), (0, tensor.strides[-1])
        run = 1 if tensor.channels_last or dynamic else gcd(size[1], pack, 8)
    lanes = min(gcd(pitch // pack, 8), 2 if run < 4 else 4)
    across, pixels = min(pitch // pack, 8), items * prod(size)
    blocks = ceil_div(pixels, THREADS // across * run) * ceil_div(pitch, across * pack)
    depth, height, width = in_3d(size, 1)
    extents = (Size(pixels), Divisor(prod(size)), depth, height, Divisor(width))
    return (
        (run, lanes, channels, pitch),
        (*extents, *map(Size, tensor.strides[:2]), *in_3d(strides, 0)),
        blocks,
    )
