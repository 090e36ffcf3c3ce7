"""A database and a bundle as this version stores them, for every later version to open.

python -m tests.compatibility.samples    # on x86-64, at each release
"""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from finfarm import __version__
from finfarm.core import TARGETS
from finfarm.db import Store
from finfarm.tuning.records import Baseline, Measurement, Verdict
from tests.service.conftest import Api

FOLDER = Path(__file__).with_name("released")
CONV = "convfp16 -n 2 -c 4 -H 6 -W 6 -k 4 -y 3 -x 3 -F 1"
BATCH_NORM = "bnorm -n 2 -c 2 -H 4 -W 4 -m 1 --forw 1"
GROUP_NORM = (
    "groupnorm -n 2 -c 4 -H 4 -W 4 -g 2 -m 0 -F 1 --epilogue relu"  # since 0.2.0, with a dynamic winner
)
IMPORTED = "4-8-8-3x3-6-8-8-2-1x1-1x1-1x1-0-NCHW-FP32-F"
BASELINE = Baseline("made up", Measurement(Verdict.OK, 1.5, 0.1))


def write(scratch):
    database, bundle = scratch / "db", scratch / "bundle"

    def run(*words):
        environment = os.environ | {"FINFARM_DB": str(database), "FINFARM_DEVICE": "cpu"}
        subprocess.run([sys.executable, "-m", "finfarm", *words], env=environment, check=True)

    run("tune", CONV, "--budget", "0.001", "--solver", "ConvDirect", "--campaign", "first")
    run("tune", BATCH_NORM, "--budget", "0.001", "--solver", "BatchNormSplit")
    run("tune", GROUP_NORM, "--budget", "0.001", "--solver", "GroupNormSplitDynamic")
    run("campaigns", "--serve", "first")
    run("export", "--format", "bundle", "--out", bundle)
    with Store(database) as store:
        api = Api(store)
        line = f"{IMPORTED}=ConvDirectNaiveConvFwd:2.5,0,miopenConvolutionFwdAlgoDirect\n"
        api.post("/v1/import?name=gfx906_60", content=line).raise_for_status()
        api.add_worker("cpu", TARGETS["cpu"].num_cu, timeout=0)
        api.submit(f"{CONV}\nconv -n 0", budget=0.001, solver="ConvDirect").raise_for_status()
        api.run_tasks("cpu")
        api.submit([{"steps": ["get_solvers"]}]).raise_for_status()
        store.set_baseline(store.tunings("first")[0], BASELINE)

    FOLDER.mkdir(exist_ok=True)
    with closing(sqlite3.connect(database)) as connection:
        (FOLDER / f"{__version__}.sql").write_text("\n".join(connection.iterdump()) + "\n", encoding="utf-8")
    shutil.copy(bundle, FOLDER / f"{__version__}.bundle")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        write(Path(scratch))
