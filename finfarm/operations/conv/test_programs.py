"""The commands of MIOpen's test programs, test_conv2d and test_conv3d."""

from collections.abc import Sequence

from finfarm.core import DType, RefusedError
from finfarm.core.errors import shown
from finfarm.core.request import Request
from finfarm.operations.conv.fields import conv
from finfarm.operations.conv.problem import Direction
from finfarm.operations.fields import Fields

PROGRAMS = {"test_conv2d": 2, "test_conv3d": 3}  # with their spatial dimensions

_TYPES = {"--float": DType.FP32, "--half": DType.FP16, "--bfloat16": DType.BF16, "--int8": DType.INT8}
_DISABLES = {
    "--disable-forward": Direction.FORWARD,
    "--disable-backward-data": Direction.BACKWARD_DATA,
    "--disable-backward-weights": Direction.BACKWARD_WEIGHTS,
}
_IGNORED = {"--verbose", "-v", "--time", "--limit", "--disable-validation", "--disable-verification-cache"}
_IGNORED |= {"--verification-cache", "--generate-float", "--search", "--rethrow", "--output_type"}

# The fields that each flag's values set, in order. A name that ends in * stands for one field an axis.
_FIELDS = {
    "--cmode": "mode",
    "--pmode": "pad_mode",
    "--group-count": "group_count",
    "--input": "batchsize in_channels in_*",
    "--weights": "filters filter_channels fil_*",
    "--batch_size": "batchsize",
    "--input_channels": "in_channels",
    "--output_channels": "out_channels",
    "--spatial_dim_elements": "in_*",
    "--filter_dims": "fil_*",
    "--pads_strides_dilations": "pad_* conv_stride_* dilation_*",
    "--trans_output_pads": "trans_output_pad_*",
    "--in_layout": "in_layout",
    "--fil_layout": "fil_layout",
    "--out_layout": "out_layout",
    "--tensor_vect": "tensor_vect",
    "--vector_length": "vector_length",
}


def parse(words: Sequence[str], dims: int) -> list[Request]:
    """The problems of a test's flags, one for each direction that is not disabled."""
    flags = _grouped(words)
    if "--double" in flags:
        raise RefusedError("fp64 is unsupported (--double)")
    values: dict[str, object] = {"spatial_dim": dims, "mode": "conv", "group_count": 1}
    values |= dict.fromkeys(_names("trans_output_pad_*", dims), 0)
    for flag, given in flags.items():
        if flag in _FIELDS:
            names = _names(_FIELDS[flag], dims)
            if len(given) != len(names):
                raise RefusedError(f"{flag} takes {len(names)} value(s) in {dims}D, not {len(given)}")
            values |= zip(names, given, strict=True)
        elif flag not in {*_TYPES, *_DISABLES, *_IGNORED}:
            raise RefusedError(f"unknown flag {shown(flag)}")
    if "--pads_strides_dilations" not in flags:
        raise RefusedError("--pads_strides_dilations is missing; without it the test sweeps many problems")

    fields = Fields(values, "")
    fields.unsupported("tensor_vect", "a vectorised layout")
    fields.unsupported("vector_length", "a vectorised layout", plain=1)
    if "--weights" in flags:
        values["out_channels"] = _out_channels(fields)
    dtype = next((_TYPES[flag] for flag in flags if flag in _TYPES), DType.FP32)
    directions = [direction for flag, direction in _DISABLES.items() if flag not in flags]
    if dtype is DType.INT8:
        directions = directions[:1]
    if not directions:
        raise RefusedError("all three directions are disabled")
    return [conv(fields, dtype, direction, same_rounds_up=True) for direction in directions]


def arity(flag: str, dims: int) -> int:
    """How many values a flag takes."""
    return len(_names(_FIELDS.get(flag.lower(), ""), dims))


def _grouped(words: Sequence[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("-") and not word[1:].isdigit():
            values = flags[word.lower()] = []
        else:
            values.append(word)
    return flags


def _names(pattern: str, dims: int) -> list[str]:
    axes = "dhw"[-dims:]
    return [name.replace("*", axis) for name in pattern.split() for axis in (axes if "*" in name else " ")]


def _out_channels(fields: Fields) -> int:
    """--weights is K, C/g for a plain convolution, and C, K/g for a transposed one."""
    sides = fields.number("filters"), fields.number("filter_channels") * fields.number("group_count")
    k, c = sides[::-1] if str(fields.get("mode")).lower().startswith("trans") else sides
    if c != fields.number("in_channels"):
        raise RefusedError(f"--weights is for {c} input channels, not {fields.number('in_channels')}")
    return k
