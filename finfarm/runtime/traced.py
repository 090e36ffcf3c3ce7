"""A dynamic kernel's plan as a function of the batch and the image's sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from finfarm.core import Tensor
from finfarm.core.expression import Expression, Guard, Operand, Trace, operand_key
from finfarm.core.plan import Plan
from finfarm.runtime.bundle import Winner
from finfarm.runtime.formula import Formula, leaves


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
        compute(each for _, each in leaves(self.plan, Expression))
        return steps

    @property
    def formula(self) -> Formula:
        operands = (each for step in self.steps for each in step.operands)
        constants = tuple(dict.fromkeys(each for each in operands if isinstance(each, int)))
        values: tuple[Operand | Guard, ...] = (*self.sizes, *constants, *self.steps)
        numbers = {operand_key(each): n for n, each in enumerate(values) if not isinstance(each, Guard)}
        steps = tuple(
            (step.symbol, numbers[operand_key(step.operands[0])], numbers[operand_key(step.operands[1])])
            for step in self.steps
        )
        places = {place: numbers[operand_key(each)] for place, each in leaves(self.plan, Expression)}
        return Formula(len(self.sizes), constants, steps, places)
