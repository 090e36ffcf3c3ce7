"""Integers that record how they were computed, so that a solver's Python can be exported as a function of sizes.

Arithmetic on an Expression gives another. Whatever needs its value, such as a comparison or `gcd`, gets the value that
it has for the traced sizes, and leaves a guard: the recorded arithmetic holds for all sizes that pass the guards.
"""

import builtins
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from threading import Lock
from typing import Any, NamedTuple

OPERATORS: dict[str, Callable[[int, int], int]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv, "%": operator.mod},
    **{"<<": operator.lshift, ">>": operator.rshift, "min": min, "max": max},
    "bit_length": lambda value, _: value.bit_length(),
}
COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne},
}
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_NEUTRAL = {"+": 0, "*": 1, "/": 1, "<<": 0, ">>": 0}
_PATCHING = Lock()


class Guard(NamedTuple):
    symbol: str
    operands: tuple["Expression", "Operand"]


@dataclass
class Trace:
    """`expressions` and `guards` are in the order in which they came up, and are keyed so that none comes twice."""

    expressions: dict[tuple[object, ...], "Expression"] = field(default_factory=dict)
    guards: dict[tuple[object, ...], Guard] = field(default_factory=dict)

    def size(self, name: str, value: int) -> "Expression":
        """The sizes must come first, so that they have the first numbers."""
        return self._expression(name, (), value)

    def apply(self, symbol: str, left: "Operand", right: "Operand") -> "Operand":
        if symbol == "-" and isinstance(right, int):
            symbol, right = "+", -right
        if symbol in ("+", "*") and isinstance(left, int):
            left, right = right, left
        value = OPERATORS[symbol](_value(left), _value(right))
        if isinstance(right, int):
            if isinstance(left, int) or (symbol, right) in (("*", 0), ("%", 1)):
                return value
            if _NEUTRAL.get(symbol) == right:
                return left
            if symbol == left.symbol and symbol in ("+", "*") and isinstance(inner := left.operands[1], int):
                return self.apply(symbol, left.operands[0], OPERATORS[symbol](inner, right))
        return self._expression(symbol, (left, right), value)

    def compare(self, left: "Expression", symbol: str, right: "Operand") -> bool:
        outcome = COMPARISONS[symbol](left.value, _value(right))
        if operand_key(left) != operand_key(right):
            symbol = symbol if outcome else _OPPOSITES[symbol]
            self.guards.setdefault(
                (operand_key(left), symbol, operand_key(right)), Guard(symbol, (left, right))
            )
        return outcome

    def _expression(self, symbol: str, operands: tuple["Operand", ...], value: int) -> "Expression":
        new = Expression(self, len(self.expressions), symbol, operands, value)
        return self.expressions.setdefault((symbol, *map(operand_key, operands)), new)


def _arithmetic(symbol: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An operator's method, and its reflected one."""

    def apply(trace: Trace, left: Any, right: Any) -> Any:
        return (
            trace.apply(symbol, left, right) if _is_integer(left) and _is_integer(right) else NotImplemented
        )

    return (lambda self, other: apply(self.trace, self, other)), (
        lambda self, other: apply(self.trace, other, self)
    )


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda self, other: (
        self.trace.compare(self, symbol, other) if _is_integer(other) else NotImplemented
    )


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """A size if it has no operands, and then `symbol` is its name."""

    trace: Trace
    number: int
    symbol: str
    operands: tuple["Operand", ...]
    value: int  # for the traced sizes
    mark: type = int  # the subclass of int that it stands for

    __add__, __radd__ = _arithmetic("+")
    __sub__, __rsub__ = _arithmetic("-")
    __mul__, __rmul__ = _arithmetic("*")
    __floordiv__, __rfloordiv__ = _arithmetic("/")
    __mod__, __rmod__ = _arithmetic("%")
    __lshift__, __rlshift__ = _arithmetic("<<")
    __rshift__, __rrshift__ = _arithmetic(">>")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, COMPARISONS)

    def __neg__(self) -> "Operand":
        return self.trace.apply("-", 0, self)

    def bit_length(self) -> "Operand":
        return self.trace.apply("bit_length", self, 0)

    def __bool__(self) -> bool:
        return self.trace.compare(self, "!=", 0)

    def __index__(self) -> int:
        self.trace.compare(self, "==", self.value)
        return self.value

    def __hash__(self) -> int:
        """Not that of its value, or a cache would answer without leaving a record."""
        return hash((id(self.trace), self.number))

    def __repr__(self) -> str:
        return f"v[{self.number}]"


Operand = Expression | int


@contextmanager
def tracing(*packages: str) -> Iterator[Trace]:
    """Meanwhile these packages get a `min` and a `max` that are recorded as arithmetic, and so leave no guards."""
    recorded = {name: partial(_extreme, name) for name in ("min", "max")}
    with _PATCHING:
        modules = [
            module for name, module in sys.modules.copy().items() if name.partition(".")[0] in packages
        ]
        patched = [
            (vars(module), name) for module in modules for name in recorded if name not in vars(module)
        ]
        for namespace, name in patched:
            namespace[name] = recorded[name]
        try:
            yield Trace()
        finally:
            for namespace, name in patched:
                del namespace[name]


def _extreme(name: str, *args: Any, **options: Any) -> Any:
    values = tuple(args[0]) if len(args) == 1 else args
    traces = [each.trace for each in values if isinstance(each, Expression)]
    if traces and "key" not in options:
        return reduce(partial(traces[0].apply, name), values)
    return getattr(builtins, name)(values, **options)


def formula(operand: Operand, nested: bool = False) -> str:
    """For people. A division rounds down."""
    if isinstance(operand, int):
        return str(operand)
    text = f" {operand.symbol} ".join(formula(each, True) for each in operand.operands).replace("+ -", "- ")
    return operand.symbol if not text else f"({text})" if nested else text


def _is_integer(value: object) -> bool:
    return isinstance(value, Expression | int)


def _value(operand: Operand) -> int:
    return operand.value if isinstance(operand, Expression) else operand


def operand_key(operand: Operand) -> object:
    """For a dict. Comparing Expressions themselves would be recorded."""
    return (operand.number,) if isinstance(operand, Expression) else operand
