"""The macros and arguments of a kernel that includes sizes.h, and so has a static and a dynamic form.

A solver marks each macro value that depends on the batch or the image. `bind` makes it a constant or an argument.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self, cast

from finfarm.core.expression import Expression
from finfarm.core.plan import Scalar

DIVISOR_ONE = "DIVISOR_ONE"  # stands where a Divisor is expected, for an axis that the problem lacks


class Size(int):
    """A number that the dynamic form takes at run time."""

    def __new__(cls, value: int | Expression) -> Self:
        if isinstance(value, Expression):  # the plan is being traced
            return cast(Self, replace(value, mark=cls))
        return int.__new__(cls, value)


class Divisor(Size):
    """One that the kernel divides by."""


class Bits(Size):
    """One that is unsigned, and may use all 32 bits."""


Macros = dict[str, int | str | tuple[int | str, ...]]
"""A tuple becomes a comma-separated list."""


def magic_number(divisor: int) -> tuple[int, int]:
    """A 32-bit multiplier and a shift, such that n * multiplier >> shift == n // divisor for 0 <= n < 2**31."""
    shift = 31 + (divisor - 1).bit_length()
    return -(-(1 << shift) // divisor), shift


def bind(
    macros: Mapping[str, int | str | tuple[int | str, ...]], dynamic: bool, *, wide: bool = False
) -> tuple[dict[str, int | str], tuple[Scalar, ...]]:
    """A build's defines, and the arguments that end its kernels' lists. `wide` gives the sizes 64 bits."""
    arguments: list[Scalar] = []

    def argument(value: int) -> str:
        arguments.append(Scalar("i64" if wide else "int", value))
        return f"sizes.at[{len(arguments) - 1}]"

    def spelled(value: int | str | tuple[int | str, ...]) -> int | str:
        if isinstance(value, tuple):
            return ", ".join(str(spelled(each)) for each in value)
        if isinstance(value, str):
            return value
        mark = getattr(value, "mark", type(value))
        if not (dynamic and issubclass(mark, Size)):
            return int(value)
        if mark is Divisor and not wide:
            multiplier, shift = magic_number(value)  # the multiplier's top bit is always set
            return f"Divisor{{{', '.join(map(argument, (value, multiplier - 2**32, shift)))}}}"
        return f"u32({argument((value + 2**31) % 2**32 - 2**31)})" if mark is Bits else argument(value)

    defines = {name: spelled(value) for name, value in macros.items()} | {"DYNAMIC": int(dynamic)}
    if dynamic:
        names = [f"size_{index}" for index in range(len(arguments))]
        defines |= {
            **({"WIDE_SIZES": 1} if wide else {}),
            "SIZE_TYPE": "i64" if wide else "int",
            "SIZE_COUNT": len(names),
            "SIZE_PARAMETERS": "".join(f", SIZE_TYPE {name}" for name in names),
            "SIZE_ARGUMENTS": f"{{{', '.join(names)}}}",
        }
    return defines, tuple(arguments)
