"""Whether repeated tunings of one problem pick equally good winners.

    python -m benchmarks.repeat [INPUT ...] [--budget SECONDS] [--repeats COUNT]

Each tuning starts from nothing: no compile cache, no stored rows and no hints. Then the winners are timed in turns.
"""

import argparse
from collections import Counter

from benchmarks.record import Stopwatch
from finfarm.core import Problem
from finfarm.formats import command, read_inputs
from finfarm.tuning.compiler import CompilePool
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.evaluator_process import Entry
from finfarm.tuning.records import Outcome
from finfarm.tuning.search import search

PROBLEMS = (
    "bnormfp16 -n 256 -c 64 -H 56 -W 56 -m 1 --forw 1 -s 1 -r 1",
    "convfp16 -n 128 -c 256 -H 14 -W 14 -k 256 -y 3 -x 3 -p 1 -q 1 -F 1 --in_layout NHWC --fil_layout NHWC "
    "--out_layout NHWC",
)


def label(outcome: Outcome) -> str:
    return f"{outcome.candidate.solver} {outcome.candidate.params}"


def winner(problem: Problem, pool: CompilePool, evaluator: Evaluator, budget: float) -> Outcome:
    final = {label(outcome): outcome for outcome in search(problem, pool, evaluator, budget=budget)}
    return min((o for o in final.values() if o.measurement.time_ms), key=lambda o: o.measurement.time_ms)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", nargs="*", default=PROBLEMS, help="files or quoted commands")
    parser.add_argument("--budget", type=float, default=1.5, help="seconds of search a tuning")
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    with CompilePool(Stopwatch()) as pool, Evaluator() as evaluator:
        for problem in (request.problem for request in read_inputs(options.inputs).requests):
            evaluator.prepare(problem)
            winners = [winner(problem, pool, evaluator, options.budget) for _ in range(options.repeats)]
            entries = {label(each): Entry(each.candidate.plan, each.objects) for each in winners}
            times = [result.time_ms for result in evaluator.race(problem, list(entries.values()))]
            wins = Counter(map(label, winners))
            for name, time_ms in zip(entries, times, strict=True):
                print(f"  {wins[name]:2} × {1e3 * time_ms:8.2f} µs  {name}")
            print(
                f"{options.repeats} tunings of {options.budget} s on {evaluator.info.name}: the slowest winner is "
                f"{max(times) / min(times) - 1:.1%} behind the fastest: {command(problem)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
