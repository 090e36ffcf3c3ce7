"""The part of the dialect that a kernel gets only if it uses it: maths, reductions and CUDA's own names.

Each header lists its names in comments that start with "provides:". A kernel that uses none of them compiles as
fast as without the header, and does not go stale when it changes. A kernel may also define such a name itself.
"""

import re
from functools import cache
from importlib.resources import files

from finfarm.core.target import Platform

_SHARED = ("constants.h",)
_BUILT_INTO_NVRTC = ("math.h",)

# A declaration of something that the library's version could not stand beside, or might be preferred to.
_VARIABLE_OR_TYPE = r"""
    \b{name} \s* (?: =(?!=) | \[ | __attribute__ )
  | \b(?:struct|class|union) \b [^;{{}}]* \b{name} \s* \{{
  | \btypedef \b (?: [^;{{]* | [^;{{]* \{{ [^}}]* \}} \s* ) \b{name} \s* ;
  | \benum \b [^;}}]* [{{,] \s* {name} \s* [,}}]
"""
_INTEGER_FUNCTION = r"\b{name} \s* \( \s* (?:const\s+)? (?:int|unsigned|long|u32|i64|u64) [\s&]+ \w"


def needs(code: str, macro_values: str, platform: Platform) -> tuple[list[str], list[str]]:
    """The headers that a kernel uses, and those of the library's names that it defines itself.

    `code` has no comments.
    """
    headers = _SHARED + (() if platform == "nvidia" else _BUILT_INTO_NVRTC)
    mentioned = set(re.findall(r"\w+", f"{code} {macro_values}"))
    used = {name for header in headers for name in provided(header) & mentioned}
    own = {name for name in used if _defines(code, name)}
    return [f"library/{header}" for header in headers if provided(header) & (used - own)], sorted(own)


@cache
def provided(header: str) -> frozenset[str]:
    text = files(__name__).joinpath(header).read_text(encoding="utf-8")
    return frozenset(" ".join(re.findall("^// provides: (.+)", text, re.MULTILINE)).split())


def _defines(code: str, name: str) -> bool:
    """A name that is both declared and called, as in `float max = 0` and `max(a, b)`, is a local variable."""

    def has(pattern: str) -> bool:
        return bool(re.search(pattern.format(name=name), code, re.VERBOSE))

    return has(_INTEGER_FUNCTION) or (
        has(_VARIABLE_OR_TYPE) and not (has(r"\b{name} \s* \(") and _is_function(name))
    )


def _is_function(name: str) -> bool:
    return not re.fullmatch(
        r"[A-Z_0-9]+|\w+_t|(?:u?(?:char|short|int|long|longlong)|float|double|half|dim)[1-4]", name
    )
