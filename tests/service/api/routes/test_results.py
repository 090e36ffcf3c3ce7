import json

import pytest
from sqlalchemy import update

from benchmarks.made_up_rows import fill
from finfarm.cli import main
from finfarm.core import TARGETS
from finfarm.db.schema import perf_db, problems

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1"
BACKWARD = "bnorm -n 4 -c 8 -H 6 -W 6 -m 1 --forw 0 -b 1 -r 1"


def test_a_tuned_problem_is_found_and_listed(any_api):
    api = any_api
    api.add_worker("cpu", TARGETS["cpu"].num_cu)
    assert api.get("/v1/find", params={"problem": CONV}).json()["results"][0]["source"] == "predicted"
    job = api.submit(f"{CONV}\n{CONV}", budget=0.01, solver="convdirect").json()
    api.run_tasks("cpu")

    (result,) = api.get(f"/v1/jobs/{job['id']}").json()["results"]
    assert (result["count"], result["source"], result["best"]["solver"]) == (2, "measured", "ConvDirect")
    assert api.get(f"/v1/jobs/{job['id']}", params={"after": 1}).json()["results"] == []
    assert api.get(f"/v1/jobs/{job['id']}/fin").status_code == 409
    for spelling in (CONV, result["key"], result["command"]):
        assert (
            api.get("/v1/find", params={"problem": spelling}).json()["results"][0]["best"] == result["best"]
        )

    def rows(table, **query):
        found, query = [], query | {"limit": 1, "after": 0}
        while query["after"] is not None:
            page = api.get(f"/v1/{table}", params=query).json()
            found, query["after"] = found + page["rows"], page["next"]
        return found

    assert len(rows("perf-db", problem=CONV, arch="CPU", solver="convdirect")) == len(result["candidates"])
    (leader,) = rows("find-db")
    assert (leader["rank"], leader["time_ms"], leader["stale"]) == (1, result["best"]["time_ms"], False)
    assert leader["dynamic"] is False
    for query in (
        {"problem": BACKWARD},
        {"arch": "gfx942"},
        {"num_cu": 4096},
        {"solver": "Gone"},
        {"verdict": "crashed"},
    ):
        assert rows("perf-db", **query) == []

    with api.store.write() as connection:
        connection.execute(update(perf_db).values(fingerprint="of an older kernel"))
    assert rows("find-db")[0]["stale"]
    with type(api)(api.store) as upgraded:
        assert (
            upgraded.get("/v1/find", params={"problem": CONV}).json()["results"][0]["source"] == "predicted"
        )


def test_find_answers_for_any_target_with_no_worker(api):
    query = {"problem": "conv -n 2 -c 4 -H 6 -W 6 -k 4", "arch": "gfx942", "num_cu": 228, "max_workspace": 0}
    results = api.get("/v1/find", params=query).json()["results"]
    assert [(r["device"]["num_cu"], r["best"]["workspace"]) for r in results] == [(228, 0)] * 3
    for query, field in [
        ({"problem": CONV}, "arch"),
        ({"problem": "/etc/passwd", "arch": "cpu"}, "problem"),
        ({"problem": CONV, "arch": "cpu", "num_cu": 0}, "num_cu"),
        ({"problem": CONV, "arch": "cpu", "determinstic": True}, "determinstic"),
    ]:
        response = api.get("/v1/find", params=query)
        assert (response.status_code, response.json()["errors"][0]["where"]) == (422, field)


def test_the_find_db_is_searched_by_words_and_paged_both_ways(any_api):
    small, large = "convfp16 -n 2 -c 4 -H 14 -W 14 -k 4 -F 1", "conv -n 2 -c 4 -H 28 -W 28 -k 4 -F 2"
    fill(any_api.store, [small, large], TARGETS["gfx942"])

    def page(**query):
        return any_api.get("/v1/find-db", params=query).json()

    everything = page()["rows"]
    first = [row for row in everything if "-14-14-" in row["key"]]
    for words in (
        "14",
        "14x14",
        "14×14",
        "FP16",
        "forward,  fp16",
        small,
        first[0]["key"],
        first[0]["description"],
    ):
        assert page(q=words)["rows"] == first, words
    assert [row["solver"] for row in page(q="direct")["rows"]] == ["ConvDirect"] * 2
    assert len(page(q="Direct 28x28")["rows"]) == 1
    assert page(q="%")["rows"] == page(q="'; --")["rows"] == page(q="14 28")["rows"] == []

    start = page(limit=2)
    second = page(limit=2, after=start["next"])
    assert (start["previous"], start["rows"] + second["rows"]) == (None, everything[:4])
    assert page(limit=2, before=second["previous"]) == start
    assert page(limit=2, before=page(limit=2, after=second["next"])["previous"]) == second


def test_the_rows_of_an_operation_that_is_not_installed_are_listed(api):
    fill(api.store, [CONV], TARGETS["gfx942"])
    with api.store.write() as connection:
        stored = connection.execute(problems.select()).one().definition
        names = {"key": "gone-7", "command": "gone --size 7"}
        definition = stored | names | {"operation": "gone", "description": "gone, size 7"}
        connection.execute(update(problems).values(definition=definition, **names))
    for query in ({}, {"q": "size"}, {"problem": "gone --size 7"}, {"problem": "gone-7"}):
        rows = api.get("/v1/find-db", params=query).json()["rows"]
        assert {(row["description"], row["stale"]) for row in rows} == {("gone, size 7", True)}
    for form in ("csv", "bundle"):
        assert "gone is not installed" in api.get("/v1/export", params={"format": form}).text
    fill(api.store, [BACKWARD], TARGETS["gfx942"])
    assert api.get("/v1/export", params={"format": "csv"}).headers["Finfarm-Left-Out"] == "1"


def test_solvers_that_decline_say_why(api):
    (survey,) = api.get("/v1/applicability", params={"problem": CONV, "arch": "gfx942"}).json()["results"]
    reasons = {each["solver"]: each["reason"] for each in survey["solvers"]}
    assert reasons["ConvDirect"] is None and any(reasons.values())


def test_the_catalogues(api):
    assert [target["arch"] for target in api.get("/v1/targets").json()["targets"]] == list(TARGETS)
    solvers = {each["name"]: each for each in api.get("/v1/solvers").json()["solvers"]}
    assert (solvers["ConvDirect"]["operation"], solvers["ConvDirect"]["algorithm"]) == (
        "convolution",
        "Direct",
    )


def test_the_solvers_are_listed_as_on_the_command_line(api, capsys):
    with pytest.raises(SystemExit):
        main(["solvers", "--json"])
    assert api.get("/v1/solvers").json() == json.loads(capsys.readouterr().out)
