"""How much slower a predicted kernel is than the tuned one, with each problem left out in turn.

python -m benchmarks.predict DATABASE

The database must have been tuned on this model of device. Each prediction sees only the other problems in it,
and none of the shipped winners. The two kernels are verified, then timed in turns.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from finfarm.db import Card, Store
from finfarm.jobs.find import choose
from finfarm.jobs.neighbours import example
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.predict import NEIGHBOURS, predict
from finfarm.tuning.station import Entry


def ratios(store: Store, pool: CompilePool, evaluator: Evaluator) -> Iterator[float]:
    target, name = evaluator.info.target, evaluator.info.name
    for tuning in store.tunings():
        if tuning.card != Card(target.arch, target.num_cu, name):
            continue
        problem = tuning.problem
        tuned = choose(store, problem, target, name=name)
        if not tuned.rows:
            print(f"skipped {tuning.key}: it has no fresh winner")
            continue
        near = store.neighbours(problem, target.arch, target.num_cu, NEIGHBOURS + len(store.served(problem)))
        guess = next(predict(problem, target, [example(store, t) for t in near if t.key != tuning.key]))
        winner, ratio = tuned.candidates[0], 1.0
        if guess != winner:
            entries = [Entry(each.plan, pool.compile(each.plan, target)) for each in (guess, winner)]
            guessed, won = evaluator.race(problem, entries)
            if not (guessed.time_ms and won.time_ms):
                raise SystemExit(
                    f"{tuning.key}: {guess.solver} {guess.params} got {guessed}; the winner {won}"
                )
            ratio = guessed.time_ms / won.time_ms
        print(f"{ratio:5.2f}  {tuning.key}  predicted {guess.solver}, tuned {winner.solver}", flush=True)
        yield ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path)
    database = parser.parse_args().database
    if not database.is_file():
        parser.error(f"there is no {database}")
    with Store(database) as store, CompilePool() as pool, Evaluator() as evaluator:
        found = list(ratios(store, pool, evaluator))
        if not found:
            raise SystemExit(f"{database} has no fresh winner for {evaluator.info.name}")
        print(
            f"{len(found)} problems on {evaluator.info.name}: predicted ÷ tuned is {geometric_mean(found):.3f} as a "
            f"geometric mean, {np.percentile(found, 95):.3f} at the 95th percentile, {max(found):.3f} at worst"
        )


if __name__ == "__main__":
    main()
