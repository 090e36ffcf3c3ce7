"""Mutate the built-in kernels on the CPU, and list the wrong mutants that the verifier lets through.

    python -m tests.mutation [--rounds 3] [--size 15] [--seed 0] [--keep FOLDER] [SOLVER…]

A round takes one random plan of each solver and compiles `--size` mutants of it. The exit status is 1 if one
survives for a reason that is not in EXPLAINED.
"""

import argparse
import os
import pickle
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from finfarm.core import TARGETS
from finfarm.solvers import registry
from finfarm.tuning import evaluator_process, verifier
from tests.mutation.forked import failures
from tests.mutation.judge import Judge
from tests.mutation.mutants import Family, compiled, family

NO_DEADLINE = 0  # `failures` sets its own
OUTCOMES = {  # by whether the judge and the verifier find fault
    (True, True): "wrong and rejected",
    (True, False): "wrong and accepted",
    (False, True): "rejected by the verifier alone",
    (False, False): "passed both",
}
EXPLAINED = {  # survivors that change a result within the verifier's rules: patterns of the line and of the fault
    "a norm's sums get another center, which changes only their rounding": (
        r"samples\[|lesser\(a, b\)|Index row = .*PLANE",
        r"are wrong, such as -?\d\S* for -?\d",
    ),
    "an operand is truncated to TF32 where it was rounded, which `--tf32` allows": (
        r"round_to_tf32",
        r"are wrong, such as -?\d\S* for -?\d",
    ),
    "an infinity is multiplied by padding, which gives NaN": ("", r"on inf in .* such as nan for -?\d"),
}


def judged(family: Family) -> list[str]:
    return failures(Judge(family).check, family.objects, [mutant.objects for mutant in family.mutants])


def verified(family: Family) -> list[str]:
    def check(objects):
        evaluator_process.verify(
            "cpu", NO_DEADLINE, family.problem, evaluator_process.Entry(family.plan, objects)
        )

    tools = [_tool(build) for build in verifier.builds(family.problem)]
    evaluator_process.prepare("cpu", NO_DEADLINE, family.problem, tools)
    return failures(check, family.objects, [mutant.objects for mutant in family.mutants])


_tool = cache(partial(compiled, target=TARGETS["cpu"]))


def kept(path: Path, make: Callable[[], object]):
    if not path.exists():
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def explanation(line: str, fault: str) -> str | None:
    known = (
        why
        for why, (edited, found) in EXPLAINED.items()
        if re.search(edited, line) and re.search(found, fault)
    )
    return next(known, None)


def tally(solver: str, seed: int, size: int, folder: Path) -> Counter[str]:
    """Run one plan's mutants, and print those that survive."""
    name = f"{solver}-{seed}-{size}"
    mutants = kept(folder / f"{name}.mutants", lambda: family(solver, seed, size))
    faults = kept(folder / f"{name}.judged", lambda: judged(mutants))
    counts = Counter({"mutants": len(mutants.mutants)})
    for mutant, fault, rejection in zip(mutants.mutants, faults, verified(mutants), strict=True):
        outcome = OUTCOMES[bool(fault), bool(rejection)]
        if fault and not rejection:
            print(f"SURVIVED with the seed {seed}: {mutants}\n{mutant.edit}\n  {fault}")
            if reason := explanation(mutant.edit.before, fault):
                outcome = "accepted for a known reason"
                print(f"  Probably because {reason}.")
        counts[outcome] += 1
    counts.update(mutants.discarded)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("solvers", nargs="*", metavar="SOLVER", help="by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, default=15, help="mutants of each plan")
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="for the mutants and the judge's verdicts, so that a later run repeats only the verifier's part",
    )
    options = parser.parse_args()
    if unknown := set(options.solvers) - set(registry()):
        parser.error(f"unknown solver {min(unknown)}; the solvers are {', '.join(registry())}")

    # On one processor, blocks run in a fixed order, so a race has the same outcome each time.
    processors = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {processors[os.getpid() % len(processors)]})
    total = Counter()
    with (
        tempfile.TemporaryDirectory() as tempfile.tempdir
    ):  # also a device lock that no other process waits for
        folder = options.keep or Path(tempfile.tempdir)
        folder.mkdir(parents=True, exist_ok=True)
        for seed in range(options.seed, options.seed + options.rounds):
            for solver in options.solvers or registry():
                total += (counts := tally(solver, seed, options.size, folder))
                print(f"{solver}, seed {seed}: {_listed(counts)}", flush=True)
    print(f"In all: {_listed(total)}")
    return bool(total["wrong and accepted"])


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {what}" for what, count in counts.most_common())


if __name__ == "__main__":
    sys.exit(main())
