"""How fast, and in how much memory, a 1 GB log is read and a 200,000-line find-db is imported.

    python benchmarks/inputs.py [--log-bytes N] [--lines N]

Both files are generated in a temporary folder. Each figure is of one whole `finfarm` process, start included.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SOLVERS = {
    "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC": "ImplicitGEMM",
    "ConvHipImplicitGemmGroupFwdXdlops": "ImplicitGEMM",
    "ConvBinWinogradRxSf2x3g1": "Winograd",
    "ConvBinWinogradRxSf3x2": "Winograd",
    "ConvDirectNaiveConvFwd": "Direct",
    "GemmFwdRest": "GEMM",
}


def write_log(path: Path, nbytes: int) -> int:
    """600 distinct convolutions, each line with its own prefix, among other output. Gives the calls."""
    commands = [
        f"./bin/MIOpenDriver convfp16 -n 64 -c {c} -H 28 -W 28 -k 64 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 "
        f"-m conv -g 1 -F {bit} -t 1"
        for c in range(1, 201)
        for bit in (1, 2, 4)
    ]
    calls = 0
    with path.open("w") as log:
        while log.tell() < nbytes:
            for command in commands:
                calls += 1
                log.write(f"[rank0] {calls / 1000:.3f} MIOpen(HIP): Command [LogCmdConvolution] {command}\n")
                if calls % 3 == 0:
                    log.write(f"step {calls} - loss: {1 / calls:.6f} - 512 images/s\n")
    return calls


def write_find_db(path: Path, lines: int) -> None:
    """Distinct keys in no order, each with six solvers."""
    rng = random.Random(0)
    with path.open("w") as database:
        for number in rng.sample(range(lines), lines):
            c, k = divmod(number, 500)
            items = ";".join(
                f"{solver}:{rng.uniform(0.01, 9):.6g},{rng.randrange(10**8)},miopenConvolutionFwdAlgo{kind}"
                for solver, kind in SOLVERS.items()
            )
            database.write(f"{c + 1}-28-28-3x3-{k + 1}-28-28-64-1x1-1x1-1x1-0-NCHW-FP16-F={items}\n")


def measure(title: str, *arguments: object) -> list[dict]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "finfarm", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed")
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{title}: {wall:.1f} s ({cpu:.1f} s of CPU), {usage.ru_maxrss * 1024 / 1e6:.0f} MB")
    return json.loads(output)["results"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--log-bytes", type=int, default=10**9)
    parser.add_argument("--lines", type=int, default=200_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log, find_db, store = (
            Path(folder, name) for name in ("app.log", "gfx942130.HIP.fdb.txt", "store.db")
        )
        calls = write_log(log, options.log_bytes)
        problems = measure(f"a log of {log.stat().st_size / 1e9:.2f} GB, {calls} calls", "problems", log)
        assert sum(problem["count"] for problem in problems) == calls

        write_find_db(find_db, options.lines)
        title = f"a find-db of {options.lines} lines, {find_db.stat().st_size / 1e6:.0f} MB"
        for which, changed in (("first", options.lines), ("second", 0)):
            (done,) = measure(f"{title}, {which} import", "import", find_db, "--db", store)
            assert (done["rows"], done["changed"]) == (len(SOLVERS) * options.lines, changed)


if __name__ == "__main__":
    main()
