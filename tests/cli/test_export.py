from tests.cli.commands import CONV, NOTED
from tests.samples import CONV_KEY

LINE = f"{CONV_KEY}=Gemm:1.5,0,miopenConvolutionFwdAlgoGEMM\n"


def test_import_and_export(finfarm, tmp_path):
    (tmp_path / "my.txt").write_text(LINE + "junk\n")
    assert finfarm("import", "my.txt", "missing.txt")[0] == 2
    status, report, _ = finfarm("import", "my.txt", "--arch", "gfx942", "--json")
    assert (status, report["errors"][0]["where"]) == (1, "my.txt:2")
    assert finfarm("export", "--format", "fdb", "--out", "-")[:2] == (0, LINE)
    assert finfarm("export", "--format", "fdb", "--out", "-", "--source", "measured")[0] == 2
    status, report, _ = finfarm("export", "--format", "fdb", "--out", "new/", "--json")
    assert (status, report) == (
        0,
        {"results": [{"file": "new/gfx942130.HIP.fdb.txt", "rows": 1}], "errors": []},
    )
    assert (tmp_path / report["results"][0]["file"]).read_text() == LINE
    assert finfarm("export", "--format", "fdb", "--out", "-", "--json")[0] == 2


def test_a_bundle_names_the_problems_that_it_lacks(finfarm, card):
    finfarm("tune", CONV)
    status, report, _ = finfarm("export", "--format", "bundle", "--out", ".", CONV, NOTED, "--json")
    assert (status, report["results"]) == (1, [{"file": "gfx942.bundle", "rows": 1}])
    assert [error["where"] for error in report["errors"]] == [NOTED]


def test_the_user_databases_of_several_nodes_merge_into_the_file_that_miopen_reads(finfarm, card, tmp_path):
    name, other = "gfx115128.HIP.3_5_1_abc.ufdb.txt", LINE.replace("4-8-8", "8-8-8")
    ours = LINE.replace("Gemm", "Plain")
    for folder, text in {"a": LINE, "b": other + ours, "home": "unknown-key=A:1\n"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text(text)
    finfarm("import", f"a/{name}", f"b/{name}")
    assert finfarm("export", "--format", "fdb", "--out", "home", "--user-db")[0] == 0
    assert [(path.name, path.read_text()) for path in (tmp_path / "home").iterdir()] == [
        (name, "unknown-key=A:1\n" + LINE + other)
    ]
    report = finfarm("export", "--format", "fdb", "--out", "new", "--miopen-version", "3.6.0_", "--json")[1]
    assert [each["file"] for each in report["results"]] == [
        f"new/{base}.HIP.3_6_0_.ufdb.txt" for base in ("gfx115128", "gfx1151_20")
    ]
    finfarm("export", "--format", "fdb", "--out", "system/")
    assert (tmp_path / "system/gfx115128.HIP.fdb.txt").exists()


def test_a_user_database_needs_miopens_version(finfarm, tmp_path):
    (tmp_path / "gfx942130.HIP.fdb.txt").write_text(LINE)
    finfarm("import", "gfx942130.HIP.fdb.txt")
    for flags in (["--user-db"], ["--miopen-version", "../x"]):
        status, _, err = finfarm("export", "--format", "fdb", "--out", "home", *flags)
        assert status == 2 and "version" in err and not (tmp_path / "home").exists()
