"""How a dynamic kernel's plan follows from the sizes, as plain data. A bundle stores it, and so needs no solver."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from finfarm.core.expression import COMPARISONS, OPERATORS
from finfarm.core.plan import Plan

_PYTHON = {
    **{symbol: f"{{}} {symbol} {{}}" for symbol in (*OPERATORS, *COMPARISONS)},
    **{"/": "{} // {}", "min": "min({}, {})", "max": "max({}, {})", "bit_length": "{}.bit_length()"},
}


@dataclass(frozen=True)
class Formula:
    """Its values are numbered: first the sizes, then the constants, then each step's result."""

    sizes: int  # how many: the batch, and the image's
    constants: tuple[int, ...]
    steps: tuple[tuple[str, int, int], ...]  # an operator or a comparison, and the numbers of two values
    places: dict[str, int]  # the value for each of the plan's integers that varies, such as .steps.0.grid.0

    def function(self, tuned: Plan) -> Callable[..., Plan | None]:
        """From the sizes to `tuned` with new integers, or to None if a comparison fails.

        It takes a fraction of the solver's time. Its text holds only numbers, operators and generated names.
        """
        names: dict[str, Any] = {f"v{n}": value for n, value in enumerate(self.constants, self.sizes)}

        def named(value: object) -> str:
            names[name := f"c{len(names)}"] = value
            return name

        def spelled(value: Any, place: str) -> str:
            if place in self.places:
                return f"v{self.places[place]:d}"
            if not any(each.startswith(f"{place}.") for each in self.places):
                return named(value)
            listed = "".join(f"{spelled(part, f'{place}.{key}')}, " for key, part in _parts(value).items())
            return f"({listed})" if isinstance(value, tuple) else f"{named(type(value))}({listed})"

        lines = [f"def plan_for({', '.join(f'v{n}' for n in range(self.sizes))}):"]
        for n, (symbol, left, right) in enumerate(self.steps, self.sizes + len(self.constants)):
            text = _PYTHON[symbol].format(f"v{left:d}", f"v{right:d}")
            lines.append(f"if not {text}: return" if symbol in COMPARISONS else f"v{n} = {text}")
        exec("\n    ".join([*lines, f"return {spelled(tuned, '')}"]), names)
        function: Callable[..., Plan | None] = names["plan_for"]
        return function


def leaves(value: object, kind: type, place: str = "") -> Iterator[tuple[str, Any]]:
    """Each object of this kind within tuples and dataclasses, with its place."""
    if isinstance(value, kind):
        yield place, value
    else:
        for key, part in _parts(value).items():
            yield from leaves(part, kind, f"{place}.{key}")


def _parts(value: Any) -> Mapping[Any, object]:
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return dict(enumerate(value)) if isinstance(value, tuple) else {}
