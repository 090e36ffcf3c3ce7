"""Compare two commits' plans and machine code, to show that a refactoring changed neither.

    python -m benchmarks.compare OLD [NEW] [--arch ARCH]... [--every N] [--compile-all]

NEW is the working tree by default. Each solver's default configuration is compared, on every problem of the
benchmark suites. The names of kernels and files do not count. Builds whose code differs in nothing else are not
compiled, unless --compile-all is given. The exit status is 1 if anything differs.
"""

import argparse
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import MISSING, fields, is_dataclass
from io import BytesIO
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

# `snapshot` runs on older commits too, so only modules that every release has are imported.
from finfarm import kernels
from finfarm.backends import compile_source
from finfarm.formats import read_inputs
from finfarm.sdk import Build, Launch, Target
from finfarm.solvers import applicable

ROOT = Path(__file__).resolve().parents[1]
KERNEL = re.compile(r"(\bKERNEL BOUNDS\(.*?\))\s+(?!NAMED?\()(\w+)(?=\()")  # a macro makes those names
REMARK = re.compile(r'("(?:\\.|[^"\\\n])*")|//.*|^#line .*', re.MULTILINE)

Place = tuple[str, str, str]  # arch, problem, solver


def anonymous(source: str) -> tuple[str, list[str]]:
    """The code without comments and with its kernels numbered, and their names."""
    names = []

    def number(match: re.Match) -> str:
        names.append(match[2])
        return f"{match[1]} kernel_{len(names) - 1}"

    lines = KERNEL.sub(number, REMARK.sub(lambda match: match[1] or "", source)).splitlines()
    return "\n".join(filter(None, map(str.strip, lines))), names


def plain(value: object, names: dict[Build, list[str]]) -> object:
    """A plan as built-in types. Fields at their defaults are left out, since a later commit may have more."""
    if isinstance(value, tuple):
        return [plain(each, names) for each in value]
    if not is_dataclass(value):
        return value
    given = [f.name for f in fields(value) if f.default is MISSING or getattr(value, f.name) != f.default]
    found = {name: plain(getattr(value, name), names) for name in given}
    if isinstance(value, Launch):
        numbers = {
            name: number for number, name in enumerate(names[value.build])
        }  # a macro may name a kernel
        found |= {"build": list(names).index(value.build), "kernel": numbers.get(value.kernel, value.kernel)}
    return found


def snapshot(commands: list[str], archs: list[str]) -> dict[Place, tuple[object, list[str]]]:
    """Each default's plan and sources, from whichever finfarm is on the path."""
    found = {}
    for problem in (request.problem for request in read_inputs(commands).requests):
        for target in map(Target.parse, archs):
            for solver in applicable(problem, target):
                plan = solver.plan(problem, target, next(iter(solver.space(problem, target))))
                code = {build: anonymous(kernels.source(build, target)) for build in plan.builds}
                names = {build: its_names for build, (_, its_names) in code.items()}
                sources = [source for source, _ in code.values()]
                found[target.arch, problem.key, solver.name] = plain(plan, names), sources
    return found


def snapshot_of(commit: str | None, commands: list[str], archs: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        if commit:
            archive = subprocess.check_output(["git", "archive", commit, "finfarm"], cwd=ROOT)
            subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        script = (
            f"import pickle, runpy, sys; snapshot = runpy.run_path({__file__!r})['snapshot'];"
            "pickle.dump(snapshot(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)"
        )
        request = pickle.dumps((commands, archs))
        place = folder if commit else ROOT  # `python -c` puts it first on the path
        return pickle.loads(subprocess.check_output([sys.executable, "-c", script], input=request, cwd=place))


def machine_code(source: str, arch: str) -> list[bytes]:
    sections = ELFFile(BytesIO(compile_source(source, Target.parse(arch)).binary)).iter_sections()
    return [section.data() for section in sections if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR]


def verdict(arch: str, old: tuple | None, new: tuple | None, compile_all: bool) -> str:
    if not (old and new):
        return "differs: " + ("no longer applies" if old else "applies now")
    if old[0] != new[0]:
        return "differs: plan"
    pairs = [(a, b) for a, b in zip(old[1], new[1], strict=True) if compile_all or a != b]
    if any(machine_code(a, arch) != machine_code(b, arch) for a, b in pairs):
        return "differs: machine code"
    return "same plan and machine code" if pairs else "same plan and source"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--arch", action="append", help="by default sm_90, gfx942 and gfx1100")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth problem")
    parser.add_argument("--compile-all", action="store_true")
    options = parser.parse_args()
    suites = sorted(ROOT.glob("benchmarks/suites/bench-*.txt"))
    lines = [line for suite in suites for line in suite.read_text().splitlines() if not line.startswith("#")]
    commands, archs = lines[:: options.every], options.arch or ["sm_90", "gfx942", "gfx1100"]
    with ThreadPoolExecutor() as threads:
        old, new = threads.map(
            lambda commit: snapshot_of(commit, commands, archs), (options.old, options.new)
        )
    tally = Counter()
    with ProcessPoolExecutor() as pool:
        jobs = {
            place: pool.submit(verdict, place[0], old.get(place), new.get(place), options.compile_all)
            for place in old | new
        }
        for place, job in jobs.items():
            tally[place[0], job.result()] += 1
            if job.result().startswith("differs"):
                print(*place, job.result(), flush=True)
    for (arch, outcome), count in sorted(tally.items()):
        print(f"{arch}: {count} {outcome}")
    sys.exit(any(outcome.startswith("differs") for _, outcome in tally))


if __name__ == "__main__":
    main()
