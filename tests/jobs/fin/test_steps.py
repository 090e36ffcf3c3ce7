import bz2
import json
from base64 import b64decode, b64encode
from copy import deepcopy
from dataclasses import replace
from hashlib import md5

import pytest

from finfarm.backends import compiler
from finfarm.core import TARGETS
from finfarm.db import Store
from finfarm.formats import Request, read_job
from finfarm.jobs.fin.naming import PLUG_IN_IDS, params_text, solver_id, solver_ids
from finfarm.jobs.fin.steps import Fin
from finfarm.jobs.find.lookup import find
from finfarm.solvers import applicable
from tests.samples import BNORM_CONFIG, CONV_CONFIG, CONV_KEY, corpus, job

CPU = {"arch": "cpu", "num_cu": TARGETS["cpu"].num_cu}
FIELDS = {"kernel_file", "comp_options", "blob", "md5_sum", "uncompressed_size"}


@pytest.fixture
def fin(tmp_path, pool, evaluator):
    with Store(tmp_path / "finfarm.db") as store:
        yield Fin(store, pool, evaluator, trusted=True)


def run(fin, *steps, **changes):
    return fin.run(read_job(job(*steps, **changes), "job"))


def some_solver(**changes):
    read = read_job(job(**changes), "")
    return applicable(read.problem, read.target)[0]


def compiled(fin, kind="find", **changes):
    """A compile step's result with no more than Tuna carries to the evaluate step."""
    key = f"miopen_{kind}_compile_result"
    items = run(fin, f"miopen_{kind}_compile", solvers=[some_solver(**changes).name], **changes)[key]
    return {key: [{name: item[name] for name in ("solver_name", "kernel_objects")} for item in items]}


def rewritten(code, binary):
    blob = b64encode(bz2.compress(binary)).decode()
    return code | {"blob": blob, "md5_sum": md5(binary).hexdigest(), "uncompressed_size": len(binary)}


def binary_of(code):
    return bz2.decompress(b64decode(code["blob"]))


def test_solver_ids_are_unique_and_never_change(fin):
    solvers = fin.run(read_job({"steps": ["get_solvers"]}, ""))["all_solvers"]
    assert len({each["id"] for each in solvers}) == len(solvers) >= 18
    assert all(int(each["id"]) < PLUG_IN_IDS.start for each in solvers), (
        "add the new solver to naming._BUILT_IN"
    )
    assert {each["type"] for each in solvers} == {"convolution", "batch_norm"}
    assert all(isinstance(value, str) for each in solvers for value in each.values())
    assert list(map(solver_id, ["ConvDirect", "BatchNormInference", "a"])) == [
        301,
        318,
        500 + 0xE8B7BE43 % 500,
    ]


def test_plug_ins_get_small_distinct_ids():
    names = [f"PlugIn{number}" for number in range(100)]
    ids = solver_ids(names)
    assert len(set(ids.values())) == len(names) > len(set(map(solver_id, names)))
    assert max(ids.values()) < 1100 and ids == solver_ids(reversed(names))
    assert set(ids.values()) >= set(map(solver_id, names))


def test_applicability_ignores_the_filters(fin):
    output = run(fin, solvers=["ConvAsm1x1U"], dynamic_only=True)
    assert some_solver().name in output["applicable_solvers"]
    assert (output["input"]["config_tuna_id"], output["db_key"], "error" in output) == (7, CONV_KEY, False)


def test_a_batch_norm_compiles_for_a_gpu_that_is_not_here(fin):
    chosen = {"config": BNORM_CONFIG, "direction": 4}
    output = run(
        replace(fin, evaluator=None), "miopen_find_compile", solvers=[some_solver(**chosen).name], **chosen
    )
    (item,) = output["miopen_find_compile_result"]
    assert (item["find_compiled"], item["reason"]) == (True, "Success")
    assert item["algorithm"] == "miopenBatchNormBackwardPropSpatial"
    assert item["kernel_objects"]
    for code in item["kernel_objects"]:
        assert set(code) == FIELDS and code == rewritten(code, binary_of(code))
        assert compiler("amd").inspect(binary_of(code))[0] == "gfx908"


@pytest.mark.parametrize("trusted", [True, False])
@pytest.mark.parametrize("config", [CONV_CONFIG, BNORM_CONFIG], ids=["conv", "bnorm"])
def test_compile_here_and_evaluate_there(fin, config, trusted, tmp_path):
    brought = compiled(fin, config=config, **CPU)
    with Store(tmp_path / "other.db") as store:
        there = replace(fin, store=store, trusted=trusted, pool=fin.pool)
        output = run(there, "alloc_buf", "fill_buf", "miopen_find_eval", config=config, **CPU, **brought)
        read = read_job(output["input"], "")
        answer = find(store, Request(read.problem, target=read.target))
    (item,) = output["miopen_find_eval_result"]
    assert (item["evaluated"], item["reason"], "error" in output) == (True, "Success", False)
    assert item["kernel_objects"] == brought["miopen_find_compile_result"][0]["kernel_objects"]
    assert (answer.source, answer.best.time_ms) == ("measured", item["time"])
    assert item["params"] == params_text(answer.best.params)


def test_perf_steps_try_every_configuration_that_was_brought(fin, monkeypatch):
    solver, tried = some_solver(**CPU), []
    space = solver.space(read_job(job(**CPU), "").problem, TARGETS["cpu"])[:2]
    monkeypatch.setattr(solver, "space", lambda *_: space)
    brought = compiled(fin, "perf", **CPU)
    monkeypatch.setattr(fin.pool, "submit", None)  # the objects are enough
    output = run(replace(fin, watch=tried.append), "miopen_perf_eval", **CPU, **brought)
    last = {params_text(each.candidate.params): each.ms for each in tried}
    assert len(last) == len(space) == 2
    assert output["miopen_perf_eval_result"][0]["params"] == min(last, key=last.get)


def test_the_old_find_step_compiles_and_times(fin):
    name = some_solver(**CPU).name
    first, second = run(fin, "alloc_buf", "miopen_find", solvers=["Gemm", name], **CPU)["miopen_find_result"]
    assert (first["solver_id"], first["time"] > 0, second["reason"]) == (name, True, "Empty Solver")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"solvers": ["ConvAsm1x1U"]}, "Empty Solver"),
        ({"solvers": ["ConvDirect"], "dynamic_only": True}, "Not Dynamic"),
    ],
)
def test_a_job_that_no_solver_serves_fails_with_a_note(fin, changes, reason):
    output = run(fin, "miopen_find_compile", **changes)
    assert reason in {item["reason"] for item in output["miopen_find_compile_result"]}
    assert "no solver succeeded" in output["error"]
    assert "ConvDirectDynamic" in output["miopen_find_compile_result"][0]["note"]


def test_dynamic_only_compiles_the_solvers_that_are_listed_as_dynamic(fin):
    output = run(fin, "get_solvers", "miopen_find_compile", dynamic_only=True)
    listed = {each["name"] for each in output["all_solvers"] if each["dynamic"] == "1"}
    compiled = {
        item["solver_name"] for item in output["miopen_find_compile_result"] if item["kernel_objects"]
    }
    assert {"ConvDirectDynamic", "ConvRegisterTiledDynamic"} <= compiled <= listed
    assert "ConvDirect" not in listed and "error" not in output


@pytest.mark.slow
def test_fins_own_dynamic_only_job_compiles_kernels(fin):
    [path] = corpus("fin/fin_input_find_compile2.json")
    [written] = json.loads(path.read_text())
    output = fin.run(read_job(written, path.name))
    objects = [code for item in output["miopen_find_compile_result"] for code in item["kernel_objects"]]
    assert written["dynamic_only"] and "error" not in output
    assert {compiler("amd").inspect(binary_of(code))[0] for code in objects} == {"gfx908"}


def test_timing_for_another_arch_is_refused_before_compiling(fin):
    output = run(replace(fin, pool=None), "miopen_find_compile", "miopen_find_eval")
    assert "gfx908" in output["error"] and "cpu" in output["error"]


@pytest.mark.parametrize("trusted", [True, False])
def test_unfit_objects_are_refused(fin, trusted):
    good = compiled(fin, **CPU)
    code = good["miopen_find_compile_result"][0]["kernel_objects"][0]
    foreign = compiled(fin)["miopen_find_compile_result"][0]["kernel_objects"][0]
    for bad, cause in [
        (code | {"md5_sum": "0" * 32}, "MD5"),
        (code | {"blob": "AAAA"}, "damaged"),
        (code | {"blob": b64encode(bz2.compress(bytes(2**22))).decode()}, "uncompressed_size"),
        (code | {"uncompressed_size": 2**40}, "limit"),
        (code | {"kernel_file": "conv1x1u.s"}, "does not come from"),
        (code | {"kernel_file": code["kernel_file"].replace("source=", "source=0")}, "another version"),
        (foreign, "is for 'gfx908'"),
        (rewritten(code, binary_of(foreign)), "this device" if trusted else "not loaded"),
        (rewritten(code, b"junk"), "this device" if trusted else "not loaded"),
        *([] if trusted else [(rewritten(code, binary_of(code) + b"\0"), "not loaded")]),
    ]:
        brought, tried = deepcopy(good), []
        brought["miopen_find_compile_result"][0]["kernel_objects"][0] = bad
        output = run(replace(fin, trusted=trusted, watch=tried.append), "miopen_find_eval", **CPU, **brought)
        assert cause in output["error"]
        assert not tried and not output["miopen_find_eval_result"][0]["evaluated"]


def test_an_object_that_computes_something_else_gets_no_time(fin):
    brought, other = compiled(fin, **CPU), compiled(fin, **CPU, in_channels=2)
    objects = brought["miopen_find_compile_result"][0]["kernel_objects"]
    objects[0] = rewritten(objects[0], binary_of(other["miopen_find_compile_result"][0]["kernel_objects"][0]))
    output = run(fin, "miopen_find_eval", **CPU, **brought)
    (item,) = output["miopen_find_eval_result"]
    assert (item["evaluated"], item["verdict"], "time" in item) == (False, "wrong_result", False)
    assert "error" in output
