"""The tuned problems that a prediction or a search learns from: the store's, and the shipped winners.

Neither kind is ever served as a measurement, so stale rows count here: they are still good guesses.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

from finfarm.db import Card, PerfRow, Store, Tuning
from finfarm.formats.keys import parse_key
from finfarm.jobs.staleness import revive
from finfarm.problems import Problem, Target
from finfarm.tuning.predict import NEIGHBOURS, Example, family, kin, shape

SHIPPED = Path(__file__).with_name("winners.jsonl")

Allow = Callable[[int, bool], bool]
"""Whether a kernel with this workspace and determinism will do."""


def examples(store: Store, problem: Problem, target: Target, allow: Allow | None = None) -> list[Example]:
    """Examples from the target's arch, or else from the most similar arch that has some."""
    shipped = _shipped(SHIPPED)
    for arch in kin(target, store.archs() | {arch for arch, _ in shipped}):
        tunings = store.neighbours(problem, arch, target.num_cu, NEIGHBOURS)
        found = [example(store, tuning, allow) for tuning in tunings]
        if found := found + shipped.get((arch, family(problem)), []):
            return found
    return []


def ship(store: Store, path: Path = SHIPPED) -> int:
    """Write a store's fresh find-db rows for GPUs, a problem a line. Gives the number of lines."""
    lines = []
    for tuning in sorted(store.tunings(), key=lambda tuning: (tuning.card, tuning.key)):
        rows = [row for row in store.ranking(tuning) if revive(row, tuning.problem, tuning.card.target)]
        if rows and tuning.card.arch != "cpu":
            ranking = [(row.solver, row.params, float(f"{row.measurement.time_ms:.4g}")) for row in rows]
            beaten = sorted(tuning.budgets.keys() - {row.solver for row in store.ranking(tuning)})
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
        found[card[0], family(problem)].append(Example(shape(problem), ranking, beaten, origin))
    return dict(found)


def example(store: Store, tuning: Tuning, allow: Allow | None = None) -> Example:
    leaders: dict[str, tuple[PerfRow, float]] = {}
    for row in store.rows(tuning) if allow else store.ranking(tuning):
        if row.measurement.time_ms and (not allow or allow(row.workspace, row.deterministic)):
            leaders.setdefault(row.solver, (row, row.measurement.time_ms))
    ranking = [(row.solver, row.params, time_ms) for row, time_ms in leaders.values()]
    return Example(
        shape(tuning.problem), ranking, tuning.budgets.keys() - leaders, _origin(tuning.key, tuning.card)
    )


def _origin(key: str, card: Card) -> str:
    return f"{key} on {card.name} ({card.arch}, {card.num_cu} compute units)"
