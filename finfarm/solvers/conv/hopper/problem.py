"""Which problems the Hopper solvers take, and how they load each tensor."""

from math import gcd, prod

from finfarm.core import DType, Target, Tensor
from finfarm.operations.conv.problem import Conv
from finfarm.solvers.base import ceil_div
from finfarm.solvers.conv.hopper.tile import MEMORY_CLOCKS, PANEL
from finfarm.solvers.conv.layout import MAX_PIXELS
from finfarm.solvers.conv.shape import is_pointwise


def why_not_hopper(p: Conv, target: Target) -> str | None:
    if not target.has("wgmma"):
        return "the target has no wgmma"
    if p.dtype not in (DType.FP16, DType.BF16):
        return "it takes fp16 and bf16"
    if p.groups > 1:
        return "it takes one group"
    if min(p.c, p.k) < 8:
        return "with fewer than 8 channels, nearly all of a 64-channel panel is padding"
    if p.n * max(prod(p.image), prod(p.out)) >= MAX_PIXELS // 2 or max(t.size for t in p.tensors) >= 2**38:
        return "it counts pixels in 30 bits, and elements in 38"
    return None


def is_planar(p: Conv) -> bool:
    """Whether TMA can address the channels-first x and y in place."""
    return is_pointwise(p) and not (p.x_last or p.y_last) and prod(p.image) % 8 == 0


def gather_runs(p: Conv, tensor: Tensor) -> tuple[int, ...]:
    """The ways to load a tensor: elements per copy_async if the producers gather it in place, and 0 for TMA."""
    run = gcd(prod(tensor.shape[2:]), 8)
    return (0,) if tensor.channels_last or run < 4 or is_planar(p) else (run, 0)


def copy_clocks(p: Conv, tensor: Tensor, target: Target) -> float:
    """The time to copy a tensor to a layout that TMA can read."""
    copied = not (tensor.channels_last or is_planar(p))
    return copied * 2 * tensor.nbytes / PANEL * MEMORY_CLOCKS / target.num_cu


def pixel_panels(p: Conv, pixel_grid: tuple[int, ...]) -> int:
    return p.n * ceil_div(prod(pixel_grid), 64) if is_planar(p) else ceil_div(p.n * prod(pixel_grid), 64)
