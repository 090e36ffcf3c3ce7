from hashlib import sha256
from pathlib import Path

from sqlalchemy import select

from finfarm.db import Store
from finfarm.db.schema import code_objects
from tests.cli.commands import CONV


def test_compile_writes_and_stores_code_objects_with_no_gpu(finfarm, tmp_path):
    flags = ["--arch", "gfx908:sram-ecc+:xnack-", "--solver", "ConvDirect", "--out", tmp_path / "out"]
    status, report, _ = finfarm("compile", CONV, *flags, "--json")
    [code] = report["results"][0]["kernels"][0]["objects"]
    binary = Path(code["path"]).read_bytes()
    assert (status, code["arch"], code["sha256"]) == (0, "gfx908", sha256(binary).hexdigest())
    assert code["kernels"][0]["registers"] > 0
    with Store() as store, store.engine.connect() as connection:
        assert connection.scalar(select(code_objects.c.binary).filter_by(digest=code["sha256"])) == binary
    assert code["path"] in finfarm("compile", CONV, *flags)[1]


def test_a_failed_compile_is_status_1_with_its_log(finfarm, toys):
    toys["Plain"].cost = "1\n#error planted"
    status, report, err = finfarm("compile", CONV, "--arch", "gfx942", "--solver", "Plain", "--json")
    assert status == 1 and "Plain did not compile" in err
    assert "planted" in report["results"][0]["kernels"][0]["error"]
