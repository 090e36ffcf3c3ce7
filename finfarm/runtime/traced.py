"""A dynamic kernel's plan as a function of the batch and the image's sizes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

from finfarm.core import Tensor
from finfarm.core.expression import COMPARISONS, OPERATORS, Expression, Guard, Operand, Trace
from finfarm.core.plan import Plan
from finfarm.runtime.bundle import Winner

Values = list[int]  # by the numbers of the expressions


@dataclass(frozen=True)
class Traced:
    """A winner on any `sizes`. Its tensors and its plan have Expressions in place of some integers."""

    winner: Winner
    trace: Trace
    sizes: Sequence[Expression]
    tensors: Sequence[Tensor]
    plan: Plan

    @cached_property
    def steps(self) -> list[Expression | Guard]:
        """What to compute and to check, given the sizes. A guard comes before the arithmetic that it may protect."""
        steps: list[Expression | Guard] = []
        done = {size.number for size in self.sizes}

        def compute(operands: Iterable[Operand]) -> None:
            for each in operands:
                if isinstance(each, Expression) and each.number not in done:
                    done.add(each.number)
                    compute(each.operands)
                    steps.append(each)

        for guard in self.trace.guards.values():
            compute(guard.operands)
            steps.append(guard)
        compute(_expressions(self.plan))
        return steps

    def plan_for(self, sizes: Sequence[int]) -> Plan | None:
        """None if a guard fails. It takes a fraction of the solver's time."""
        constants, program, fill = self._compiled
        values = [*sizes, *constants[len(sizes) :]]
        for function, left, right, result in program:
            if result is not None:
                values[result] = function(values[left], values[right])
            elif not function(values[left], values[right]):
                return None
        plan: Plan = fill(values)
        return plan

    @cached_property
    def _compiled(self) -> tuple[Values, list[tuple[Any, int, int, int | None]], Callable[[Values], Any]]:
        """The values with the constants behind them, the steps as positions among those, and the plan's filler."""
        values = [0] * len(self.trace.expressions)

        def position(operand: Operand) -> int:
            if isinstance(operand, Expression):
                return operand.number
            values.append(operand)
            return len(values) - 1

        program: list[Any] = [
            (OPERATORS[step.symbol], *map(position, step.operands), step.number)
            if isinstance(step, Expression)
            else (COMPARISONS[step.symbol], *map(position, step.operands), None)
            for step in self.steps
        ]
        return values, program, _filler(self.plan)


def _parts(value: Any) -> Sequence[object]:
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    return value if isinstance(value, tuple) else ()


def _expressions(value: object) -> Iterator[Expression]:
    if isinstance(value, Expression):
        yield value
    else:
        for part in _parts(value):
            yield from _expressions(part)


def _filler(value: Any) -> Callable[[Values], Any]:
    """A function that copies the value, with numbers in place of its expressions."""
    if isinstance(value, Expression):
        return itemgetter(value.number)
    if next(_expressions(value), None) is None:
        return lambda _: value
    parts, kind = [_filler(part) for part in _parts(value)], type(value)
    if kind is tuple:
        return lambda values: tuple([part(values) for part in parts])
    return lambda values: kind(*[part(values) for part in parts])
