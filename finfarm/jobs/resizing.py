"""Running a size that was never tuned on the code objects of a dynamic kernel that was tuned for another."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import cast

from finfarm.core import Problem, RefusedError, Target
from finfarm.core.expression import tracing
from finfarm.core.plan import Plan
from finfarm.core.registry import operation_of
from finfarm.core.signature import UnknownProblem
from finfarm.kernels import fingerprint
from finfarm.runtime.bundle import Contents, Winner
from finfarm.runtime.traced import Traced
from finfarm.solvers import Params, registry, why_not
from finfarm.tuning.predict import PREDICTED_WORKSPACE, distance

_ANY_SIZE = 2**20  # longer than any filter


@lru_cache
def layer_of(problem: Problem) -> Problem | None:
    """The same for all problems that differ only in batch and image. None if the operation has no such sizes."""
    try:
        layer: Problem = operation_of(problem).resized(
            problem, 1, (_ANY_SIZE,) * len(problem.tensors[0].shape[2:])
        )
    except RefusedError:
        return None
    return layer


def resized_plan(
    solver_name: str, params: Params, tuned: Plan, problem: Problem, target: Target
) -> Plan | None:
    """A dynamic candidate's plan for another size, if the code objects of its `tuned` plan can run that."""
    solver = registry()[solver_name]
    if why_not(solver, problem, target):
        return None
    try:
        plan = solver.plan(problem, target, params)
    except RefusedError:
        return None
    return plan if plan.builds == tuned.builds else None


class Resizer:
    """A bundle's dynamic winners, ready to be planned for other sizes."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        target = Target.parse(contents.manifest.arch, contents.manifest.num_cu)
        self._layers: dict[Problem | None, list[_Resizable]] = defaultdict(list)
        for winner in contents.manifest.dynamic:
            tuned = winner.problem.problem()
            if not isinstance(tuned, UnknownProblem) and (layer := layer_of(tuned)):
                self._layers[layer].append(_Resizable(winner, tuned, target))

    def winner(self, problem: Problem) -> Winner | None:
        """The fastest of the nearest tuned size that can run the problem, with a plan for it and no time."""
        if not (tuned := self._layers.get(layer_of(problem))):
            return None
        shape = operation_of(problem).shape(problem)
        for each in sorted(tuned, key=lambda each: distance(each.shape, shape)):
            plan, winner = each.plan(problem), each.winner
            if plan and plan.workspace <= max(PREDICTED_WORKSPACE, winner.plan.workspace):
                tuned_as = winner.problem.key if winner.verified else None
                return replace(winner, plan=plan, time_ms=None, vendor_ms=None, tuned_as=tuned_as)
        return None


class _Resizable:
    def __init__(self, winner: Winner, tuned: Problem, target: Target) -> None:
        self.winner, self.shape = winner, operation_of(tuned).shape(tuned)
        self._tuned, self._target = tuned, target

    def plan(self, problem: Problem) -> Plan | None:
        """The solver is asked only if the formula does not hold for this size."""
        winner, (batch, _, *image) = self.winner, problem.tensors[0].shape
        plan = self._plan_for(batch, *image) if self._plan_for else None
        if plan is None and self._is_current:
            return resized_plan(winner.solver, winner.params, winner.plan, problem, self._target)
        return plan

    @cached_property
    def _is_current(self) -> bool:
        """Whether the installed solver still makes this kernel. Another release's may take other arguments."""
        try:
            plan = registry()[self.winner.solver].plan(self._tuned, self._target, self.winner.params)
        except (LookupError, ValueError, ArithmeticError, TypeError, AssertionError):
            return False  # the solver's parameters are no longer these
        return fingerprint(plan, self._target) == self.winner.fingerprint

    @cached_property
    def _plan_for(self) -> Callable[..., Plan | None] | None:
        winner = self.winner
        if winner.formula is None and self._is_current:
            winner = with_formula(winner, self._target)
        return winner.formula.function(winner.plan) if winner.formula else None


def with_formula(winner: Winner, target: Target) -> Winner:
    """A dynamic winner stays without one if its solver cannot be traced."""
    try:
        return replace(winner, formula=traced(winner, target).formula)
    except RefusedError:
        return winner


def traced(winner: Winner, target: Target) -> Traced:
    """A dynamic winner's problem and plan, as expressions of the batch and the image's sizes."""
    tuned = winner.problem.problem()
    batch, _, *image = tuned.tensors[0].shape
    names = ("batch", *("depth", "height", "width")[-len(image) :])
    with tracing("finfarm", registry()[winner.solver].__module__.partition(".")[0]) as trace:
        sizes = [trace.size(name, value) for name, value in zip(names, (batch, *image), strict=True)]
        numbers = cast(list[int], sizes)
        try:
            problem = operation_of(tuned).resized(tuned, numbers[0], tuple(numbers[1:]))
            plan = resized_plan(winner.solver, winner.params, winner.plan, problem, target)
        except (TypeError, AttributeError) as error:
            raise RefusedError(
                f"{winner.solver} does more than integer arithmetic on the sizes: {error}"
            ) from None
        if plan is None:
            raise RefusedError(f"{winner.solver} puts a size into the text of a macro")
        return Traced(winner, trace, sizes, problem.tensors, plan)
