import bz2

import pytest

from tests.samples import CONV_KEY

LINE = f"{CONV_KEY}=Gemm:1.5,0,miopenConvolutionFwdAlgoGEMM\n"


def test_import_query_and_export(any_api):
    body = bz2.compress((LINE + "junk\n").encode())
    done = any_api.post("/v1/import", params={"name": "gfx803_36.HIP.fdb.txt.bz2"}, content=body).json()
    assert (done["results"][0]["rows"], done["errors"][0]["where"]) == (1, "gfx803_36.HIP.fdb.txt.bz2:2")
    page = any_api.get(
        "/v1/imported", params={"arch": "gfx803", "problem": CONV_KEY, "solver": "Gemm"}
    ).json()
    assert (page["total"], page["rows"][0]["source"], page["rows"][0]["key"]) == (1, "imported", CONV_KEY)
    assert any_api.get("/v1/imported", params={"kind": "perfdb"}).json() == {
        "rows": [],
        "next": None,
        "total": 0,
    }
    exported = any_api.get("/v1/export", params={"format": "fdb"})
    assert exported.text == LINE and "gfx803_36.HIP.fdb.txt" in exported.headers["content-disposition"]
    assert any_api.get("/v1/export", params={"format": "perfdb"}).status_code == 422


@pytest.mark.parametrize(
    ("query", "body", "where"),
    [({}, LINE, "body"), ({"arch": "gfx"}, LINE, "arch"), ({"arch": "gfx942"}, "a=b", "body:1")],
)
def test_an_unusable_import(api, query, body, where):
    reply = api.post("/v1/import", params=query, content=body)
    assert (reply.status_code, reply.json()["errors"][0]["where"]) == (422, where)


def test_no_request_opens_a_path(api, tmp_path):
    path = tmp_path / "gfx942130.HIP.fdb.txt"
    path.write_text(LINE)
    assert api.post("/v1/import", params={"name": str(path)}, content=str(path)).status_code == 422
    refusal = api.submit([{"steps": ["perf_db_test"], "db_path": str(tmp_path), "cleanup": True}])
    assert refusal.status_code == 422 and "MIOpen's own solvers" in refusal.text
    assert (api.get("/v1/imported").json()["total"], path.read_text()) == (0, LINE)


def test_imported_rows_come_a_page_at_a_time(api):
    api.post("/v1/import", params={"arch": "gfx942"}, content=LINE + LINE.replace("-F=", "-B="))
    first = api.get("/v1/imported", params={"limit": 1}).json()
    last = api.get("/v1/imported", params={"limit": 1, "after": first["next"]}).json()
    assert ([row["key"][-1] for row in first["rows"] + last["rows"]], last["next"]) == (["B", "F"], None)
