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
