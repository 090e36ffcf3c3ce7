"""A database and a bundle as this version stores them, for every later version to open.

python -m tests.compatibility.samples    # on x86-64, at each release
"""

import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi.testclient import TestClient

from finfarm import __version__
from finfarm.db import Store
from finfarm.service.app import create_app
from finfarm.service.settings import Settings

FOLDER = Path(__file__).with_name("released")
CONV = "convfp16 -n 2 -c 4 -H 6 -W 6 -k 4 -y 3 -x 3 -F 1"
BATCH_NORM = "bnorm -n 2 -c 2 -H 4 -W 4 -m 1 --forw 1"
IMPORTED = "4-8-8-3x3-6-8-8-2-1x1-1x1-1x1-0-NCHW-FP32-F"


def write(scratch):
    database, bundle = scratch / "db", scratch / "bundle"

    def run(*words):
        environment = os.environ | {"FINFARM_DB": str(database), "FINFARM_DEVICE": "cpu"}
        subprocess.run([sys.executable, "-m", "finfarm", *words], env=environment, check=True)

    run("tune", CONV, "--budget", "0.001", "--solver", "ConvDirect", "--campaign", "first")
    run("tune", BATCH_NORM, "--budget", "0.001", "--solver", "BatchNormSplit")
    run("campaigns", "--serve", "first")
    run("export", "--format", "bundle", "--out", bundle)
    with Store(database) as store:
        api = TestClient(create_app(store, Settings()), base_url="http://127.0.0.1")
        line = f"{IMPORTED}=ConvDirectNaiveConvFwd:2.5,0,miopenConvolutionFwdAlgoDirect\n"
        api.post("/v1/import?name=gfx906_60", content=line).raise_for_status()
        api.post("/v1/jobs", json=[{"steps": ["get_solvers"]}]).raise_for_status()
        with store.engine.connect() as connection:
            connection.exec_driver_sql("VACUUM INTO ?", (str(scratch / "whole"),))

    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{__version__}.db.xz").write_bytes(lzma.compress((scratch / "whole").read_bytes()))
    shutil.copy(bundle, FOLDER / f"{__version__}.bundle")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        write(Path(scratch))
