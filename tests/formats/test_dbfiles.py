import bz2
import io
import sqlite3
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finfarm.core import TARGETS, RefusedError
from finfarm.formats import Fault, dbfiles
from finfarm.formats.chips import Chip, chip_for
from finfarm.formats.dbtext import Line
from finfarm.operations.fields import PERF_COLUMNS
from tests.samples import CONV_KEY, quick

GEMM = "miopenConvolutionFwdAlgoGEMM"
GOOD = f"{CONV_KEY}=Gemm<3-2>:0.5,16,{GEMM}"
PERF_KEY = "2x4x8x8x1x3x3x1x6x2x1x1x0x1x1x0x1x1x0x0x1xNCHWxFP32xF"


def read(data, name="gfx90a6e.txt", **chip):
    stream = io.BufferedReader(io.BytesIO(data.encode() if isinstance(data, str) else data))
    found = list(dbfiles.read_database(stream, name, **chip))
    return [each for each in found if isinstance(each, Line)], [e for e in found if isinstance(e, Fault)]


def sqlite_file(script):
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(script)
        return database.serialize()


CONFIG = f"""
    CREATE TABLE config (id INTEGER PRIMARY KEY, {", ".join(PERF_COLUMNS)});
    INSERT INTO config VALUES (1, {", ".join(map(repr, PERF_KEY.split("x")))});
"""


@pytest.mark.parametrize(
    "data",
    [
        GOOD,
        f"\ufeff# tuned in May\r\n\r\n {GOOD}; \r\n",
        f"{CONV_KEY}={GEMM}:Gemm<3-2>,0.5,16,rocBlas,<unused>",
        f"{GOOD};Gemm<3-2>:0.7,0,{GEMM}",
        bz2.compress(GOOD.encode()),
        bz2.compress(f"{GOOD}\r\n".encode("utf-16")),
    ],
)
def test_a_find_db(data):
    assert read(data) == ([Line("fdb", Chip("gfx90a", 110), CONV_KEY, {"Gemm<3-2>": f"0.5,16,{GEMM}"})], [])


@pytest.mark.parametrize("key", [CONV_KEY, PERF_KEY])
def test_a_perf_db_value_is_opaque(key):
    text = f"{key}=A:1,2;B:ck::Op<64, 32>:x=1"
    (line,), faults = read(text)
    assert (line.kind, line.values["B"], str(line), faults) == ("perfdb", "ck::Op<64, 32>:x=1", text, [])


def test_bad_rows_are_reported_once_by_line_and_good_ones_kept():
    bad = [f"=A:1,0,{GEMM}", f"4-8=A:1,0,{GEMM}", f"{GOOD};A:0,0,{GEMM};B:-1,0,{GEMM};C:nan,0,{GEMM}"]
    lines, faults = read("\n".join([*bad, f"{CONV_KEY}=", GOOD, GOOD[:-3]]), "gfx90a6e")
    assert list(map(str, lines)) == [GOOD, GOOD]
    assert [fault.where for fault in faults] == [f"gfx90a6e:{number}" for number in (1, 2, 3, 4, 6)]
    for fault, cause in zip(
        faults, ["no key", "malformed key", "time of -1", "no values", "cut off"], strict=True
    ):
        assert cause in fault.message


def test_a_csv_file_that_another_program_saved():
    text = f"Solver,Key,Time Ms,Workspace,Algorithm,Num Cu,Arch\nGemm<3-2>,{CONV_KEY},0.5,16.0,{GEMM},110,gfx90a\n"
    assert read(text) == read(text.encode("utf-16")) == read(GOOD)


def test_an_sqlite_perf_db():
    data = sqlite_file(f"""{CONFIG}
        CREATE TABLE perf_db (id INTEGER PRIMARY KEY, solver, config, params);
        INSERT INTO perf_db VALUES (1, 'A', 1, '1,2'), (2, 'B', 9, '3'), (3, 'C', 1, 'a;b');""")
    lines, faults = read(bz2.compress(data), "gfx906_60.db")
    assert list(map(str, lines)) == [f"{PERF_KEY}=A:1,2"]
    assert [fault.where for fault in faults] == [f"gfx906_60.db: perf_db row {row}" for row in (2, 3)]


def test_the_earliest_perf_db_names_the_chip_in_each_row():
    data = sqlite_file(f"""{CONFIG}
        CREATE TABLE perf_db (id INTEGER PRIMARY KEY, solver, config, params, arch, num_cu);
        INSERT INTO perf_db VALUES (1, 'A', 1, '1', 'gfx803', 36), (2, 'A', 1, '2', 'gfx900', 64);""")
    assert [line.chip for line in read(data, "miopen.db")[0]] == [("gfx803", 36), ("gfx900", 64)]
    assert [line.values for line in read(data, "miopen.db", arch="gfx900")[0]] == [{"A": "2"}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (sqlite_file("CREATE TABLE kern_db (id)"), "compiled kernels"),
        (sqlite_file(f"{CONFIG} CREATE VIEW perf_db AS SELECT 1"), "not a perf-db"),
        (sqlite_file(f"{CONFIG} CREATE TABLE perf_db (id)"), "no such column"),
        (sqlite_file(CONFIG).replace(b"CREATE TABLE", b"CREATE T\xd1BLE"), "cannot be read"),
        (bz2.compress(GOOD.encode())[:-5], "cannot be read"),
        (bz2.compress(b"=" * 200_000), "at most"),
        (b"MIOpenDriver conv -n 1", "not a find-db"),
    ],
    ids=["kernels", "view", "columns", "schema", "cut", "large", "commands"],
)
def test_an_unusable_file(data, cause, monkeypatch):
    monkeypatch.setattr(dbfiles, "MAX_DATABASE", 100_000)
    with pytest.raises(RefusedError, match=cause):
        read(data)


@pytest.mark.parametrize(
    ("name", "arch", "chip"),
    [
        ("gfx942130.HIP.3_5_2_9d056e8e328.ufdb.txt", None, ("gfx942", 304)),
        ("old_gfx90a_xnack68.HIP.fdb.txt.bz2", None, ("gfx90a", 104)),
        ("gfx803_36_1.1.0.udb", None, ("gfx803", 36)),
        ("gfx90a68.db", "GFX90A:xnack-", ("gfx90a", 104)),
        ("gfx90a68.db", "gfx942", ("gfx942", 304)),
        ("gfx115128.HIP.fdb.txt", None, ("gfx1151", 20)),
        ("gfx1103c.HIP.3_5_1_.ufdb.txt", None, ("gfx1103", 6)),
        ("gfx120140.db.txt", None, ("gfx1201", 32)),
        ("gfx1100_48.db.txt", None, ("gfx1100", 48)),
        ("gfx1151_40.db.txt", None, ("gfx1151", 20)),
    ],
)
def test_the_chip(name, arch, chip):
    assert chip_for(name, arch, None) == chip


def test_every_chip_survives_its_file_name():
    for arch, target in TARGETS.items():
        sizes = (1, target.num_cu) if arch.startswith("gfx1") else (1, 64, 65, 132, 304, 4096)
        for chip in (Chip(arch, num_cu) for num_cu in sizes):
            assert {chip_for(f"{base}.HIP.fdb.txt", None, None) for base in chip.bases} == {chip}


@pytest.mark.parametrize(("name", "arch"), [("my.db", None), ("gfx803.db", None), ("gfx906_60", "gfx")])
def test_an_unknown_chip(name, arch):
    with pytest.raises(RefusedError):
        chip_for(name, arch, None)


@quick
@given(st.integers(0, len(GOOD)), st.integers(0, 3), st.sampled_from([*";:,=-.e\0é\n", ""]))
def test_what_is_kept_of_a_damaged_line_reads_back_the_same(at, cut, junk):
    lines = []
    with suppress(RefusedError):
        lines, _ = read(f"{GOOD}\n{GOOD[:at]}{junk}{GOOD[at + cut :]}")
    for line in lines:
        assert read(str(line)) == ([line], [])


def test_the_arch_chooses_among_the_rows_of_a_csv_file():
    rows = (
        f"{chip},{CONV_KEY},Gemm<3-2>,0.5,16,{GEMM}\n" for chip in ("gfx90a,110", "gfx90a,104", "gfx942,110")
    )
    text = "arch,num_cu,key,solver,time_ms,workspace,algorithm\n" + "".join(rows)
    assert read(text, arch="gfx90a", num_cu=110) == read(GOOD)
