"""From named fields to a convolution: the rules that driver commands, test commands and Fin jobs share."""

from finfarm.core import DType, RefusedError
from finfarm.core.errors import check_positive
from finfarm.core.request import Request
from finfarm.operations.conv.problem import Conv, Direction, output_size
from finfarm.operations.epilogue import Epilogue
from finfarm.operations.fields import Fields, check_sizes

COMMANDS = {"conv": DType.FP32, "convfp16": DType.FP16, "convbfp16": DType.BF16, "convint8": DType.INT8}
COMMANDS |= {"convfp32": DType.FP32}
DIRECTION_BITS = {Direction.FORWARD: 1, Direction.BACKWARD_DATA: 2, Direction.BACKWARD_WEIGHTS: 4}
MAX_OVERHANG = 2**29  # kernels choose the width of their coordinates by the sizes of the tensors
_TRANSPOSED = {
    Direction.FORWARD: (Direction.BACKWARD_DATA, {"x": "dy", "w": "w", "y": "dx"}),
    Direction.BACKWARD_DATA: (Direction.FORWARD, {"dy": "x", "w": "w", "dx": "y"}),
    Direction.BACKWARD_WEIGHTS: (Direction.BACKWARD_WEIGHTS, {"x": "dy", "dy": "x", "dw": "dw"}),
}


def addressable(problem: Conv) -> Conv:
    check_sizes(problem)
    axes = (problem.image, problem.filter, problem.out, problem.pad, problem.stride, problem.dilation)
    for size, taps, out, pad, stride, dilation in zip(*axes, strict=True):
        if max(pad, out * stride + taps * dilation - size) >= MAX_OVERHANG:
            raise RefusedError(
                f"the padding, stride and dilation reach {MAX_OVERHANG} or more elements past the image"
            )
    return problem


def conv(fields: Fields, dtype: DType, direction: Direction, *, same_rounds_up: bool) -> Request:
    """With `same_rounds_up`, pad_mode same gives ceil(size / stride) outputs, as in Fin and the tests."""
    dims = fields.number("spatial_dim")
    if dims not in (2, 3):
        raise RefusedError(f"{fields.prefix}spatial_dim must be 2 or 3, not {dims}")
    n, c, k, groups = map(fields.number, ("batchsize", "in_channels", "out_channels", "group_count"))
    image, taps, pad, stride, dilation = (
        fields.axes(stem, dims) for stem in ("in", "fil", "pad", "conv_stride", "dilation")
    )
    check_positive({"stride": stride, "input size": image})
    x_last, w_last, y_last = (fields.channels_last(f"{side}_layout", dims) for side in ("in", "fil", "out"))
    mode = fields.choice("mode", ("conv", "trans", "convolution", "transpose"))
    transposed = mode.startswith("trans")

    notes = []
    pad_mode = fields.choice("pad_mode", ("default", "same", "valid"), "default")
    if pad_mode != "default" and (transposed or (max(dilation) > 1 and max(taps) > 1)):
        notes.append(f"pad_mode {pad_mode} has no effect on a transposed or dilated convolution")
    elif pad_mode != "default":
        given = pad
        pad = tuple(map(_same_pad, image, taps, stride)) if pad_mode == "same" else (0,) * dims
        if any(given) and given != pad:
            notes.append(f"pad_mode {pad_mode} replaces the padding {given} with {pad}")

    if transposed:
        extra = fields.axes("trans_output_pad", dims)
        if not all(0 <= more < step for more, step in zip(extra, stride, strict=True)):
            raise RefusedError(f"the output padding {extra} must be from 0 to less than the stride {stride}")
        out = tuple(map(_transposed_size, image, taps, pad, stride, dilation, extra))
    elif pad_mode == "same" and same_rounds_up and max(dilation) == 1:
        out = tuple(-(-size // step) for size, step in zip(image, stride, strict=True))
    else:
        out = tuple(map(output_size, image, taps, pad, stride, dilation))
    out = tuple(fields.number(f"out_{axis}", size) for axis, size in zip("dhw"[-dims:], out, strict=True))
    if min(out) < 1:
        raise RefusedError(f"the output is empty ({' × '.join(str(max(size, 0)) for size in out)})")

    epilogue, tf32 = Epilogue.parse(str(fields.get("epilogue", ""))), fields.switch("tf32")
    names: dict[str, str] = {}
    if transposed:
        if dtype is DType.INT8:
            raise RefusedError("transposed int8 convolution is unsupported")
        if epilogue:
            raise RefusedError("an epilogue after a transposed convolution is unsupported")
        direction, names = _TRANSPOSED[direction]
        c, k, image, out, x_last, y_last = k, c, out, image, y_last, x_last
    sizes = (n, c, k, image, taps, out, pad, stride, dilation, groups)
    problem = Conv(direction, dtype, *sizes, x_last, w_last, y_last, epilogue, tf32)
    return Request(addressable(problem), notes=tuple(notes), names=names)


def _same_pad(size: int, taps: int, stride: int) -> int:
    return max(taps - (size % stride or stride), 0) // 2


def _transposed_size(size: int, taps: int, pad: int, stride: int, dilation: int, extra: int) -> int:
    return stride * (size - 1) + dilation * (taps - 1) + 1 - 2 * pad + extra
