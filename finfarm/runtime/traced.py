"""A dynamic kernel's plan as a function of the batch and the image's sizes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

from finfarm.core import Tensor
from finfarm.core.expression import Expression, Guard, Operand, Trace
from finfarm.core.plan import Plan
from finfarm.runtime.bundle import Winner

_PYTHON = {"/": "{} // {}", "min": "min({}, {})", "max": "max({}, {})", "bit_length": "{}.bit_length()"}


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

    @cached_property
    def plan_for(self) -> Callable[..., Plan | None]:
        """A function of the sizes, which takes a fraction of the solver's time. It gives None if a guard fails.

        Its text holds only numbers, operators and generated names.
        """
        constants: dict[str, Any] = {}

        def spelled(value: Any) -> str:
            if isinstance(value, Expression):
                return f"v{value.number}"
            if next(_expressions(value), None) is None:
                constants[name := f"c{len(constants)}"] = value
                return name
            parts = "".join(f"{spelled(part)}, " for part in _parts(value))
            return f"({parts})" if isinstance(value, tuple) else f"{spelled(type(value))}({parts})"

        lines = [f"def plan_for({', '.join(map(spelled, self.sizes))}):"]
        for step in self.steps:
            text = _PYTHON.get(step.symbol, f"{{}} {step.symbol} {{}}").format(*map(spelled, step.operands))
            lines.append(
                f"{spelled(step)} = {text}" if isinstance(step, Expression) else f"if not {text}: return"
            )
        exec("\n    ".join([*lines, f"return {spelled(self.plan)}"]), constants)
        function: Callable[..., Plan | None] = constants["plan_for"]
        return function


def _parts(value: Any) -> Sequence[object]:
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in fields(value)]
    return value if isinstance(value, tuple) else ()


def _expressions(value: object) -> Iterator[Expression]:
    if isinstance(value, Expression):
        yield value
    else:
        for part in _parts(value):
            yield from _expressions(part)
