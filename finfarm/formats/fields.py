"""From named fields to problems: the rules that driver commands, test commands and Fin jobs share."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from finfarm.formats.records import Request
from finfarm.problems import BatchNorm, Conv, Direction, DType, Phase, Problem, RefusedError
from finfarm.problems.conv import output_size

CONV_COMMANDS = {"conv": DType.FP32, "convfp16": DType.FP16, "convbfp16": DType.BF16, "convint8": DType.INT8}
BNORM_COMMANDS = {"bnorm": DType.FP32, "bnormfp16": DType.FP16, "bnormbfp16": DType.BF16}
UNSUPPORTED_COMMANDS = {
    "convfp8": "fp8",
    "convbfp8": "bf8",
    "convfp64": "fp64",
    "bnormfp16fp32": "batch norm with a 16-bit scale and bias",
    "bnormbfp16fp32": "batch norm with a 16-bit scale and bias",
    "cbainfer": "fused convolution, bias and activation",
    "cbainferfp16": "fused convolution, bias and activation",
}
DIRECTION_BITS = {Direction.FORWARD: 1, Direction.BACKWARD_DATA: 2, Direction.BACKWARD_WEIGHTS: 4}
MAX_OVERHANG = 2**29  # kernels choose the width of their coordinates by the sizes of the tensors

_TRANSPOSED = {
    Direction.FORWARD: (Direction.BACKWARD_DATA, {"x": "dy", "w": "w", "y": "dx"}),
    Direction.BACKWARD_DATA: (Direction.FORWARD, {"dy": "x", "w": "w", "dx": "y"}),
    Direction.BACKWARD_WEIGHTS: (Direction.BACKWARD_WEIGHTS, {"x": "dy", "dy": "x", "dw": "dw"}),
}
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(\.0*)?")


def shown(value: object) -> str:
    """Someone's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:60]}…"


def whole(value: object, name: str) -> int:
    match = _WHOLE.fullmatch(str(value).strip())
    if not match:
        raise RefusedError(f"{name} must be a whole number of at most 18 digits, not {shown(value)}")
    return int(match[1])


@dataclass(frozen=True)
class Fields:
    """Values by their long driver names. A message names a field with `prefix` in front."""

    values: Mapping[str, object]
    prefix: str

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, default: object = None) -> object:
        if (value := self.values.get(name)) is not None:
            return value
        if default is None:
            raise RefusedError(f"{self.prefix}{name} is missing")
        return default

    def number(self, name: str, default: int | None = None) -> int:
        return whole(self.get(name, default), self.prefix + name)

    def axes(self, stem: str, dims: int) -> tuple[int, ...]:
        return tuple(self.number(f"{stem}_{axis}") for axis in "dhw"[-dims:])

    def choice(self, name: str, choices: Iterable[str], default: str | None = None) -> str:
        value = self.get(name, default)
        given = str(value).strip().lower().removesuffix(".0")
        for choice in choices:
            if choice.lower() == given:
                return choice
        raise RefusedError(f"{self.prefix}{name} must be one of {', '.join(choices)}, not {shown(value)}")

    def switch(self, name: str) -> bool:
        return self.choice(name, ("0", "1", "false", "true"), "0") in ("1", "true")

    def channels_last(self, name: str, dims: int) -> bool:
        layout = str(self.get(name, "")).strip().upper() or "NCHW"
        if re.match(r"CHWN|NCHWC|NCHW_VECT", layout):
            raise RefusedError(f"the layout {shown(self.get(name))} is unsupported")
        names = ("NCHW", "NHWC", "NCDHW", "NDHWC")[: 2 * dims - 2]
        return (layout if layout in names else self.choice(name, names)).endswith("C")

    def unsupported(self, name: str, what: str, plain: int = 0) -> None:
        """Refuse a variant that no solver covers, unless the field has its `plain` value."""
        if str(self.get(name, plain)).lower() not in (str(plain), f"{plain}.0", "", "false"):
            raise RefusedError(f"{what} is unsupported ({self.prefix}{name} is {shown(self.get(name))})")


def element_type(command: str) -> DType:
    if command in UNSUPPORTED_COMMANDS:
        raise RefusedError(f"{UNSUPPORTED_COMMANDS[command]} is unsupported ({command})")
    known = CONV_COMMANDS | BNORM_COMMANDS
    if command not in known:
        raise RefusedError(f"unknown command {shown(command)}; the commands are {', '.join(known)}")
    return known[command]


def addressable(problem: Problem) -> Problem:
    for tensor in problem.tensors:
        if tensor.nbytes >= 2**63:
            raise RefusedError(f"{tensor.name} is too large: its size in bytes does not fit in 64 bits")
    if isinstance(problem, Conv):
        axes = (problem.image, problem.filter, problem.out, problem.pad, problem.stride, problem.dilation)
        for size, taps, out, pad, stride, dilation in zip(*axes, strict=True):
            if max(pad, out * stride + taps * dilation - size) >= MAX_OVERHANG:
                raise RefusedError(
                    f"the padding, stride and dilation reach {MAX_OVERHANG} or more elements past the image"
                )
    return problem


def conv(fields: Fields, dtype: DType, direction: Direction, *, same_rounds_up: bool) -> Request:
    """With `same_rounds_up`, pad_mode same gives ceil(size / stride) outputs, as in Fin and the tests."""
    fields.unsupported("bias", "a fused bias")
    dims = fields.number("spatial_dim")
    if dims not in (2, 3):
        raise RefusedError(f"{fields.prefix}spatial_dim must be 2 or 3, not {dims}")
    n, c, k, groups = map(fields.number, ("batchsize", "in_channels", "out_channels", "group_count"))
    image, taps, pad, stride, dilation = (
        fields.axes(stem, dims) for stem in ("in", "fil", "pad", "conv_stride", "dilation")
    )
    if min(stride) < 1:
        raise RefusedError(f"the stride must be at least 1, not {min(stride)}")
    if min(image) < 1:
        raise RefusedError(f"the input size must be at least 1, not {min(image)}")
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

    names: dict[str, str] = {}
    if transposed:
        if dtype is DType.INT8:
            raise RefusedError("transposed int8 convolution is unsupported")
        direction, names = _TRANSPOSED[direction]
        c, k, image, out, x_last, y_last = k, c, out, image, y_last, x_last
    problem = Conv(
        direction, dtype, n, c, k, image, taps, out, pad, stride, dilation, groups, x_last, w_last, y_last
    )
    return Request(addressable(problem), notes=tuple(notes), names=names)


def _same_pad(size: int, taps: int, stride: int) -> int:
    return max(taps - (size % stride or stride), 0) // 2


def _transposed_size(size: int, taps: int, pad: int, stride: int, dilation: int, extra: int) -> int:
    return stride * (size - 1) + dilation * (taps - 1) + 1 - 2 * pad + extra


def batch_norm(fields: Fields, dtype: DType, phase: Phase, dims: int) -> Request:
    save, run = fields.switch("save"), fields.switch("run")
    notes = []
    if phase is Phase.BACKWARD and run and not save:
        notes.append(
            "backward never uses running statistics: -r 1 is read as -s 1 (saved statistics), "
            "which is what MIOpen's logger printed it for"
        )
    if phase is Phase.INFERENCE and save:
        notes.append(
            "inference has no saved statistics: -s 1 is read as running statistics, "
            "which is what MIOpen's logger printed it for"
        )
    problem = BatchNorm(
        phase,
        dtype,
        fields.number("batchsize"),
        fields.number("in_channels"),
        fields.axes("in", dims),
        spatial=fields.number("mode") != 0,
        channels_last=fields.channels_last("in_layout", dims),
        saved={Phase.TRAINING: save, Phase.INFERENCE: False, Phase.BACKWARD: save or run}[phase],
        running=run and phase is Phase.TRAINING,
    )
    return Request(addressable(problem), notes=tuple(notes))


def phase_of(fields: Fields) -> Phase:
    """The pass that `forw` and `back` select. Neither means training, and both mean forward only."""
    forward = fields.choice("forw", ("0", "1", "2"), "0")
    if forward == "0" and fields.switch("back"):
        return Phase.BACKWARD
    return Phase.INFERENCE if forward == "2" else Phase.TRAINING
