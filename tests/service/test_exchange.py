"""Fin's steps, imports and exports over REST."""

import bz2
from base64 import b64decode, b64encode
from hashlib import md5

import pytest

from finfarm.problems import TARGETS
from tests.samples import BNORM_CONFIG, CONV_KEY, job

LINE = f"{CONV_KEY}=Gemm:1.5,0,miopenConvolutionFwdAlgoGEMM\n"
CPU = {"arch": "cpu", "num_cu": TARGETS["cpu"].num_cu, "config": BNORM_CONFIG, "direction": 2}


def outputs(api, *jobs, **query):
    accepted = api.submit(list(jobs), **query)
    assert accepted.status_code == 202, accepted.text
    api.run_tasks(), api.run_tasks("cpu")
    return api.get(f"/v1/jobs/{accepted.json()['id']}/fin").json()[1:]


def test_import_query_and_export(any_api):
    body = bz2.compress((LINE + "junk\n").encode())
    done = any_api.post("/v1/import", params={"name": "gfx803_36.HIP.fdb.txt.bz2"}, content=body).json()
    assert (done["results"][0]["rows"], done["errors"][0]["where"]) == (1, "gfx803_36.HIP.fdb.txt.bz2:2")
    page = any_api.get(
        "/v1/imported", params={"arch": "gfx803", "problem": CONV_KEY, "solver": "Gemm"}
    ).json()
    assert (page["total"], page["rows"][0]["source"], page["rows"][0]["key"]) == (1, "imported", CONV_KEY)
    assert any_api.get("/v1/imported", params={"kind": "perfdb"}).json() == {"total": 0, "rows": []}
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


@pytest.mark.parametrize("kind", ["find", pytest.param("perf", marks=pytest.mark.slow)])
def test_the_service_runs_only_the_bytes_that_it_built(api, kind):
    api.add_worker("cpu", CPU["num_cu"])
    solvers, applies = outputs(api, {"steps": ["get_solvers"]}, job(**CPU))
    name = applies["applicable_solvers"][0]
    assert name in {each["name"] for each in solvers["all_solvers"]}
    key = f"miopen_{kind}_compile_result"
    (compiled,) = outputs(api, job(f"miopen_{kind}_compile", solvers=[name], **CPU))
    objects = compiled[key][0]["kernel_objects"]

    binary = bz2.decompress(b64decode(objects[0]["blob"])) + b"\0"  # it would load, and give the right result
    blob = {"blob": b64encode(bz2.compress(binary)).decode(), "md5_sum": md5(binary).hexdigest()}
    changed = objects[0] | blob | {"uncompressed_size": len(binary)}
    steps = ("alloc_buf", "fill_buf", f"miopen_{kind}_eval", "copy_buf_from_device")
    honest, altered, old = outputs(
        api,
        *(
            job(*steps, **CPU, **{key: [{"solver_name": name, "kernel_objects": each}]})
            for each in (objects, [changed])
        ),
        job("miopen_find", solvers=[name], **CPU),
    )
    assert honest[f"miopen_{kind}_eval_result"][0]["time"] > 0 and old["miopen_find_result"][0]["time"] > 0
    assert "not loaded" in altered["error"]
