"""The part of the dialect that a kernel gets only if it uses it: maths, reductions, and CUDA's and HIP's names.

Each header lists what it defines in comments that start with "functions:", "types:", "constants:" or "macros:". A
kernel that uses none of that compiles as fast as without the header, and does not go stale when the header changes.

A kernel may define any of these names itself. The functions are templates that rank below its own overloads, and
whatever else would clash is renamed.
"""

import re
from functools import cache
from importlib.resources import files

from finfarm.core.target import Platform

_COMMON = ("constants.h", "integers.h", "reductions.h", "fp16.h", "std.h")
_ON_NVIDIA = ("hip.h", *_COMMON)  # NVRTC has the rest built in
_ELSEWHERE = ("qualifiers.h", "math.h", "vectors.h", "intrinsics.h", "warp.h", *_COMMON)
_SHORT_FLOATS = frozenset(("half", "bfloat16"))
_C_HEADERS = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib")

REPLACED_HEADERS = frozenset(
    (
        *(f"{name}.h" for name in _C_HEADERS),
        *(f"c{name}" for name in _C_HEADERS),
        *(f"cuda{name}.h" for name in ("", "_runtime", "_runtime_api", "_fp16", "_bf16")),
        *(f"hip/hip_{name}.h" for name in ("runtime", "runtime_api", "fp16", "bf16", "bfloat16")),
        *("device_launch_parameters.h", "vector_types.h"),
    )
)
"""Headers whose #include is dropped, since the library stands in for them."""

_VARIABLE_OR_TYPE = r"""
    \b{name} \s* (?: =(?!=) | \[ | __attribute__ )
  | \b(?:struct|class|union|namespace) \s+ (?: \w+ \s* \( [^;{{}}]* \) \s* )? {name} \s* \{{
  | \btypedef \b (?: [^;{{]* | [^;{{]* \{{ [^}}]* \}} \s* ) \b{name} \s* ;
  | \benum \b [^;}}]* [{{,] \s* {name} \s* [,}}]
"""
_CALL = r"\b{name} \s* \("
# `max(threadIdx.x - 1, 0)` must go on calling a kernel's own max(int, int), though the library's fits better.
_FUNCTION_OF_INTEGER = _CALL + r"\s* (?:const\s+)? (?:int|unsigned|long|u32|i64|u64) [\s&]+ \w"


def names_in(text: str) -> frozenset[str]:
    """The words of a text that `needs` looks for. Few macro values have any, so builds share one answer."""
    return _all_names().intersection(re.findall(r"[A-Za-z_]\w*", text))


def needs(code: str, in_macros: frozenset[str], platform: Platform) -> tuple[list[str], list[str]]:
    """The headers that `code`, which has no comments, uses; and the library's names that it defines itself."""
    headers = _ON_NVIDIA if platform == "nvidia" else _ELSEWHERE
    words = names_in(code) | in_macros
    used = {name: kind for header in headers for name, kind in _names(header).items() if name in words}
    own = {name for name, kind in used.items() if _defines(code, name, kind)}
    wanted = used.keys() - own
    if "std" in wanted:  # its header refers to the others' names
        wanted |= {"exp", "uint32_t"}
    # In CUDA's style a half has += and the like.
    if "__global__" in words and words & _SHORT_FLOATS:
        wanted.add("__half")
    return [f"library/{header}" for header in headers if _names(header).keys() & wanted], sorted(own)


@cache
def _all_names() -> frozenset[str]:
    return _SHORT_FLOATS.union(["__global__"], *map(_names, (*_ON_NVIDIA, *_ELSEWHERE)))


@cache
def _names(header: str) -> dict[str, str]:
    """The kind of each name that a header defines."""
    text = files(__name__).joinpath(header).read_text(encoding="utf-8")
    lists = re.findall("^// (function|type|constant|macro)s: (.+)", text, re.MULTILINE)
    return {name: kind for kind, names in lists for name in names.split()}


def _defines(code: str, name: str, kind: str) -> bool:
    def has(pattern: str) -> bool:
        return bool(re.search(pattern.format(name=name), code, re.VERBOSE))

    if kind == "function":  # given both `float max = 0` and `max(a, b)`, the variable is a local one
        return has(_FUNCTION_OF_INTEGER) or (has(_VARIABLE_OR_TYPE) and not has(_CALL))
    if kind == "macro":
        return has(r"\b(?:void|float|int|unsigned|bool|[A-Z]) \s+ {name} \s* \( [^()]* \) \s* \{{")
    return has(_VARIABLE_OR_TYPE)
