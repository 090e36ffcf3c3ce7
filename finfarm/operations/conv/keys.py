"""MIOpen's keys for a convolution: the find-db key and the perf-db key."""

import re

from finfarm.core import DType, RefusedError, Tensor
from finfarm.core.errors import check_positive
from finfarm.core.tensor import layout_name
from finfarm.operations.conv.fields import addressable
from finfarm.operations.conv.problem import Conv, Direction, output_size
from finfarm.operations.epilogue import KEY_SUFFIX, Epilogue
from finfarm.operations.fields import LAYOUT, NUMBER, PERF_COLUMNS, TYPE, key_dtype, key_layout

_BY = f"{NUMBER}(?:x{NUMBER}){{1,2}}"
_SIDE = f"{NUMBER}(?:-{NUMBER}){{2,3}}"
_FIND = re.compile(
    f"(?P<first>{_SIDE})-(?P<filter>{_BY})-(?P<second>{_SIDE})-(?P<n>{NUMBER})-(?P<pad>{_BY})-(?P<stride>{_BY})-"
    f"(?P<dilation>{_BY})-(?P<bias>[01])-(?P<layouts>{LAYOUT}(?:-{LAYOUT}-{LAYOUT})?)-(?P<type>{TYPE})-"
    f"(?P<direction>[FBW])(?:_g(?P<groups>{NUMBER}))?(?P<casts>(?:_c[iwo]{TYPE}){{0,3}})"
    f"(?P<tf32>_cxTF32)?(?P<epilogue>{KEY_SUFFIX})"
)
_PERF = re.compile(f"[23]x(?:{NUMBER}x){{20}}{LAYOUT}x{TYPE}x[FBW](?:xTF32)?{KEY_SUFFIX}")
PATTERN = re.compile(f"{_FIND.pattern}|{_PERF.pattern}")


def parse_key(key: str) -> Conv:
    parts = _FIND.fullmatch(key)
    return addressable(_from_find_key(parts) if parts else _from_perf_key(key))


def _from_find_key(parts: re.Match[str]) -> Conv:
    if parts["bias"] != "0" or parts["casts"]:
        raise RefusedError(f"{'casting a tensor' if parts['casts'] else 'a fused bias'} is unsupported")
    first, taps, second, pad, stride, dilation = (
        tuple(map(int, parts[name].replace("x", "-").split("-")))
        for name in ("first", "filter", "second", "pad", "stride", "dilation")
    )
    if len(pad) < len(taps):
        raise RefusedError("this old 3D key leaves out the padding in depth")
    first_last, w_last, second_last = map(key_layout, (parts["layouts"].split("-") * 3)[:3])
    direction = Direction(parts["direction"])
    sides = [(first, first_last), (second, second_last)]
    (x, x_last), (y, y_last) = sides if direction is Direction.FORWARD else sides[::-1]
    sizes = (int(parts["n"]), x[0], y[0], x[1:], taps, y[1:], pad, stride, dilation)
    rest = (x_last, w_last, y_last, Epilogue.parse_key_suffix(parts["epilogue"]), bool(parts["tf32"]))
    return Conv(direction, key_dtype(parts["type"]), *sizes, int(parts["groups"] or 1), *rest)


def _from_perf_key(key: str) -> Conv:
    plain, _, steps = key.partition("_")
    *numbers, layout, dtype, letter = plain.removesuffix("xTF32").split("x")
    field = dict(zip(PERF_COLUMNS, map(int, numbers), strict=False))
    if field["bias"]:
        raise RefusedError("a fused bias is unsupported")
    first, taps, pad, stride, dilation = (
        tuple(field[f"{stem}_{axis}"] for axis in "dhw"[-field["spatial_dim"] :])
        for stem in ("in", "fil", "pad", "conv_stride", "dilation")
    )
    direction, c, k = Direction(letter), field["in_channels"], field["out_channels"]
    check_positive({"stride": stride})
    if direction is Direction.FORWARD:
        image, out = first, tuple(map(output_size, first, taps, pad, stride, dilation))
    elif max(stride) > 1:
        raise RefusedError("the perf-db key of a strided backward pass does not give the size of x")
    else:
        image = tuple(o + d * (f - 1) - 2 * p for o, f, p, d in zip(first, taps, pad, dilation, strict=True))
        c, k, out = k, c, first
    sizes = (field["batchsize"], c, k, image, taps, out, pad, stride, dilation)
    last = key_layout(layout)
    rest = (last, last, last, Epilogue.parse_key_suffix(steps), plain.endswith("xTF32"))
    return Conv(direction, key_dtype(dtype), *sizes, field["group_count"], *rest)


def perf_key(problem: Conv) -> str:
    """The key of MIOpen's text perf-db. Several strided or mixed-layout problems can share one."""

    def hwd(sizes: tuple[int, ...], depth: int) -> tuple[int, ...]:
        return (*sizes[-2:], sizes[0] if len(sizes) == 3 else depth)

    first, second = _sides(problem)
    parts = [
        *(problem.dims, first.shape[1], *hwd(first.shape[2:], 1), *hwd(problem.filter, 1), second.shape[1]),
        *(problem.n, *hwd(problem.pad, 0), *hwd(problem.stride, 0), *hwd(problem.dilation, 0)),
        *(0, problem.groups, layout_name(problem.dims, first.channels_last)),
        *("INT8INT8INT32" if problem.dtype is DType.INT8 else problem.dtype, problem.direction),
    ]
    return "x".join(map(str, parts)) + "xTF32" * problem.tf32 + problem.epilogue.key_suffix


def spellings(problem: Conv) -> list[str]:
    """The keys that a database may hold a problem under, the most exact first."""
    keys = (problem.key, problem.key.replace("-NCDHW-", "-NCHW-"), perf_key(problem))  # old 3D keys say NCHW
    return list(dict.fromkeys(each for key in keys for each in (key, key.replace("INT8INT8INT32", "INT8"))))


def fin_key(problem: Conv) -> str:
    """The key as Fin writes it, which names an int8 convolution by its input type alone."""
    return problem.key.replace("INT8INT8INT32", "INT8")


def network_config(problem: Conv) -> str:
    """Fin's `network_config`: the parts of the find-db key in another order."""
    parts = _FIND.fullmatch(fin_key(problem))
    assert parts
    order = ("first", "filter", "second", "n", "layouts", "type", "pad", "stride", "dilation")
    return "x".join([*parts.group(*order), parts["groups"] or "1", parts["direction"]]).replace("-", "x")


def _sides(conv: Conv) -> tuple[Tensor, Tensor]:
    return (conv.x, conv.y) if conv.direction is Direction.FORWARD else (conv.y, conv.x)
