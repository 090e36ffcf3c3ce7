"""Layout changes as a step of a plan, for kernels that read channels-last tensors in 16-byte vectors."""

from dataclasses import dataclass, field
from math import gcd, prod

from finfarm.core import Tensor
from finfarm.core.plan import WORKSPACE, Buffer, Launch
from finfarm.solvers.base import ceil_div, kernel_build, round_up
from finfarm.solvers.conv.shape import comma_separated, in_3d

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
        if (tensor.channels_last or prod(whole) == 1) and pitch == channels and size == tuple(whole):
            return Packed(Buffer(tensor.name), pitch)
        packed = Packed(self.reserve(items * prod(size) * pitch * tensor.dtype.size), pitch)
        self._copies.append((tensor, size, step, packed))
        return packed

    def steps(self) -> tuple[Launch, ...]:
        """The launches that make the copies, two in each."""
        return tuple(_launch(self._copies[first : first + 2]) for first in range(0, len(self._copies), 2))


def _launch(copies: list[Copy]) -> Launch:
    macros: dict[str, int | str] = {"ELEMENT": copies[0][0].dtype.ctype, "THREADS": THREADS}
    args, blocks = [Buffer(None)] * 4, 0
    for index, (tensor, size, step, packed) in enumerate(copies):
        macros[("FIRST", "SECOND")[index]], count = _copy(tensor, size, step, packed.pitch)
        args[2 * index : 2 * index + 2] = Buffer(tensor.name), packed.buffer
        blocks += count
    build = kernel_build("conv/layout.hip", macros)
    return Launch(build, "finfarm_conv_to_channels_last", (blocks, 1, 1), THREADS, tuple(args), early=True)


def _copy(tensor: Tensor, size: tuple[int, ...], step: tuple[int, ...], pitch: int) -> tuple[str, int]:
    """The arguments of the kernel's Copy template, and its BLOCKS."""
    pack, (items, channels, *whole) = 16 // tensor.dtype.size, tensor.shape
    strides = tuple(stride * by for stride, by in zip(tensor.strides[2:], step, strict=True))
    run = 1
    if size == tuple(whole):  # the pixels are evenly spaced, so one axis describes them
        size, strides = (1, prod(size)), (0, tensor.strides[-1])
        run = 1 if tensor.channels_last else gcd(size[1], pack, 8)
    lanes = min(gcd(pitch // pack, 8), 2 if run < 4 else 4)
    across, pixels = min(pitch // pack, 8), items * prod(size)
    blocks = ceil_div(pixels, THREADS // across * run) * ceil_div(pitch, across * pack)
    numbers = (run, lanes, pixels, channels, pitch, *in_3d(size, 1), *tensor.strides[:2], *in_3d(strides, 0))
    return comma_separated(*numbers), blocks
