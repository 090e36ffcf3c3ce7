"""How much slower a predicted kernel is than the tuned one, with each layer left out in turn.

    python -m benchmarks.predict DATABASE [--sample PROBLEMS] [--seconds LIMIT]

The database must have been tuned on this model of device. A prediction sees no problem of its layer's shape, and
none of the shipped winners. The two kernels are verified, then timed in turns. Problems come in a seeded random
order, so a run that is cut short is still a fair sample.

The manual's figure is a geometric mean over 100 of the 797 problems of the suites and the models. Those 100 were tuned
with the default budget, and nearly all others with the least. How far a prediction trusts a neighbour's parameters was
chosen on the suites' times, so expect somewhat worse on other problems.
"""

import argparse
import random
import sys
import time
from math import inf
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from finfarm.core import RefusedError
from finfarm.core.registry import operation_of
from finfarm.db import Card, Store, Tuning
from finfarm.jobs.find.lookup import choose
from finfarm.jobs.find.neighbours import example
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.evaluator_process import Entry
from finfarm.tuning.predict import NEIGHBOURS, predict
from finfarm.tuning.records import Candidate
from finfarm.tuning.verifier import builds as check_builds


class Trial:
    """One problem's prediction and winner. Whatever the store lacks starts to compile at once."""

    def __init__(self, store: Store, pool: CompilePool, tuning: Tuning) -> None:
        self.problem, self._store, self._pool = tuning.problem, store, pool
        self._rows, self._target = store.rows(tuning), tuning.card.target
        tuned = choose(store, self.problem, self._target, name=tuning.card.name)
        if not tuned.rows:
            raise RefusedError("it has no fresh winner")
        near = store.neighbours(self.problem, tuning.card.arch, tuning.card.num_cu, 3 * NEIGHBOURS)
        shape = operation_of(self.problem).shape
        others = [
            example(other, store.ranking(other))
            for other in near
            if shape(other.problem) != shape(self.problem)
        ]
        self.guess, self.winner = next(predict(self.problem, self._target, others)), tuned.candidates[0]
        if self.guess != self.winner:
            for build in [
                *check_builds(self.problem),
                *(() if self._stored(self.guess) else self.guess.plan.builds),
            ]:
                pool.submit(build, self._target)

    def ratio(self, evaluator: Evaluator) -> float:
        if self.guess == self.winner:
            return 1.0
        entries = [
            Entry(each.plan, self._stored(each) or self._pool.compile(each.plan, self._target))
            for each in (self.guess, self.winner)
        ]
        guessed, won = evaluator.race(self.problem, entries)
        if not (guessed.time_ms and won.time_ms):
            raise RefusedError(f"{self.guess.solver} {self.guess.params} got {guessed}; the winner {won}")
        return guessed.time_ms / won.time_ms

    def _stored(self, candidate: Candidate) -> tuple:
        same = (
            row.id for row in self._rows if (row.solver, row.params) == (candidate.solver, candidate.params)
        )
        return next(iter(self._store.objects.of_rows(same).values()), ())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("database", type=Path)
    parser.add_argument("--sample", type=int, help="at most this many problems")
    parser.add_argument("--seconds", type=float, default=inf, help="start no problem after this long")
    options = parser.parse_args()
    if not options.database.is_file():
        parser.error(f"there is no {options.database}")
    end, ratios, failures = time.monotonic() + options.seconds, [], 0
    with Store(options.database) as store, CompilePool() as pool, Evaluator() as evaluator:
        card = Card(evaluator.info.target.arch, evaluator.info.target.num_cu, evaluator.info.name)
        tunings = sorted((t for t in store.tunings() if t.card == card), key=lambda t: t.key)
        random.Random(0).shuffle(tunings)
        trials = []
        for tuning in tunings[: options.sample]:
            try:
                trials.append(Trial(store, pool, tuning))
            except RefusedError as error:
                failures += 1
                print(f"FAILED {tuning.key}: {error}", flush=True)
        for trial in trials:
            if time.monotonic() > end:
                break
            try:
                ratios.append(trial.ratio(evaluator))
            except RefusedError as error:
                failures += 1
                print(f"FAILED {trial.problem.key}: {error}", flush=True)
            else:
                solvers = f"predicted {trial.guess.solver}, tuned {trial.winner.solver}"
                print(f"{ratios[-1]:5.2f}  {trial.problem.key}  {solvers}", flush=True)
    if not ratios:
        sys.exit(f"no problem of {options.database} was timed on {card.name}")
    print(
        f"{len(ratios)} of {len(tunings)} problems on {card.name}, and {failures} failed: predicted ÷ tuned is "
        f"{geometric_mean(ratios):.3f} as a geometric mean, {np.percentile(ratios, 95):.3f} at the 95th "
        f"percentile, {max(ratios):.3f} at worst"
    )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
