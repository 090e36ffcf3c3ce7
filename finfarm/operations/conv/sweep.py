"""Random problems for sweeps."""

from collections.abc import Sequence
from random import Random

from finfarm.core import DType
from finfarm.core.tensor import FLOATS
from finfarm.operations.conv.problem import Conv, Direction, output_size
from finfarm.operations.epilogue import NO_EPILOGUE, Activation, Epilogue


def random_conv(random: Random, scale: int = 1) -> Conv:
    """Half of them have the square, centred filters of real networks; the rest differ along every axis."""
    pick = random.choice
    dims, usual, direction = pick([2, 2, 2, 3]), pick([False, True]), pick(list(Direction))

    def per_axis(values: Sequence[int]) -> tuple[int, ...]:
        return (pick(values),) * dims if usual else tuple(pick(values) for _ in range(dims))

    taps = per_axis([1, 1, 3, 3, 3, 5, 7] if usual else [1, 2, 3, 4, 5])
    stride, dilation = per_axis([1, 1, 1, 2, 2, 3]), per_axis([1, 1, 1, 1, 2])
    pad = (
        tuple(f // 2 * d for f, d in zip(taps, dilation, strict=True)) if usual else per_axis([0, 0, 1, 2, 3])
    )
    image = tuple(size * random.randint(1, scale) for size in per_axis([1, 4, 5, 7, 8, 12, 14, 17]))
    sizes = zip(image, taps, pad, stride, dilation, strict=True)
    out = tuple(max(1, output_size(*axis) + (0 if usual else pick([0, 0, 0, 1, -1]))) for axis in sizes)
    groups = pick([1, 1, 1, 1, 2, 3, 8, 20, 32])
    widths = [1, 3, 4, 8, 16, 21, 32, 64, 72, 128, 136] if groups < 4 else [1, 1, 1, 2, 4, 8, 16]
    c = pick(widths)
    k = c if groups > 3 and random.random() < 0.8 else pick(widths)
    lasts = [pick([False, True])] * 3 if random.random() < 0.9 else [pick([False, True]) for _ in range(3)]
    dtype = pick([*FLOATS, *[DType.INT8] * (direction is Direction.FORWARD)])
    n = pick([1, 2, 3, 5]) * random.randint(1, scale)
    shape = (n, c * groups, k * groups, image, taps, out, pad, stride, dilation, groups)
    fused = direction is Direction.FORWARD and dtype in FLOATS and random.random() < 0.6
    epilogue = (
        Epilogue(pick([False, True]), pick([False, True]), pick([None, *Activation]), random.random() < 0.4)
        if fused
        else NO_EPILOGUE
    )
    tf32 = dtype is DType.FP32 and pick([False, True])
    return Conv(direction, dtype, *shape, lasts[0], lasts[1], lasts[2], epilogue, tf32)
