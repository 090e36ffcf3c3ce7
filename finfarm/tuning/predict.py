"""Which kernel should suit a problem that was never tuned, going by the winners of similar ones."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from math import exp, log, log2
from operator import itemgetter
from statistics import fmean
from typing import Any

from finfarm.core import TARGETS, Problem, Target
from finfarm.core.operation import WEIGHTS, Shape
from finfarm.core.registry import operation_of
from finfarm.solvers import Params, Solver, applicable, configurations
from finfarm.tuning.records import Candidate

NEIGHBOURS = 5
MAX_SLOWDOWN = 8.0  # a solver counts as at most this many times slower than a winner
_UNSEEN = 1.2  # and as this, if no example tried it
PREDICTED_WORKSPACE = 10**9  # the most bytes that a kernel may need if it is a guess and no limit was given
_HINTS = 4  # a search tries them all, whatever its budget


@dataclass(frozen=True)
class Example:
    """A tuned problem: its solvers' best parameters and times, the fastest first.

    `beaten` are the other solvers that were tried on it: they failed, or were too slow to be timed.
    """

    shape: Shape
    ranking: Sequence[tuple[str, Params, float]]
    beaten: Collection[str] = ()
    origin: str = ""


def distance(a: Shape, b: Shape) -> float:
    return sum(weight * abs(x - y) for weight, x, y in zip(WEIGHTS, a, b, strict=True))


def gap(wanted: Params, params: Params) -> float:
    """How many doublings lie between two configurations, counting the parameters that both have."""
    total = 0.0
    for name, value in wanted.items():
        if (other := params.get(name, value)) != value:
            total += abs(log2((abs(value) + 1) / (abs(other) + 1)))
    return total


def closest(problem: Problem, examples: Iterable[Example]) -> list[tuple[float, Example]]:
    """The nearest examples, with their distances."""
    here = operation_of(problem).shape(problem)
    measured = ((distance(here, example.shape), example) for example in examples if example.ranking)
    return sorted(measured, key=itemgetter(0))[:NEIGHBOURS]


def similar_archs(target: Target, archs: Iterable[str]) -> list[str]:
    """Of these archs, those whose winners say something about the target's, the most alike first."""

    def likeness(other: Target) -> tuple[object, ...]:
        unshared = len(other.features ^ target.features)
        return other.arch == target.arch, other.platform == target.platform, -unshared, other.arch

    known = [TARGETS[arch] for arch in archs if arch in TARGETS and (arch == "cpu") == (target.arch == "cpu")]
    return [other.arch for other in sorted(known, key=likeness, reverse=True)]


def hints(
    problem: Problem, target: Target, solvers: Iterable[Solver[Any]], examples: Iterable[Example]
) -> list[tuple[str, Params]]:
    """Where a search should start: the examples' winners, moved to the nearest configurations valid here."""
    by_name = {solver.name: solver for solver in solvers}
    space = cache(lambda name: configurations(by_name[name], problem, target))
    usable = [[entry for entry in e.ranking if entry[0] in by_name] for _, e in closest(problem, examples)]
    found: list[tuple[str, Params]] = []
    for name, params, _ in (ranking[place] for place in (0, 1) for ranking in usable if ranking[place:]):
        if (hint := (name, min(space(name), key=partial(gap, params)))) not in found:
            found.append(hint)
    return found[:_HINTS]


def _reordered(space: Sequence[Params], wanted: Params, away: float) -> list[Params]:
    """The farther away an example is, the less its parameters count against the solver's own order."""
    costs = [gap(wanted, params) + away / 2 * log2(1 + position) for position, params in enumerate(space)]
    return [space[position] for position in sorted(range(len(space)), key=costs.__getitem__)]


def expected_slowdowns(
    problem: Problem, examples: Iterable[Example], solvers: Iterable[Solver[Any]]
) -> dict[str, float]:
    """How many times as long as the winner each solver is expected to take, the likeliest winner first.

    It is a geometric mean over the nearest examples, in which the nearer count for more.
    """
    seen: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for away, example in closest(problem, examples):
        ratios = dict.fromkeys(example.beaten, MAX_SLOWDOWN)
        ratios |= {
            name: min(time_ms / example.ranking[0][2], MAX_SLOWDOWN) for name, _, time_ms in example.ranking
        }
        for name, ratio in ratios.items():
            seen[name].append((log(ratio), 1 / (away + 0.01) ** 2))

    def lag(solver: Solver[Any]) -> float:
        if solver.name not in seen:
            return _UNSEEN if solver.precedence >= 0 else MAX_SLOWDOWN
        return round(exp(fmean(*zip(*seen[solver.name], strict=True))), 9)  # precedence breaks a tie

    ranked = sorted(solvers, key=lambda solver: -solver.precedence)
    return dict(sorted(((solver.name, lag(solver)) for solver in ranked), key=itemgetter(1)))


def predict(
    problem: Problem,
    target: Target,
    examples: Sequence[Example],
    allowed: Callable[[Candidate], bool] = lambda _: True,
    solvers: Iterable[Solver[Any]] = (),
) -> Iterator[Candidate]:
    """One allowed candidate for each solver (by default all that apply), the likeliest winner first.

    Each starts from its default, drawn towards its parameters on the nearest example that it ran on.
    Building a space is most of the cost, and is done only as the iterator advances.
    """
    by_name = {solver.name: solver for solver in solvers or applicable(problem, target)}
    borrowed: dict[str, tuple[Params, float]] = {}
    for away, example in closest(problem, examples):
        for name, params, _ in example.ranking:
            borrowed.setdefault(name, (params, away))
    for name in expected_slowdowns(problem, examples, by_name.values()):
        space = configurations(by_name[name], problem, target)
        if name in borrowed:
            space = _reordered(space, *borrowed[name])
        candidates = (
            Candidate(name, params, by_name[name].plan(problem, target, params)) for params in space
        )
        yield from islice(filter(allowed, candidates), 1)
