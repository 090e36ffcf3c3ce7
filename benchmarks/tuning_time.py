"""How long it takes to tune a model, and how good the winners are.

    python -m benchmarks.tuning_time [least] [default] [large] [--every N] [--against WINNERS]

Each case is one `finfarm tune` in a new process, with an empty database and empty compile caches. Its
winners are then timed in turns with the winning configurations in WINNERS, for the problems that the file has.

The model is ResNet-50 at batch 128, in fp16 and channels-last. PyTorch's files should be in the page cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from finfarm.formats import command, read_inputs
from finfarm.jobs.find.neighbours import SHIPPED
from finfarm.jobs.tune.workload import LEAST_BUDGET
from finfarm.solvers import configurations, registry
from finfarm.tuning.compiler import CompilePool, FolderCache
from finfarm.tuning.evaluator import Evaluator
from finfarm.tuning.evaluator_process import Entry

MODEL = Path(__file__).parent / "suites" / "resnet50-training.txt"
LARGE = (
    "convfp16 -n 1 -c 128 -H 1024 -W 1024 -k 128 -y 3 -x 3 -p 1 -q 1 -F 1 "
    "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
)


def resident_bytes(root: int) -> int:
    """Of a process and its children. Pages that they share count for each."""
    total = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            fields = stat.read_text().rpartition(")")[2].split()
            if root in (int(stat.parent.name), int(fields[1])):
                total += int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    return total


def tune(name: str, commands: Sequence[str], folder: Path, *flags: str) -> list[dict[str, Any]]:
    line = [sys.executable, "-m", "finfarm", "tune", *commands, "--json", *flags]
    environment = os.environ | {
        "CUDA_CACHE_PATH": str(folder / "cuda"),
        "FINFARM_CACHE": str(folder),
        "FINFARM_DB": str(folder / "finfarm.db"),
    }
    began, peak = time.monotonic(), 0
    with (folder / "report.json").open("w") as out, (folder / "log").open("w") as log:
        process = subprocess.Popen(line, env=environment, stdout=out, stderr=log)
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.2)
    seconds = time.monotonic() - began
    if process.returncode:
        print((folder / "log").read_text()[-2000:])
    results: list[dict[str, Any]] = json.loads((folder / "report.json").read_text())["results"]
    candidates = [each for result in results for each in result["candidates"]]
    failed = [each for each in candidates if each["verdict"] not in ("ok", "pruned")]
    print(
        f"{name}: {seconds:.1f} s for {len(results)} problems on {results[0]['device']['name']}, "
        f"{peak / 1e9:.1f} GB of host memory; {len(candidates)} candidates, {len(failed)} failed",
        *(f"  {each['solver']} {each['params']}: {each['evidence'][:200]}" for each in failed[:10]),
        sep="\n",
        flush=True,
    )
    return results


def compare(tuned: dict[str, list[dict[str, Any]]], against: Path, cache: Path) -> None:
    """Race each case's winner and the file's."""
    others = {key: ranking[0][:2] for _, key, ranking, _ in map(json.loads, against.read_text().splitlines())}
    ratios: dict[str, list[float]] = {name: [] for name in tuned}
    with CompilePool(FolderCache(cache / "objects")) as pool, Evaluator() as evaluator:
        target, races = evaluator.info.target, []
        for results in zip(*tuned.values(), strict=True):
            if (other := others.get(results[0]["key"])) and all(result["best"] for result in results):
                problem = read_inputs([results[0]["command"]]).requests[0].problem
                if other[1] not in configurations(registry()[other[0]], problem, target):
                    print(f"  left out, since {other} is no longer valid: {problem.key}")
                    continue
                kernels = [other, *((each["best"]["solver"], each["best"]["params"]) for each in results)]
                plans = [registry()[solver].plan(problem, target, params) for solver, params in kernels]
                races.append((problem, plans))
                for build in (build for plan in plans for build in plan.builds):
                    pool.submit(build, target)
        for problem, plans in races:
            distinct = list(dict.fromkeys(plans))
            times = {plans[0]: 1.0}
            if len(distinct) > 1:
                found = evaluator.race(
                    problem, [Entry(plan, pool.compile(plan, target)) for plan in distinct]
                )
                times = {
                    plan: each.time_ms or float("nan") for plan, each in zip(distinct, found, strict=True)
                }
            for name, plan in zip(tuned, plans[1:], strict=True):
                ratios[name].append(times[plan] / times[plans[0]])
    for name, each in ratios.items():
        if each:
            print(
                f"{name}: {geometric_mean(each):.3f} of the time of the winners in {against.name}, "
                f"{max(each):.3f} at worst, over {len(each)} problems"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["large", "least", "default"])
    parser.add_argument("--every", type=int, default=1, help="take every Nth of the model's problems")
    parser.add_argument("--against", type=Path, default=SHIPPED, help="by default the shipped winners")
    options = parser.parse_args()
    model = [command(request.problem) for request in read_inputs([str(MODEL)]).requests][:: options.every]
    least = ("--budget", str(LEAST_BUDGET))
    cases = {
        "large": ([LARGE], least),
        "least": (model, (*least, "--baseline")),
        "default": (model, ("--baseline",)),
    }
    if unknown := set(options.cases) - set(cases):
        parser.error(f"the cases are {', '.join(cases)}, not {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as root:
        tuned = {}
        for name in options.cases:
            (folder := Path(root, name)).mkdir()
            tuned[name] = tune(name, cases[name][0], folder, *cases[name][1])
        tuned.pop("large", None)
        compare(tuned, options.against, folder)


if __name__ == "__main__":
    main()
