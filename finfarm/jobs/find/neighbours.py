"""The tuned problems that a prediction or a search learns from: the store's, and the shipped winners.

Neither kind is ever served as a measurement, so stale rows count here: they are still good guesses.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from finfarm.core import TARGETS, Problem, Target
from finfarm.core.registry import operation_of, parse_key
from finfarm.core.signature import UnknownProblem
from finfarm.db import Card, PerfRow, Store, Tuning
from finfarm.jobs.resizing import layer_of
from finfarm.jobs.staleness import is_fresh
from finfarm.solvers import registry
from finfarm.tuning.predict import NEIGHBOURS, Example, closest, similar_archs

SHIPPED = Path(__file__).with_name("winners.jsonl")


def examples(
    store: Store,
    problem: Problem,
    target: Target,
    max_workspace: int | None = None,
    deterministic: bool = False,
) -> list[Example]:
    """The nearest examples from the target's arch, or else from the most similar arch that has some."""
    for arch in _archs(store, target):
        near = store.neighbours(problem, arch, target.num_cu, NEIGHBOURS)
        tunings = [
            each for each in near if not isinstance(each.problem, UnknownProblem)
        ]  # their sizes are lost
        found = list(map(example, tunings, store.leaders(tunings, max_workspace, deterministic)))
        if found := found + _shipped(SHIPPED).get((arch, operation_of(problem).family(problem)), []):
            nearest = [each for _, each in closest(problem, found)]
            other = TARGETS[arch]
            alike = arch == target.arch or (other.platform, other.wave) == (target.platform, target.wave)
            return nearest if alike else list(map(_without_params, nearest))
    return []


def _without_params(found: Example) -> Example:
    """Which solver wins carries over to another make or wave size, but its tiles do not."""
    return replace(found, ranking=[(solver, {}, time_ms) for solver, _, time_ms in found.ranking])


def other_sizes(store: Store, problem: Problem, target: Target, name: str | None) -> Iterator[Tuning]:
    """A card's tunings of the problem on other batches and images that have a dynamic winner, the nearest first."""
    solvers = [each.name for each in registry().values() if each.dynamic and type(problem) is each.kind]
    layer = layer_of(problem)
    for tuning in store.same_layer(problem, target, solvers) if solvers and layer else ():
        if name in (None, tuning.card.name) and layer_of(tuning.problem) == layer:
            yield tuning


def example(tuning: Tuning, leaders: Sequence[PerfRow]) -> Example:
    ranking = [(row.solver, row.params, time_ms) for row in leaders if (time_ms := row.measurement.time_ms)]
    beaten = tuning.budgets.keys() - {row.solver for row in leaders}
    return Example(
        operation_of(tuning.problem).shape(tuning.problem), ranking, beaten, _origin(tuning.key, tuning.card)
    )


def ship(store: Store, path: Path = SHIPPED) -> int:
    """Write a store's fresh find-db rows for GPUs, a problem a line. Gives the number of lines."""
    lines = []
    for tuning in sorted(store.tunings(), key=lambda tuning: (tuning.card, tuning.key)):
        leaders = store.ranking(tuning)
        rows = [row for row in leaders if is_fresh(row, tuning.problem, tuning.card.target)]
        if rows and tuning.card.arch != "cpu":
            ranking = [(row.solver, row.params, float(f"{row.measurement.time_ms:.4g}")) for row in rows]
            beaten = sorted(example(tuning, leaders).beaten)
            lines.append(json.dumps([tuning.card, tuning.key, ranking, beaten], separators=(",", ":")) + "\n")
    path.write_text("".join(lines), encoding="utf-8")
    return len(lines)


@cache
def _shipped(path: Path) -> dict[tuple[str, str], list[Example]]:
    """By arch and family."""
    found = defaultdict(list)
    for line in path.read_text(encoding="utf-8").splitlines():
        card, key, ranking, beaten = json.loads(line)
        problem = parse_key(key)
        origin = f"the shipped winners for {_origin(key, Card(*card))}"
        found[card[0], operation_of(problem).family(problem)].append(
            Example(operation_of(problem).shape(problem), ranking, beaten, origin)
        )
    return dict(found)


def _archs(store: Store, target: Target) -> Iterator[str]:
    yield target.arch
    yield from similar_archs(
        target, store.archs().union(arch for arch, _ in _shipped(SHIPPED)) - {target.arch}
    )


def _origin(key: str, card: Card) -> str:
    return f"{key} on {card.name} ({card.arch}, {card.num_cu} compute units)"
