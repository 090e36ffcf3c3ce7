"""Tuning, finding and serving dynamic kernels."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import finfarm
from finfarm.backends import open_device
from finfarm.core import RefusedError
from finfarm.core.plan import Plan, Scalar
from finfarm.db import Store
from finfarm.formats import parse_problem
from finfarm.jobs.exchange.bundling import gather, save
from finfarm.jobs.exchange.selection import Selection
from finfarm.jobs.find.run import tuned_layer
from finfarm.jobs.resizing import layer_of
from finfarm.solvers import registry
from finfarm.tuning.compiler import CompilePool

COMMAND = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -y 1 -x 1 -F 1"
OTHER = "conv -n 3 -c 4 -H 5 -W 9 -k 4 -y 1 -x 1 -F 1"
NAME = "ConvDirectDynamic"


def tune(db):
    return finfarm.tune(COMMAND, budget=0.01, solvers=[NAME], dynamic=True, device="cpu", db=db)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    db = tmp_path_factory.mktemp("dynamic") / "results.db"
    assert tune(db).results[0].best.dynamic
    return db


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_prediction_is_dynamic_only_if_that_is_asked_for(dynamic, tmp_path):
    [result] = finfarm.find(COMMAND, arch="gfx942", dynamic=dynamic, db=tmp_path / "none.db").results
    assert result.best.dynamic is dynamic is registry()[result.best.solver].dynamic


def test_a_static_solver_cannot_be_asked_for_as_dynamic(tmp_path):
    with pytest.raises(RefusedError, match="ConvDirect is not dynamic"):
        finfarm.tune(COMMAND, solvers=["ConvDirect"], dynamic=True, db=tmp_path / "none.db")


@pytest.mark.slow
def test_a_measured_row_says_that_it_is_dynamic(tuned):
    [result] = finfarm.find(COMMAND, arch="cpu", dynamic=True, db=tuned).results
    assert (result.source, result.best.solver, result.best.dynamic) == ("measured", NAME, True)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "evidence"), [("build", "builds depend on the size"), ("batch", "wrong")])
def test_a_kernel_that_is_right_only_on_the_tuned_size_fails(fault, evidence, tmp_path, monkeypatch):
    solver = registry()[NAME]

    def plan(problem, target, params, sound=solver.plan):
        if fault == "build":
            return registry()["ConvDirect"].plan(problem, target, params)
        [launch] = sound(problem, target, params).steps
        at = 3 + int(re.search(r"\d+", dict(launch.build.defines)["OUTPUTS"])[0])  # after x, w and y
        args = (
            *launch.args[:at],
            Scalar("int", min(problem.n, 2) * problem.y.size // problem.n),
            *launch.args[at + 1 :],
        )
        return Plan((replace(launch, args=args),))

    monkeypatch.setattr(solver, "plan", plan)
    [result] = tune(tmp_path / "results.db").results
    assert result.best is None
    failures = [each.evidence for each in result.candidates if each.verdict == "wrong_result"]
    assert failures and all(evidence in each and "conv -n" in each for each in failures)


@pytest.fixture
def contents(tuned):
    with Store(tuned) as store:
        return gather(store, Selection())[0]


@pytest.mark.slow
def test_another_size_runs_with_no_compile(tuned, contents, tmp_path, monkeypatch):
    monkeypatch.delattr(CompilePool, "submit")
    random = np.random.default_rng(0)
    x, w = (random.integers(-4, 5, shape).astype(np.float32) for shape in ((3, 4, 5, 9), (4, 4, 1, 1)))
    bundle = finfarm.Bundle(save(contents, str(tmp_path / "a.bundle")))
    for outputs in (finfarm.run(OTHER, db=tuned, x=x, w=w), bundle.run(OTHER, x=x, w=w)):
        assert np.array_equal(outputs["y"], np.einsum("nchw,kc->nkhw", x, w[..., 0, 0]))


@pytest.mark.slow
def test_later_sizes_are_neither_loaded_nor_read_nor_planned_by_the_solver(tuned, monkeypatch):
    finfarm.prepare(OTHER, device="cpu", db=tuned)
    for owner, name in ((open_device("cpu"), "load"), (Store, "rows"), (registry()[NAME], "plan")):
        monkeypatch.setattr(owner, name, None)
    x, w = np.ones((5, 4, 2, 3), np.float32), np.ones((4, 4, 1, 1), np.float32)
    assert np.array_equal(
        finfarm.run("conv -n 5 -c 4 -H 2 -W 3 -k 4 -y 1 -x 1 -F 1", db=tuned, x=x, w=w)["y"], 4 * x
    )


@pytest.mark.slow
def test_a_layer_is_read_again_when_its_results_change(tmp_path):
    problem, device = parse_problem(OTHER)[0].problem, open_device("cpu").info
    with Store(db := tmp_path / "results.db") as store:
        read = partial(tuned_layer, store, layer_of(problem), device)
        assert read() is None
        tune(db)
        assert read() is read() and read().is_new(problem) and read().resizer.winner(problem).solver == NAME
        store.tuning(problem, device)
        assert not read().is_new(problem)
        store.forget(tuning := store.tunings()[0], store.rows(tuning))
        assert read() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "resized"),
    [
        (OTHER, True),
        (f"{OTHER} -p 1", False),
        (f"{OTHER} --epilogue relu", False),
        (OTHER.replace("-n 3", "-n 9000000"), False),  # it needs 64-bit offsets
    ],
)
def test_only_a_change_of_size_reuses_a_winner_and_it_is_labelled(command, resized, tuned):
    [result] = finfarm.find(command, arch="cpu", db=tuned).results
    assert (result.source, result.best.verified, result.best.dynamic) == ("predicted", None, resized)
    assert ("not verified on this size" in result.notes[0]) == resized


@pytest.mark.slow
def test_a_bundle_runs_new_sizes_after_its_solver_is_gone(contents, tmp_path):
    older = tuple(replace(winner, solver="Gone", fingerprint="older") for winner in contents.manifest.dynamic)
    contents = replace(contents, manifest=replace(contents.manifest, dynamic=older))
    bundle = finfarm.Bundle(save(contents, str(tmp_path / "a.bundle")))
    x, w = np.ones((5, 4, 2, 3), np.float32), np.ones((4, 4, 1, 1), np.float32)
    assert np.array_equal(bundle.run("conv -n 5 -c 4 -H 2 -W 3 -k 4 -y 1 -x 1 -F 1", x=x, w=w)["y"], 4 * x)
    with pytest.raises(RefusedError, match="has no kernel"):
        bundle.prepare(OTHER.replace("-n 3", "-n 9000000"))


@pytest.mark.slow
def test_a_kernel_with_no_formula_is_not_resized_by_a_solver_that_has_changed(contents, tmp_path):
    older = tuple(replace(winner, formula=None, fingerprint="older") for winner in contents.manifest.dynamic)
    contents = replace(contents, manifest=replace(contents.manifest, dynamic=older))
    bundle = finfarm.Bundle(save(contents, str(tmp_path / "a.bundle")))
    assert bundle.prepare(COMMAND, device="cpu")
    with pytest.raises(RefusedError, match="has no kernel"):
        bundle.prepare(OTHER, device="cpu")
