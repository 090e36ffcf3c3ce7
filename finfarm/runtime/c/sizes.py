"""A dynamic kernel's traced arithmetic, as the statements of a C function that fills the array `v`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass

from finfarm.core import Tensor
from finfarm.core.expression import Expression, Operand, Trace
from finfarm.core.plan import Plan
from finfarm.runtime.bundle import Winner

_NAMES = {
    **{"+": "ADD", "-": "SUBTRACT", "*": "MULTIPLY", "/": "DIVIDE", "%": "MODULO"},
    **{
        "<<": "SHIFT_LEFT",
        ">>": "SHIFT_RIGHT",
        "min": "MINIMUM",
        "max": "MAXIMUM",
        "bit_length": "BIT_LENGTH",
    },
}


@dataclass(frozen=True)
class Traced:
    """A dynamic winner on any `sizes`. Its tensors and its plan have Expressions in place of some integers."""

    winner: Winner
    trace: Trace
    sizes: Sequence[Expression]
    tensors: Sequence[Tensor]
    plan: Plan

    def statements(self) -> Iterator[str]:
        """They return a status if a guard fails. Each guard comes before the arithmetic that it may protect."""
        done: set[int] = set()

        def computed(operands: Iterable[Operand]) -> Iterator[str]:
            for each in operands:
                if isinstance(each, Expression) and each.number not in done:
                    done.add(each.number)
                    yield from computed(each.operands)
                    if each.operands:
                        left, right = map(spelled, each.operands)
                        yield f"TRY(compute(&{each}, {left}, {_NAMES[each.symbol]}, {right}));"
                    else:
                        yield f"REQUIRE(({each} = {each.symbol}) > 0);"

        yield from computed(self.sizes)
        for left, symbol, right in self.trace.guards.values():
            yield from computed((left, right))
            yield f"REQUIRE({left} {symbol} {spelled(right)});"
        yield from computed(_expressions(self.plan))


def spelled(operand: Operand) -> str:
    return str(operand if isinstance(operand, Expression) else int(operand))


def _expressions(value: object) -> Iterator[Expression]:
    if isinstance(value, Expression):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from _expressions(each)
    elif is_dataclass(value):
        yield from _expressions(tuple(vars(value).values()))
