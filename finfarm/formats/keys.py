"""MIOpen's database keys: the find-db key, the perf-db key, and that of a batch norm."""

import re
from dataclasses import replace

from finfarm.formats.fields import addressable, shown
from finfarm.problems import BatchNorm, Conv, Direction, DType, Phase, Problem, RefusedError, Tensor
from finfarm.problems.conv import output_size
from finfarm.problems.tensor import layout_name

PERF_COLUMNS = (
    *("spatial_dim", "in_channels", "in_h", "in_w", "in_d", "fil_h", "fil_w", "fil_d", "out_channels"),
    *("batchsize", "pad_h", "pad_w", "pad_d", "conv_stride_h", "conv_stride_w", "conv_stride_d"),
    *("dilation_h", "dilation_w", "dilation_d", "bias", "group_count", "layout", "data_type", "direction"),
)
"""The fields of a perf-db key, which are also the columns of an SQLite perf-db's `config` table."""

_N = "[0-9]{1,18}"
_BY = f"{_N}(?:x{_N}){{1,2}}"
_SIDE = f"{_N}(?:-{_N}){{2,3}}"
_LAYOUT = "[NCDHW]{4,5}(?:c[48]?)?"
_TYPE = "(?:(?:FP|BF|INT|TF)[0-9]{1,2}){1,3}"
_FIND = re.compile(
    f"(?P<first>{_SIDE})-(?P<filter>{_BY})-(?P<second>{_SIDE})-(?P<n>{_N})-(?P<pad>{_BY})-(?P<stride>{_BY})-"
    f"(?P<dilation>{_BY})-(?P<bias>[01])-(?P<layouts>{_LAYOUT}(?:-{_LAYOUT}-{_LAYOUT})?)-(?P<type>{_TYPE})-"
    f"(?P<direction>[FBW])(?:_g(?P<groups>{_N}))?(?P<casts>(?:_c[iwo]{_TYPE}){{0,3}})"
)
_PERF = re.compile(f"[23]x(?:{_N}x){{20}}{_LAYOUT}x{_TYPE}x[FBW]")
_BNORM = re.compile(f"[23]x(?:{_N}x){{5}}(?:[01]x){{3}}{_LAYOUT}x(?:Trn|Inf|Bwd)x{_TYPE}x[01]")


def is_key(text: str) -> bool:
    """Whether the text has a key's form. It may still name a problem that finfarm does not cover."""
    return bool(_FIND.fullmatch(text) or _PERF.fullmatch(text) or _BNORM.fullmatch(text))


def parse_key(key: str) -> Problem:
    if match := _FIND.fullmatch(key):
        return addressable(_from_find_key(match))
    if _PERF.fullmatch(key):
        return addressable(_from_perf_key(key))
    if _BNORM.fullmatch(key):
        return addressable(_from_batch_norm_key(key))
    raise RefusedError(f"{shown(key)} is not a find-db or perf-db key")


def _from_find_key(parts: re.Match[str]) -> Conv:
    if parts["bias"] != "0" or parts["casts"]:
        raise RefusedError(f"{'casting a tensor' if parts['casts'] else 'a fused bias'} is unsupported")
    first, taps, second, pad, stride, dilation = (
        tuple(map(int, parts[name].replace("x", "-").split("-")))
        for name in ("first", "filter", "second", "pad", "stride", "dilation")
    )
    if len(pad) < len(taps):
        raise RefusedError("this old 3D key leaves out the padding in depth")
    first_last, w_last, second_last = map(_channels_last, (parts["layouts"].split("-") * 3)[:3])
    direction = Direction(parts["direction"])
    sides = [(first, first_last), (second, second_last)]
    (x, x_last), (y, y_last) = sides if direction is Direction.FORWARD else sides[::-1]
    sizes = (int(parts["n"]), x[0], y[0], x[1:], taps, y[1:], pad, stride, dilation)
    return Conv(direction, _dtype(parts["type"]), *sizes, int(parts["groups"] or 1), x_last, w_last, y_last)


def _from_perf_key(key: str) -> Conv:
    *numbers, layout, dtype, letter = key.split("x")
    field = dict(zip(PERF_COLUMNS, map(int, numbers), strict=False))
    if field["bias"]:
        raise RefusedError("a fused bias is unsupported")
    first, taps, pad, stride, dilation = (
        tuple(field[f"{stem}_{axis}"] for axis in "dhw"[-field["spatial_dim"] :])
        for stem in ("in", "fil", "pad", "conv_stride", "dilation")
    )
    direction, c, k = Direction(letter), field["in_channels"], field["out_channels"]
    if min(stride) < 1:
        raise RefusedError("the stride must be at least 1, not 0")
    if direction is Direction.FORWARD:
        image, out = first, tuple(map(output_size, first, taps, pad, stride, dilation))
    elif max(stride) > 1:
        raise RefusedError("the perf-db key of a strided backward pass does not give the size of x")
    else:
        image = tuple(o + d * (f - 1) - 2 * p for o, f, p, d in zip(first, taps, pad, dilation, strict=True))
        c, k, out = k, c, first
    sizes = (field["batchsize"], c, k, image, taps, out, pad, stride, dilation)
    last = _channels_last(layout)
    return Conv(direction, _dtype(dtype), *sizes, field["group_count"], last, last, last)


def _from_batch_norm_key(key: str) -> BatchNorm:
    *numbers, layout, name, dtype, mode = key.split("x")
    dims, n, c, height, width, depth, save, running, use_saved = map(int, numbers)
    norm = BatchNorm(Phase(name), _dtype(dtype), n, c, (depth, height, width)[-dims:], mode == "1")
    return replace(
        norm,
        channels_last=_channels_last(layout),
        saved={Phase.TRAINING: save, Phase.INFERENCE: 0, Phase.BACKWARD: use_saved}[norm.phase] == 1,
        running=norm.phase is Phase.TRAINING and running == 1,
    )


def _channels_last(layout: str) -> bool:
    if layout not in ("NCHW", "NHWC", "NCDHW", "NDHWC"):
        raise RefusedError(f"the layout {layout} is unsupported")
    return layout.endswith("C")


def _dtype(name: str) -> DType:
    if name not in (*DType, "INT8INT8INT32"):
        raise RefusedError(f"the data type {name} is unsupported")
    return DType.INT8 if name == "INT8INT8INT32" else DType(name)


def perf_key(problem: Problem) -> str:
    """The key of MIOpen's text perf-db. Several strided or mixed-layout problems can share one."""
    if isinstance(problem, BatchNorm):
        return problem.key

    def hwd(sizes: tuple[int, ...], depth: int) -> tuple[int, ...]:
        return (*sizes[-2:], sizes[0] if len(sizes) == 3 else depth)

    first, second = _sides(problem)
    parts = [
        *(problem.dims, first.shape[1], *hwd(first.shape[2:], 1), *hwd(problem.filter, 1), second.shape[1]),
        *(problem.n, *hwd(problem.pad, 0), *hwd(problem.stride, 0), *hwd(problem.dilation, 0)),
        *(0, problem.groups, layout_name(problem.dims, first.channels_last)),
        *("INT8INT8INT32" if problem.dtype is DType.INT8 else problem.dtype, problem.direction),
    ]
    return "x".join(map(str, parts))


def spellings(problem: Problem) -> list[str]:
    """The keys that a database may hold a problem under, the most exact first."""
    keys = (problem.key, problem.key.replace("-NCDHW-", "-NCHW-"), perf_key(problem))  # old 3D keys say NCHW
    return list(dict.fromkeys(each for key in keys for each in (key, key.replace("INT8INT8INT32", "INT8"))))


def fin_key(problem: Problem) -> str:
    """The key as Fin writes it, which names an int8 convolution by its input type alone."""
    return problem.key.replace("INT8INT8INT32", "INT8")


def network_config(problem: Problem) -> str:
    """Fin's `network_config`: the parts of the find-db key in another order."""
    if not (parts := _FIND.fullmatch(fin_key(problem))):
        return problem.key
    order = ("first", "filter", "second", "n", "layouts", "type", "pad", "stride", "dilation")
    return "x".join([*parts.group(*order), parts["groups"] or "1", parts["direction"]]).replace("-", "x")


def _sides(conv: Conv) -> tuple[Tensor, Tensor]:
    return (conv.x, conv.y) if conv.direction is Direction.FORWARD else (conv.y, conv.x)
