import csv
import io

import pytest

from finfarm.core import RefusedError
from finfarm.db import Store
from finfarm.formats import Request, parse_problem
from finfarm.jobs.exchange import imports
from finfarm.jobs.exchange.exports import Export
from finfarm.jobs.exchange.selection import Selection
from finfarm.jobs.find.lookup import find
from finfarm.solvers import applicable, registry
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict
from tests.jobs.miopen import FDB, PERFDB, PROBLEM, dump, load
from tests.samples import corpus


def measure(store, device, problem, *times):
    """Made-up times for one solver's first configurations."""
    solver, tuning = applicable(problem, device.target)[0], store.tuning(problem, device)
    for params, time_ms in zip(solver.space(problem, device.target), times, strict=False):
        candidate = Candidate(solver.name, params, solver.plan(problem, device.target, params))
        store.record(tuning, Outcome(candidate, Measurement(Verdict.OK, time_ms)))
    return solver


@pytest.mark.parametrize("form", ["fdb", "perfdb", "csv"])
def test_export_then_import_loses_nothing(store, evaluator, form, tmp_path):
    chip = {"arch": "cpu", "num_cu": evaluator.info.target.num_cu}
    load(store, FDB, **chip), load(store, PERFDB, **chip)
    sharing_a_perf_key = ["conv -H 9 -u 2 -F 2", "conv -H 10 -u 2 -F 2"]
    commands = ["bnorm -m 1", "groupnorm -m 1", *sharing_a_perf_key]
    problems = [PROBLEM, *(parse_problem(text)[0].problem for text in commands)]
    solvers = [measure(store, evaluator.info, problem, 0.3, 0.1 + 0.2, 1 / 7) for problem in problems]
    ((path, rows),) = Export(store, Selection()).save(form, f"{tmp_path}/out/").items()
    with Store(tmp_path / "other.db") as other, path.open("rb") as stream:
        done = imports.import_database(other, stream, path.name)
        assert not done.errors and done.results[0].rows >= rows
        kind = "fdb" if form == "csv" else form  # a CSV file has find-db keys
        assert sorted(dump(other, kind).splitlines()) == sorted(dump(store, kind).splitlines())
        for problem, solver in zip(problems, solvers, strict=True):
            request = Request(problem, target=evaluator.info.target)
            best = find(store, request).best
            (back,) = (each for each in find(other, request).candidates if each.solver == solver.name)
            assert back.time_ms == (None if form == "perfdb" else best.time_ms)
            assert back.params == (
                "" if form == "fdb" else ",".join(str(v) for _, v in sorted(best.params.items()))
            )


def test_stale_rows_are_not_exported(store, evaluator, monkeypatch):
    solver = measure(store, evaluator.info, PROBLEM, 0.5)
    assert solver.name in dump(store, "fdb")
    monkeypatch.delitem(registry(), solver.name)
    with pytest.raises(RefusedError, match="no results"):
        dump(store, "fdb")


@pytest.mark.parametrize("narrowed", [{"campaign": "typo"}, {"model": "typo"}])
def test_imported_rows_belong_to_no_campaign_or_model(store, narrowed):
    load(store, FDB)
    with pytest.raises(RefusedError, match=r"no results to export with (campaign|model) 'typo'"):
        dump(store, "csv", **narrowed)


def test_a_spreadsheet_sees_no_formula(store, tmp_path):
    load(store, PERFDB)
    text = dump(store, "csv")
    assert [row["params"] for row in csv.DictReader(io.StringIO(text))] == ["'-1,2", "'=SUM(A1)"]
    csv.writer(saved := io.StringIO(), delimiter=";").writerows([["Results"], *csv.reader(io.StringIO(text))])
    with Store(tmp_path / "other.db") as other:
        assert not load(other, saved.getvalue(), "saved.csv").errors
        assert dump(other, "perfdb") == PERFDB


def test_a_text_database_is_for_one_chip(store, tmp_path):
    load(store, FDB), load(store, FDB, "gfx803_36")
    with pytest.raises(RefusedError, match="gfx803 with 36 CUs, gfx942 with 304 CUs"):
        Export(store, Selection()).save("fdb", str(tmp_path / "all.txt"))
    assert not (tmp_path / "all.txt").exists()
    assert list(Export(store, Selection()).save("fdb", str(tmp_path / "gfx803_36.fdb.txt.bz2")).values()) == [
        2
    ]


@pytest.mark.slow
def test_the_corpus_survives_import_and_export(store, tmp_path):
    for path in corpus("*db/*"):
        with path.open("rb") as stream:
            assert imports.import_database(store, stream, path.name).results
    for forms in (["fdb", "perfdb"], ["csv"]):
        with Store(tmp_path / f"{forms[0]}.db") as other:
            for path in (
                path for form in forms for path in Export(store, Selection()).save(form, f"{tmp_path}/out/")
            ):
                with path.open("rb") as stream:
                    assert not imports.import_database(other, stream, path.name).errors
            for chip in store.imported.chips():
                before, after = (
                    {(e.kind, e.key): e.values for e in s.imported.lines(chip)} for s in (store, other)
                )
                assert before == after
    exported = {
        line.partition("=")[0]
        for path in tmp_path.glob("out/*.txt")
        for line in path.read_text().splitlines()
    }
    for path in corpus("*db/*.txt"):
        assert {line.partition("=")[0] for line in path.read_text().splitlines()} <= exported
