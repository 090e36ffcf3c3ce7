"""Tune some inputs through the REST service on this machine, and read the winners back from /v1/find.

    python -m benchmarks.farm_smoke INPUT... [--budget SECONDS] [--split]

With --split the API, the compile worker and the evaluate workers are separate commands. The database and
the processes are temporary. The exit status is 0 only if every problem has a measured winner.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks.farm import Farm
from finfarm import Client


def tune(farm: Farm, inputs: list[str], budget: float) -> bool:
    with Client(farm.url) as client:
        began = time.monotonic()
        bodies = [Path(name).read_bytes() if " -" not in name else name for name in inputs]
        started = [client.submit(body, budget=budget) for body in bodies]
        jobs = [client.wait(job.id) for job in started]
        seconds = time.monotonic() - began
        fine = all(job.state == "succeeded" and not job.errors for job in jobs)
        for name, job in zip(inputs, jobs, strict=True):
            print(f"\n{name}: {job.state}, {job.progress.succeeded} of {job.progress.total}")
            for error in job.errors:
                print(f"  error: {error.where}: {error.message}")
            for result in job.results:
                (found,) = client.find(result.command, arch=result.device.arch).results
                best, measured = found.best, found.source == "measured"
                fine &= measured or job.kind == "fin"  # a Fin job may only compile
                winner = f"{best.solver} {best.params}" if best else "none"
                took = f" {best.time_ms * 1000:.1f} µs," if best and best.time_ms else ""
                print(f"  {result.command}\n    {found.device.arch} {found.source}:{took} {winner}")
        print(f"\n{sum(job.progress.total for job in jobs)} problems in {seconds:.1f} s")
        return fine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("inputs", nargs="+", help="files of driver commands or Fin jobs, or quoted commands")
    parser.add_argument("--budget", type=float, default=2, help="seconds a problem")
    parser.add_argument("--split", action="store_true", help="run the workers as separate commands")
    parser.add_argument("--logs", type=Path, help="a folder to keep the processes' logs in")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Farm(Path(folder), worker_timeout_seconds=12) as farm:
        try:
            server = farm.serve(*["--no-worker"] * options.split)
            workers = [
                farm.start("worker", "--role", role) for role in ("compile", "evaluate") * options.split
            ]
            for worker in workers:
                worker.wait_for("worker started")
            fine = tune(farm, options.inputs, options.budget)
            time.sleep(2.1)  # the counters travel with the next heartbeat
            metrics = httpx.get(f"{farm.url}/metrics").text.splitlines()
            print(
                *(line for line in metrics if line.startswith("finfarm") and not line.endswith(" 0.0")),
                sep="\n",
            )
            fine &= {node.stop() for node in [*workers, server]} == {0}
        finally:
            if options.logs:
                shutil.copytree(
                    folder, options.logs, ignore=shutil.ignore_patterns("*.db*"), dirs_exist_ok=True
                )
    print("passed" if fine else "FAILED")
    sys.exit(0 if fine else 1)


if __name__ == "__main__":
    main()
