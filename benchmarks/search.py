"""Replay recorded exhaustive searches, with no GPU, to compare ways of searching.

    python -m benchmarks.search [RECORDS] [--half development] [--share 0.1] [--kernel-tuner]

Each way gets the same share of a problem's candidates, and knows no neighbours. A figure is the best time that it
found over the best of all, as a geometric mean over problems and seeds. --kernel-tuner needs that package.

results/search.jsonl has ten batch norms and then convolutions, on an H200 with NVRTC 13.0. The strategy's settings were
chosen on the odd-numbered problems, and the manual's figures are for the six even-numbered ones, with 20 seeds and 18
compiles in flight. finfarm's strategy learns a time only when that candidate's recorded compile would have ended, and
seeds vary those times by 20%. Kernel Tuner 1.5 runs its strategies with their defaults, sees each time at once, and has
the solver as one more parameter. Repeats and points outside the space cost it no try, up to 1,000 calls. Its best
strategy was picked on these same six problems. Differences of 1% are within the noise of the records.
"""

import argparse
import heapq
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from pathlib import Path
from statistics import geometric_mean

from finfarm.solvers import Params
from finfarm.tuning.strategy import Point, Strategy, handicaps

RECORDS = Path(__file__).parent / "results" / "search.jsonl"
HALVES = {"development": slice(0, None, 2), "held-out": slice(1, None, 2)}
DEPTHS = (1, 4, 18)  # candidates in flight: one at a time, and what 2 and 16 cores keep
JITTER = 0.2  # the deviation of a compile's log time from one seed to the next


@dataclass
class Record:
    """One problem's exhaustive search."""

    problem: str
    precedences: dict[str, int]
    spaces: dict[str, list[Params]] = field(default_factory=dict)
    times: dict[Point, float] = field(default_factory=dict)  # infinite for a failure
    compile_seconds: dict[Point, float] = field(default_factory=dict)

    def lag(self, tried: list[Point]) -> float:
        return min(self.times[point] for point in tried) / min(self.times.values())


Way = Callable[[Record, int, int], list[Point]]
"""The points tried, given a record, a number of tries and a seed."""


def read(path: Path) -> list[Record]:
    records = []
    for line in map(json.loads, path.read_text().splitlines()):
        if isinstance(line, dict):
            solvers = line["solvers"]
            records.append(Record(line["problem"], {name: s["precedence"] for name, s in solvers.items()}))
        else:
            solver, position, values, _, time_us, seconds, _ = line
            record, point = records[-1], (solver, position)
            params = dict(zip(solvers[solver]["params"], values, strict=True))
            record.spaces.setdefault(solver, []).append(params)
            record.times[point] = time_us or inf
            record.compile_seconds[point] = seconds
    return records


def guided(depth: int, record: Record, tries: int, seed: int) -> list[Point]:
    """finfarm's strategy in its pipeline: it hears of a candidate only once that has been compiled."""
    strategy, generator = Strategy(record.spaces, handicaps(record.precedences, ())), random.Random(seed)
    tried: list[Point] = []
    flying: list[tuple[float, Point]] = []
    now = 0.0

    def start(point: Point) -> None:
        tried.append(point)
        seconds = record.compile_seconds[point] * generator.lognormvariate(0, JITTER)
        heapq.heappush(flying, (now + seconds, point))

    for point in filter(strategy.claim, strategy.defaults()):
        start(point)
    while len(tried) < tries:
        if len(flying) < depth:
            start(strategy.propose())
        else:
            now, point = heapq.heappop(flying)
            strategy.tell(point, record.times[point] if record.times[point] < inf else None)
    return tried


def unordered(depth: int, record: Record, tries: int, seed: int) -> list[Point]:
    """The same with each solver's list shuffled, which shows what the measurements alone achieve."""
    generator = random.Random(seed)
    origin = {
        (solver, position): (solver, old)
        for solver, space in record.spaces.items()
        for position, old in enumerate(generator.sample(range(len(space)), len(space)))
    }
    shuffled = replace(
        record,
        spaces={s: [space[origin[s, i][1]] for i in range(len(space))] for s, space in record.spaces.items()},
        times={point: record.times[old] for point, old in origin.items()},
        compile_seconds={point: record.compile_seconds[old] for point, old in origin.items()},
    )
    return [origin[point] for point in guided(depth, shuffled, tries, seed)]


def in_order(record: Record, tries: int, seed: int) -> list[Point]:
    """Each solver's first, then each one's second, and so on."""
    return sorted(record.times, key=lambda point: point[1])[:tries]


def at_random(record: Record, tries: int, seed: int) -> list[Point]:
    return random.Random(seed).sample(list(record.times), tries)


def ways(kernel_tuner: bool) -> Iterator[tuple[str, Way]]:
    for depth in DEPTHS:
        yield f"finfarm, {depth} in flight", partial(guided, depth)
    for depth in DEPTHS:
        yield f"finfarm, {depth} in flight, lists shuffled", partial(unordered, depth)
    yield "each solver's list in order", in_order
    yield "random", at_random
    if kernel_tuner:
        from benchmarks import search_peer

        for name in search_peer.STRATEGIES:
            yield f"Kernel Tuner, {name}", partial(search_peer.replay, name)


def expected_slowdowns(way: Way, records: list[Record], share: float, seeds: int) -> list[float]:
    """For each problem, the geometric mean over the seeds."""
    return [
        geometric_mean(r.lag(way(r, int(share * len(r.times)), seed)) for seed in range(seeds))
        for r in records
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("records", nargs="?", type=Path, default=RECORDS)
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--share", type=float, default=0.1)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--kernel-tuner", action="store_true")
    options = parser.parse_args()
    records = read(options.records)[HALVES[options.half]]
    for record in records:
        valid = sum(time < inf for time in record.times.values())
        print(f"{valid} valid of {len(record.times)}: {record.problem}")
    for name, way in ways(options.kernel_tuner):
        found = expected_slowdowns(way, records, options.share, options.seeds)
        each = " ".join(f"{lag:.3f}" for lag in found)
        print(f"{name:40} {geometric_mean(found):.3f}   by problem: {each}", flush=True)


if __name__ == "__main__":
    main()
