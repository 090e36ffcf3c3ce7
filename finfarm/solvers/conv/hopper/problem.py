"""Which problems the Hopper solvers take, and how they load each tensor."""

from dataclasses import dataclass, fields
from math import gcd, prod

from finfarm.core import DType, Target, Tensor
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.solvers.base import ceil_div, round_up
from finfarm.solvers.conv.equivalent import as_equivalent_conv
from finfarm.solvers.conv.hopper.tile import (
    FETCH_CLOCKS,
    LAUNCH_CLOCKS,
    MEMORY_CLOCKS,
    PANEL,
    PARTIAL_FETCH_CLOCKS,
)
from finfarm.solvers.conv.layout import MAX_PIXELS
from finfarm.solvers.conv.shape import is_pointwise


@dataclass(frozen=True)
class HopperConv(Conv):
    """The convolution that the kernels compute. If `dynamic`, no build may depend on the batch or the image."""

    dynamic: bool = False

    @staticmethod
    def of(problem: Conv, dynamic: bool) -> "HopperConv":
        p = problem if dynamic else as_equivalent_conv(problem)
        return HopperConv(**{field.name: getattr(p, field.name) for field in fields(Conv)}, dynamic=dynamic)


def why_not_hopper(p: HopperConv, target: Target) -> str | None:
    if not target.has("wgmma"):
        return "the target has no wgmma"
    if p.dtype not in (DType.FP16, DType.BF16) and not p.tf32:
        return "it takes fp16, bf16 and TF32"
    if p.groups > 1:
        return "it takes one group"
    if min(p.c, p.k) < 8:
        return "with fewer than 8 channels, nearly all of a 64-channel panel is padding"
    bits = 31 if p.dynamic else 38
    if p.n * max(prod(p.image), prod(p.out)) >= MAX_PIXELS // 2 or max(t.size for t in p.tensors) >= 2**bits:
        return f"it counts pixels in 30 bits, and elements in {bits}"
    return None


def line(p: HopperConv) -> int:
    """The elements in a panel's 128-byte line, which is the terms in a chunk."""
    return 128 // p.dtype.size


def panel_pixels(p: HopperConv) -> int:
    return line(p) if p.direction is Direction.BACKWARD_WEIGHTS else 64


def is_planar(p: HopperConv) -> bool:
    """Whether TMA can address the channels-first x and y in place."""
    return (
        not (p.dynamic or p.x_last or p.y_last) and is_pointwise(p) and prod(p.image) * p.dtype.size % 16 == 0
    )


def pads_images(p: HopperConv) -> bool:
    """The kernel's PLANAR. TF32 backward weights always reads dy channels-first."""
    return is_planar(p) or (p.tf32 and p.direction is Direction.BACKWARD_WEIGHTS)


def gather_runs(p: HopperConv, tensor: Tensor) -> tuple[int, ...]:
    """The ways to load a tensor: elements per copy_async if the producers gather it in place, and 0 for TMA."""
    if p.dynamic or tensor.channels_last or is_planar(p) or p.tf32:
        return (0,)
    run = gcd(prod(tensor.shape[2:]), 8)
    return (0,) if run < 4 else (run, 0)


def can_pad(p: HopperConv, tensor: Tensor) -> bool:
    """Whether a copy with the channels padded to whole lines might be worth its size."""
    channels = tensor.shape[1]
    return channels % line(p) > 0 and 2 * channels >= line(p) and not is_planar(p)


def fetch_clocks(p: HopperConv, channels: int, padded: int) -> float:
    """For an average panel whose lines run along the channels."""
    whole = padded or channels % line(p) == 0
    return FETCH_CLOCKS + (not whole) * (PARTIAL_FETCH_CLOCKS - FETCH_CLOCKS) / ceil_div(channels, line(p))


def copy_clocks(p: HopperConv, tensor: Tensor, target: Target, padded: int) -> float:
    """The time to copy a tensor to a layout that TMA can read, or with `padded` to whole lines."""
    channels, needed = tensor.shape[1], not (tensor.channels_last or is_planar(p))
    moved = tensor.nbytes * (1 + (round_up(channels, line(p)) / channels if padded else 1))
    launch = LAUNCH_CLOCKS if padded and not needed else 0
    return bool(needed or padded) * moved / PANEL * MEMORY_CLOCKS / target.num_cu + launch


def pixel_panels(p: HopperConv, pixel_grid: tuple[int, ...]) -> int:
    plane = round_up(prod(pixel_grid), line(p)) if pads_images(p) else prod(pixel_grid)
    return ceil_div(p.n * plane, panel_pixels(p))
